// The JSON of journals and of the status. Both are in one file because the JSON library is slow to
// compile.

#include "src/trace/format.hpp"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "src/trace/clock.hpp"
#include "src/trace/limits.hpp"
#include "src/trace/status.hpp"

namespace regroup::trace {
namespace {

using Json = nlohmann::ordered_json;

constexpr int journal_version = 1;
constexpr int status_version = 1;

/// The stored name of each alternative of Event, in order.
constexpr std::array<std::string_view, std::variant_size_v<Event>> event_names{
    "joined",  "faulted",   "stack",  "ended", "decided",   "straggled", "seated",
    "entered", "recovered", "marked", "steps", "discarded", "judged"};

template <class T, class U>
concept Is = std::same_as<std::remove_const_t<T>, U>;

// Each overload calls `f(name, field)` for every field, to write the field or to read it. The names
// are a stored format, so they are spelled out and must not follow a field that is renamed.

// clang-format off
void fields(Is<Preamble> auto& v, auto f) {
  f("role", v.role); f("host", v.host); f("pid", v.pid); f("clock", v.clock); f("time", v.time);
  f("wall", v.wall);
}
void fields(Is<Joined> auto& v, auto f) {
  f("launch", v.launch); f("member", v.member); f("host", v.host); f("device", v.device);
  f("pid", v.pid);
}
void fields(Is<Faulted> auto& v, auto f) {
  f("cause", v.cause); f("generation", v.generation); f("member", v.member); f("rank", v.rank);
  f("evidence", v.evidence); f("group", v.group); f("operation", v.operation);
}
void fields(Is<Stack> auto& v, auto f) {
  f("member", v.member); f("generation", v.generation); f("text", v.text);
}
void fields(Is<Ended> auto& v, auto f) { f("reason", v.reason); f("message", v.message); }
void fields(Is<Decided> auto& v, auto f) {
  f("generation", v.generation); f("step", v.step); f("world", v.world); f("strategy", v.strategy);
  f("summary", v.summary);
}
void fields(Is<Straggled> auto& v, auto f) {
  f("member", v.member); f("rank", v.rank); f("generation", v.generation); f("step", v.step);
  f("phase", v.phase); f("late", v.late); f("ratio", v.ratio);
}
void fields(Is<Judged> auto& v, auto f) {
  f("verdict", v.verdict); f("generation", v.generation); f("step", v.step); f("member", v.member);
  f("rank", v.rank); f("evidence", v.evidence);
}
void fields(Is<RankAssigned> auto& v, auto f) {
  f("generation", v.generation); f("rank", v.rank); f("world", v.world);
}
void fields(Is<Entered> auto& v, auto f) { f("phase", v.phase); }
void fields(Is<Recovered> auto& v, auto f) {
  f("generation", v.generation); f("step", v.step); f("bytes_received", v.bytes_received);
}
void fields(Is<Marked> auto& v, auto f) { f("name", v.name); f("duration", v.duration); }
void fields(Is<Summary> auto& v, auto f) {
  f("count", v.count); f("mean", v.mean); f("min", v.min); f("max", v.max);
  f("non_finite", v.non_finite);
}
void fields(Is<Steps> auto& v, auto f) {
  f("generation", v.generation); f("last", v.last); f("count", v.count); f("duration", v.duration);
  f("scalars", v.scalars);
}
void fields(Is<Discarded> auto& v, auto f) {
  f("generation", v.generation); f("step", v.step); f("duration", v.duration);
}
void fields(Is<Status::Member> auto& v, auto f) {
  f("member", v.member); f("rank", v.rank); f("state", v.state); f("host", v.host);
  f("device", v.device); f("pid", v.pid); f("step", v.step); f("silence", v.silence);
  f("phase", v.phase); f("late", v.late); f("late_in", v.late_in);
}
void fields(Is<Status> auto& v, auto f) {
  f("state", v.state); f("generation", v.generation); f("step", v.step); f("world", v.world);
  f("wanted_world", v.wanted_world); f("mesh", v.mesh); f("spares", v.spares);
  f("member_losses", v.member_losses); f("host_losses", v.host_losses); f("members", v.members);
  f("faults", v.faults); f("recoveries", v.recoveries); f("recovery_time", v.recovery_time);
  f("last_fault", v.last_fault); f("checkpoint_step", v.checkpoint_step);
  f("verdicts", v.verdicts);
}
// clang-format on

template <class T>
concept Map = requires {
  typename T::mapped_type;
};

template <class T>
concept List = std::same_as<T, std::vector<typename T::value_type>>;

template <class T>
void write_fields(Json& object, const T& value);

template <class T>
Json write(const T& value, std::size_t most_bytes = max_text_bytes) {
  if constexpr (std::same_as<T, std::string>) {
    return value.substr(0, most_bytes);
  } else if constexpr (std::same_as<T, Duration>) {
    return seconds(value);
  } else if constexpr (std::same_as<T, Phase>) {
    return std::string(to_string(value));
  } else if constexpr (std::floating_point<T>) {
    return std::isfinite(value) ? value : 0.0;
  } else if constexpr (std::is_scalar_v<T>) {
    return value;
  } else {
    Json whole = List<T> ? Json::array() : Json::object();
    if constexpr (Map<T>) {
      for (const auto& [key, each] : value) whole[key] = write(each);
    } else if constexpr (List<T>) {
      for (const auto& each : value) whole.push_back(write(each));
    } else {
      write_fields(whole, value);
    }
    return whole;
  }
}

template <class T>
void write_fields(Json& object, const T& value) {
  fields(value, [&](const char* name, const auto& field) {
    object[name] = write(field, std::same_as<T, Stack> ? max_stack_bytes : max_text_bytes);
  });
}

std::string dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void expect(bool condition) {
  if (!condition) throw std::runtime_error("a value in it is out of range");
}

/// A field that is missing keeps its default.
template <class T>
void read(const Json& json, T& value) {
  if constexpr (std::same_as<T, std::string> || std::floating_point<T>) {
    json.get_to(value);
  } else if constexpr (std::same_as<T, Duration>) {
    const auto count = json.get<double>();
    expect(count > -1e8 && count < 4.5e9);  // So that readers can add and subtract two.
    value = Duration(std::llround(count * 1e9));
  } else if constexpr (std::same_as<T, Phase>) {
    const auto& name = json.get_ref<const std::string&>();
    for (value = Phase::stop; to_string(value) != name;
         value = Phase(static_cast<int>(value) + 1)) {
      expect(value != Phase::standby);
    }
  } else if constexpr (std::is_enum_v<T>) {
    std::underlying_type_t<T> number{};
    read(json, number);
    value = T{number};
  } else if constexpr (std::integral<T>) {
    expect(json.is_number_integer());
    const auto number = json.get<std::int64_t>();
    expect(number >= -1 && std::in_range<T>(number));
    value = static_cast<T>(number);
  } else if constexpr (Map<T>) {
    expect(json.is_object());
    for (const auto& each : json.items()) read(each.value(), value[each.key()]);
  } else if constexpr (List<T>) {
    for (const Json& each : json) read(each, value.emplace_back());
  } else {
    expect(json.is_object());
    fields(value, [&](const char* name, auto& field) {
      if (const auto found = json.find(name); found != json.end()) read(*found, field);
      if constexpr (std::same_as<decltype(field), std::int64_t&>) {
        expect(field <= max_count || std::string_view(name) == "launch");
      }
    });
  }
}

/// Calls `reader` with the parsed text, and turns the JSON library's exceptions into
/// std::runtime_error.
auto with_json(std::string_view text, const auto& reader) {
  constexpr int deepest = 8;
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    expect(depth <= deepest);
    return true;
  };
  try {
    return reader(Json::parse(text, limit_depth));
  } catch (const Json::exception&) {
    throw std::runtime_error("it is damaged, or of another kind");
  }
}

template <class T>
std::string write_versioned(const char* format, int version, const T& value) {
  Json object{{"format", format}, {"version", version}};
  write_fields(object, value);
  return dump(object);
}

template <class T>
T read_versioned(const char* format, int version, std::string_view text) {
  return with_json(text, [&](const Json& json) {
    if (json.at("format") != format) throw std::runtime_error("it is of another kind");
    int found = 0;
    read(json.at("version"), found);
    if (found != version) {
      throw std::runtime_error(
          fmt::format("it has version {}, and this program reads {}", found, version));
    }
    T value;
    read(json, value);
    return value;
  });
}

template <std::size_t index = 0>
std::optional<Event> blank_event(std::string_view name) {
  if constexpr (index == event_names.size()) {
    return std::nullopt;
  } else {
    return name == event_names[index] ? Event(std::in_place_index<index>)
                                      : blank_event<index + 1>(name);
  }
}

}  // namespace

std::string to_line(const Preamble& preamble) {
  return write_versioned("regroup-journal", journal_version, preamble);
}

std::string to_line(const Stamped& stamped) {
  Json object{{"event", event_names[stamped.event.index()]}, {"time", seconds(stamped.time)}};
  std::visit([&](const auto& event) { write_fields(object, event); }, stamped.event);
  return dump(object);
}

Preamble parse_preamble(std::string_view line) {
  return read_versioned<Preamble>("regroup-journal", journal_version, line);
}

std::optional<Stamped> parse_event(std::string_view line) {
  return with_json(line, [](const Json& json) -> std::optional<Stamped> {
    std::optional<Event> event = blank_event(json.at("event").get_ref<const std::string&>());
    if (!event) return std::nullopt;
    Stamped stamped{.event = std::move(*event)};
    read(json.at("time"), stamped.time);
    std::visit([&](auto& each) { read(json, each); }, stamped.event);
    return stamped;
  });
}

std::string to_json(const Status& status) {
  return write_versioned("regroup-status", status_version, status);
}

Status parse_status(std::string_view json) {
  return read_versioned<Status>("regroup-status", status_version, json);
}

}  // namespace regroup::trace
