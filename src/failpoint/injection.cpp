#include "src/failpoint/injection.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <limits>
#include <set>
#include <thread>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/failpoint/fault_board.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup {
namespace {

constexpr std::size_t most_injections = 4096;

constexpr std::array kind_names{"kill",    "crash",   "freeze", "hang",    "slow",  "abort",
                                "leave",   "bitflip", "poison", "diverge", "throw", "pause",
                                "preempt", "orphan",  "drop",   "reject",  "flap",  "lose"};
constexpr std::array point_names{"join",   "start",      "compute", "collective", "vote",
                                 "voted",  "update",     "commit",  "publish",    "section",
                                 "report", "decided",    "donate",  "receive",    "repaired",
                                 "load",   "checkpoint", "gasp",    "finish"};
static_assert(point_names.size() == static_cast<std::size_t>(Point::finish) + 1);
constexpr std::array operation_names{"barrier",    "all_reduce",     "reduce", "broadcast",
                                     "all_gather", "reduce_scatter", "gather", "scatter",
                                     "all_to_all", "send",           "recv"};

/// Takes what stands before the next `separator` off the front of `text`.
std::string_view take(std::string_view& text, char separator) {
  const std::size_t end = std::min(text.find(separator), text.size());
  const std::string_view head = text.substr(0, end);
  text.remove_prefix(std::min(end + 1, text.size()));
  return trim(head);
}

template <class Enum, class Names>
Enum look_up(std::string_view word, const Names& names, const char* what) {
  const auto found = std::find(names.begin(), names.end(), to_lower(word));
  require(found != names.end(), "{} is no {}; use one of {}", quote(word), what,
          fmt::format("{}", fmt::join(names, ", ")));
  return static_cast<Enum>(found - names.begin());
}

/// In the spelling that the group reports. "state" is the library's own, for protected state.
std::string parse_group(std::string_view word) {
  return to_lower(word) == "state" ? "state" : GroupRule::parse(word).name();
}

Injection parse_one(std::string_view text) {
  constexpr std::int64_t most = std::numeric_limits<std::int32_t>::max();
  Injection injection{std::string(text)};
  injection.kind = parse_kind(take(text, '@'));
  require(!strikes_the_job(injection.kind), "only regroup chaos deals that kind");
  std::optional<Point> point;
  std::set<std::string> keys;
  while (!text.empty()) {
    std::string_view value = take(text, ',');
    const std::string key = to_lower(take(value, '='));
    value = trim(value);
    if (key.empty() && value.empty()) continue;
    require(!value.empty(), "{} has no value", quote(key));
    require(keys.insert(key).second, "{} is given twice; separate faults with ';'", quote(key));
    if (key == "rank") {
      injection.rank = parse_integer(value, 0, max_ranks - 1);
    } else if (key == "member") {
      injection.member = static_cast<MemberId>(parse_integer(value, 1, most));
    } else if (key == "step") {
      injection.step = parse_integer(value, 1, std::numeric_limits<std::int64_t>::max());
    } else if (key == "generation") {
      injection.generation = parse_integer(value, 0, most);
    } else if (key == "point") {
      point = parse_point(value);
    } else if (key == "op") {
      injection.operation = operation_names[look_up<int>(value, operation_names, "operation")];
    } else if (key == "group") {
      injection.group = parse_group(value);
    } else if (key == "state") {
      injection.state = value;
    } else if (key == "for") {
      injection.duration = parse_duration(value);
    } else if (key == "by") {
      require(value.ends_with('%'), "{} is no percentage, such as 30%", quote(value));
      injection.percent = static_cast<int>(parse_integer(take(value, '%'), 1, 10'000));
    } else {
      throw UsageError(fmt::format(
          "{} is not rank, member, step, generation, point, op, group, state, for or by",
          quote(key)));
    }
  }
  const bool in_operation = !injection.operation.empty() || !injection.group.empty();
  injection.point = point.value_or(in_operation ? Point::collective : Point::compute);
  require(injection.kind != Injection::Kind::exception || injection.point == Point::compute ||
              injection.point == Point::section,
          "throw is for the points compute and section");
  if (injection.percent == 0) return injection;
  injection.only_in = point;
  require(injection.kind == Injection::Kind::slow && !in_operation &&
              std::ranges::count(step_phases, injection.point) != 0,
          "by= is for slow, with no point or with compute, vote, update or publish");
  return injection;
}

bool matches(const Injection& wanted, const Injector::Site& site) {
  return wanted.point == site.point && wanted.rank.value_or(site.rank) == site.rank &&
         wanted.member.value_or(site.member) == site.member &&
         wanted.step.value_or(site.step) == site.step &&
         wanted.generation.value_or(site.generation) == site.generation &&
         (wanted.operation.empty() || wanted.operation == site.operation) &&
         (wanted.group.empty() || wanted.group == site.group);
}

}  // namespace

std::string_view to_string(Point point) { return point_names.at(static_cast<std::size_t>(point)); }

std::string_view to_string(Injection::Kind kind) {
  return kind_names.at(static_cast<std::size_t>(kind));
}

Point parse_point(std::string_view word) { return look_up<Point>(word, point_names, "point"); }

Injection::Kind parse_kind(std::string_view word) {
  return look_up<Injection::Kind>(word, kind_names, "kind of fault");
}

std::vector<Injection> Injection::parse(std::string_view list) {
  std::vector<Injection> injections;
  while (!list.empty()) {
    const std::string_view entry = take(list, ';');
    if (entry.empty()) continue;
    require(injections.size() < most_injections, "REGROUP_INJECT has more than {} entries",
            most_injections);
    try {
      injections.push_back(parse_one(entry));
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("REGROUP_INJECT entry {}: {}", quote(entry), error.what()));
    }
  }
  return injections;
}

Injector::Injector(std::vector<Injection> injections, Hooks hooks)
    : injections_(std::move(injections)), hooks_(std::move(hooks)), spent_(injections_.size()) {
  if (auto board = FaultBoard::find()) board_ = std::make_unique<FaultBoard>(std::move(*board));
}

Injector::~Injector() = default;

bool Injector::follows_operations(const std::vector<Injection>& injections) {
  const std::optional<FaultBoard> board = FaultBoard::find();
  return !injections.empty() || (board && board->follows_operations());
}

void Injector::reach(const Site& site) {
  if (board_) {
    board_->note(site.point, site.step);
    const auto can_fire = [this](auto kind) {
      return !damages_state(kind) || hooks_.can_damage(kind);
    };
    if (const auto kind = board_->take(site.point, site.rank, can_fire)) {
      const Injection injection{
          fmt::format("{}@point={},step={}", to_string(*kind), to_string(site.point), site.step),
          *kind};
      log::warning("injecting {}", injection.text);
      return fire(injection);
    }
  }
  for (std::uint32_t index = 0; index < injections_.size(); ++index) {
    if (!matches(injections_[index], site)) continue;
    {
      const std::lock_guard lock(mutex_);
      if (spent_[index]) continue;
      spent_[index] = true;
      if (!hooks_.claim(index)) continue;
    }
    log::warning("injecting {}", injections_[index].text);
    return fire(injections_[index]);
  }
}

void Injector::fire(const Injection& injection) const {
  using Kind = Injection::Kind;
  switch (injection.kind) {
    case Kind::kill: std::raise(SIGKILL); break;
    case Kind::crash: {
      const rlimit no_core{0, 0};
      ::setrlimit(RLIMIT_CORE, &no_core);
      std::raise(SIGSEGV);
      break;
    }
    case Kind::freeze: std::raise(SIGSTOP); break;
    case Kind::hang:
      while (true) ::pause();
    case Kind::slow:
      if (injection.percent > 0) return hooks_.slow_down(injection);
      std::this_thread::sleep_for(injection.duration);
      break;
    case Kind::abort: hooks_.abort(); break;
    case Kind::leave: hooks_.leave(); break;
    case Kind::bitflip:
    case Kind::poison:
    case Kind::diverge: hooks_.damage(injection); break;
    case Kind::exception: throw std::runtime_error("an injected exception");
    default: REGROUP_CHECK(strikes_the_job(injection.kind));
  }
}

}  // namespace regroup
