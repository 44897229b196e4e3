#include "tools/report/json.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "tools/report/text.hpp"

namespace regroup::report {
namespace {

using Json = nlohmann::ordered_json;
using trace::Flight;

std::string dump(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// Rounds to microseconds, since the aligned clocks are no more accurate than that.
double rounded(Seconds seconds) { return std::round(seconds * 1e6) / 1e6; }

Json json_of(const Flight::Operation& operation) {
  return {{"operation", operation.operation},
          {"group", operation.group},
          {"sequence", operation.sequence},
          {"bytes", operation.bytes},
          {"peer", operation.peer < 0 ? Json() : Json(operation.peer)},
          {"generation", operation.generation},
          {"step", operation.step},
          {"outcome", to_string(operation.outcome)}};
}

Json json_of(const trace::Joined& identity) {
  return {{"member", identity.member},
          {"host", identity.host},
          {"device", identity.device},
          {"pid", identity.pid}};
}

Json json_of(const Culprit& culprit) {
  const trace::Faulted& fault = culprit.fault;
  Json json = json_of(culprit.record != nullptr ? culprit.record->identity
                                                : trace::Joined{.member = fault.member});
  json["rank"] = fault.rank < 0 ? Json() : Json(fault.rank);
  json["generation"] = fault.generation;
  json["cause"] = fault.cause;
  json["evidence"] = fault.evidence;
  json["last_call"] = culprit.last_operation ? json_of(*culprit.last_operation) : Json();
  json["stack"] = culprit.stack;
  return json;
}

Json json_of(const History& history, const Incident& incident) {
  Json ranks = Json::array();
  Json faults = Json::array();
  for (const Culprit& culprit : incident.culprits) {
    if (culprit.fault.rank >= 0) ranks.push_back(culprit.fault.rank);
    faults.push_back(json_of(culprit));
  }
  std::sort(ranks.begin(), ranks.end());
  Json phases = Json::object();
  for (const auto& [name, seconds] : incident.phases) phases[name] = rounded(seconds);
  return {{"step", incident.step},
          {"cause", incident.cause},
          {"culprits", ranks},
          {"verdict", incident.verdict.empty() ? Json() : Json(incident.verdict)},
          {"summary", headline(incident)},
          {"time", format_date(history, incident.time)},
          {"launch", incident.launch},
          {"generation", incident.generation},
          {"strategy", strategy_of(incident)},
          {"outcome", incident.outcome},
          {"world", incident.decisions.empty() ? Json() : Json(incident.decisions.back().world)},
          {"steps_redone", incident.steps_redone},
          {"bytes_repaired", incident.bytes_repaired},
          {"seconds", rounded(incident.duration())},
          {"phases", phases},
          {"faults", faults}};
}

/// Writes a history in Chrome's trace format. The job is one process of the trace, and each member
/// is another. The slices of one thread must not overlap, so each track uses as many threads as it
/// needs.
class TraceWriter {
 public:
  TraceWriter(const History& history, const std::function<void(std::string_view)>& write)
      : history_(history), write_(write) {}

  void run() {
    write_(R"({"displayTimeUnit":"ms","traceEvents":[)");
    write_job();
    for (const MemberRecord& record : history_.records) write_member(record);
    write_("\n]}\n");
  }

 private:
  struct Slice {
    Seconds begin = 0;
    Seconds end = 0;
    std::string name;
    Json arguments;
  };

  /// Rounds to whole nanoseconds, so that slices which touch do not overlap through rounding
  /// errors.
  static std::int64_t nanoseconds(Seconds time) {
    return std::llround(std::clamp(time, 0.0, 9e9) * 1e9);
  }
  static double microseconds(std::int64_t count) { return static_cast<double>(count) / 1e3; }

  void emit(Json event) {
    event["pid"] = process_;
    write_(std::exchange(is_first_, false) ? "\n" : ",\n");
    write_(dump(event));
  }

  void begin_process(const std::string& name) {
    ++process_;
    emit({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", name}}}});
  }

  void write_track(const char* name, std::vector<Slice> slices) {
    std::ranges::stable_sort(slices, {}, &Slice::begin);
    std::vector<std::int64_t> busy_until;
    for (Slice& slice : slices) {
      const std::int64_t begin = nanoseconds(slice.begin);
      const std::int64_t end = std::max(nanoseconds(slice.end), begin + 1);
      const auto is_free = [&](std::int64_t until) { return until <= begin; };
      const auto row = std::ranges::find_if(busy_until, is_free) - busy_until.begin();
      const auto thread = next_thread_ + row;
      if (row == std::ssize(busy_until)) {
        busy_until.emplace_back();
        emit({{"ph", "M"}, {"name", "thread_name"}, {"tid", thread}, {"args", {{"name", name}}}});
      }
      busy_until[row] = end;
      emit({{"ph", "X"},
            {"cat", name},
            {"name", slice.name},
            {"tid", thread},
            {"ts", microseconds(begin)},
            {"dur", microseconds(end - begin)},
            {"args", std::move(slice.arguments)}});
    }
    next_thread_ += std::ssize(busy_until);
  }

  void count(const std::string& name, Seconds time, double value) {
    emit({{"ph", "C"},
          {"name", name},
          {"ts", microseconds(nanoseconds(time))},
          {"args", {{"value", value}}}});
  }

  void write_job() {
    begin_process("job " + history_.name);
    std::vector<Slice> slices;
    for (const Incident& incident : history_.incidents) {
      slices.push_back(
          {incident.time, incident.end, headline(incident), json_of(history_, incident)});
    }
    for (const Change& change : history_.changes) {
      slices.push_back({change.time, change.time, change.text, Json::object()});
    }
    write_track("incidents", std::move(slices));
    for (const StepRun& run : history_.progress) {
      if (run.begins_generation) count("ranks", run.begin, run.world);
    }
    for (const auto& [name, samples] : history_.scalars) {
      for (const Sample& sample : samples) {
        if (sample.summary.count > 0) count(name, sample.time, sample.summary.mean);
      }
    }
  }

  void write_member(const MemberRecord& record) {
    begin_process(fmt::format("{} ({}), {}", name_of(history_, record), ranks_of(record),
                              location_of(record.identity)));
    std::vector<Slice> steps;
    std::vector<Slice> phases;
    for (const Segment& segment : record.segments) {
      const bool is_step =
          segment.kind == Segment::Kind::steps || segment.kind == Segment::Kind::discarded;
      (is_step ? steps : phases)
          .push_back({segment.begin,
                      segment.end,
                      title_of(segment),
                      {{"generation", segment.generation}, {"rank", segment.rank}}});
    }
    write_track("steps", std::move(steps));
    write_track("phases", std::move(phases));

    const std::optional<Flight> flight =
        record.journal != nullptr ? read_flight(*record.journal) : std::nullopt;
    if (!flight) return;
    std::vector<Slice> operations;
    for (const Flight::Operation& each : flight->operations) {
      operations.push_back({history_.at(record, each.began),
                            each.ended ? history_.at(record, *each.ended) : record.end,
                            fmt::format("{} {}", each.operation, each.group), json_of(each)});
    }
    write_track("operations", std::move(operations));
  }

  /// Thread ids stay clear of process ids, because viewers take a thread with its process's id for
  /// the main thread.
  static constexpr std::int64_t first_thread = 1'000'000;

  const History& history_;
  const std::function<void(std::string_view)>& write_;
  bool is_first_ = true;
  int process_ = 0;
  std::int64_t next_thread_ = first_thread;
};

}  // namespace

std::string incidents_to_json(const History& history) {
  Json list = Json::array();
  for (const Incident& incident : history.incidents) list.push_back(json_of(history, incident));
  return dump(list, 2);
}

std::string flight_to_json(const History& history, const MemberRecord& record,
                           const Flight& flight) {
  Json json = json_of(record.identity);
  json["launch"] = record.launch;
  json["ranks"] = record.ranks;
  json["step"] = flight.step;
  Json& operations = json["operations"] = Json::array();
  for (const Flight::Operation& operation : flight.operations) {
    Json& each = operations.emplace_back(json_of(operation));
    each["began"] = rounded(history.at(record, operation.began));
    each["ended"] = operation.ended ? Json(rounded(history.at(record, *operation.ended))) : Json();
  }
  return dump(json);
}

void write_trace(const History& history, const std::function<void(std::string_view)>& write) {
  TraceWriter(history, write).run();
}

std::string valid_utf8(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; })) return std::string(text);
  return Json::parse(dump(text)).get<std::string>();
}

}  // namespace regroup::report
