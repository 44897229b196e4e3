#include "tools/report/text.hpp"

#include <fmt/chrono.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>

#include "src/base/units.hpp"

namespace regroup::report {
namespace {

constexpr std::size_t most_culprits_named = 8;

std::string what_happened(const std::string& cause) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 16> verbs{{
      {"died", "died"},
      {"frozen", "froze"},
      {"hung", "hung"},
      {"timeout", "timed out"},
      {"deadlock", "deadlocked"},
      {"mismatch", "had ranks that disagreed"},
      {"state lost", "lost its state"},
      {"failed", "failed"},
      {"link", "lost a link"},
      {"memory", "had damaged memory"},
      {"device", "had a device error"},
      {"application", "aborted"},
      {"precision", "asked for a roll-back"},
      {"straggler", "fell steadily behind"},
      {"arithmetic", "got a wrong result"},
      {"skipped", "skipped the update"},
  }};
  for (const auto& [name, verb] : verbs) {
    if (name == cause) return std::string(verb);
  }
  return fmt::format("failed ({})", cause);
}

std::string describe(const trace::Flight::Operation& operation) {
  using Outcome = trace::FlightRecorder::Outcome;
  return fmt::format(
      "{} #{} on group {}, {}", operation.operation, operation.sequence, operation.group,
      operation.outcome == Outcome::pending ? "never finished" : to_string(operation.outcome));
}

void add_culprit(const Culprit& culprit, std::vector<std::pair<std::string, std::string>>& lines) {
  const trace::Faulted& fault = culprit.fault;
  std::string who = fault.rank < 0 ? "unknown" : fmt::format("rank {}", fault.rank);
  if (fault.member != MemberId::none) {
    who += fmt::format(" (member {})", static_cast<std::uint32_t>(fault.member));
  }
  if (culprit.record != nullptr) who += ", " + location_of(culprit.record->identity);
  if (fault.cause != "skipped") lines.emplace_back("culprit", who);

  std::string evidence = fault.evidence;
  if (!fault.operation.empty()) {
    evidence += fmt::format(" (seen in {} on group {})", fault.operation, fault.group);
  }
  lines.emplace_back("evidence", evidence);
  if (culprit.last_operation) lines.emplace_back("last call", describe(*culprit.last_operation));
}

}  // namespace

std::string with_commas(std::int64_t number) {
  std::string text = std::to_string(number);
  for (auto at = std::ssize(text) - 3; at > (number < 0 ? 1 : 0); at -= 3) text.insert(at, ",");
  return text;
}

std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", with_commas(count), noun, count == 1 ? "" : "s");
}

std::string format_seconds(Seconds seconds) {
  return format_duration(Duration(std::llround(std::clamp(seconds, 0.0, 9e9) * 1e9)));
}

std::string format_date(const History& history, Seconds time) {
  const std::int64_t milliseconds =
      std::llround(std::clamp(history.clocks.origin() + time, 0.0, 9e9) * 1e3);
  const std::time_t whole = milliseconds / 1000;
  return fmt::format("{:%Y-%m-%dT%H:%M:%S}.{:03}Z", fmt::gmtime(whole), milliseconds % 1000);
}

std::string headline(const Incident& incident) {
  std::vector<Rank> ranks;
  std::int64_t others = 0;
  for (const Culprit& culprit : incident.culprits) {
    if (culprit.fault.rank < 0) continue;
    const bool is_alike = culprit.fault.cause == incident.culprits.front().fault.cause &&
                          culprit.fault.generation == incident.generation;
    if (is_alike && ranks.size() < most_culprits_named) {
      ranks.push_back(culprit.fault.rank);
    } else {
      ++others;
    }
  }
  std::ranges::sort(ranks);
  std::string who = ranks.empty() ? "the job" : ranks.size() == 1 ? "rank" : "ranks";
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    who += fmt::format("{}{}", i == 0 ? " " : i + 1 < ranks.size() ? ", " : " and ", ranks[i]);
  }
  return fmt::format("{} {} {} step {}{}", who, what_happened(incident.cause),
                     incident.cause == "straggler" ? "by" : "in", incident.step,
                     others == 0 ? "" : fmt::format(", and {} more failed", others));
}

std::string strategy_of(const Incident& incident) {
  if (!incident.decisions.empty()) return incident.decisions.back().strategy;
  return incident.outcome == "recovered" ? "unknown" : "none";
}

std::vector<std::pair<std::string, std::string>> details_of(const Incident& incident) {
  std::vector<std::pair<std::string, std::string>> lines;
  if (!incident.verdict.empty()) lines.emplace_back("verdict", incident.verdict);
  const std::size_t shown = std::min(incident.culprits.size(), most_culprits_named);
  for (std::size_t i = 0; i < shown; ++i) add_culprit(incident.culprits[i], lines);
  if (shown < incident.culprits.size()) {
    lines.emplace_back("", fmt::format("and {} more, which 'regroup explain --json' lists",
                                       incident.culprits.size() - shown));
  }

  std::string strategy;
  for (const trace::Decided& decided : incident.decisions) {
    strategy += (strategy.empty() ? "" : "; then ") + decided.strategy;
    if (decided.strategy != "last gasp") strategy += fmt::format(" ({})", decided.summary);
  }
  lines.emplace_back("strategy", strategy.empty() ? strategy_of(incident) : strategy);
  if (incident.outcome == "recovered") {
    lines.emplace_back(
        "cost",
        fmt::format("{} redone, {} repaired, {} in all", count_of(incident.steps_redone, "step"),
                    format_size(incident.bytes_repaired), format_seconds(incident.duration())));
  } else if (incident.outcome == "ended") {
    lines.emplace_back("outcome", "the job ended: " + incident.end_message);
  } else if (incident.outcome == "unknown") {
    lines.emplace_back("outcome", "the record ends before a recovery");
  }
  return lines;
}

std::string name_of(const History& history, const MemberRecord& record) {
  const std::string name =
      fmt::format("member {}", static_cast<std::uint32_t>(record.identity.member));
  return history.launches > 1 ? fmt::format("launch {}, {}", record.launch, name) : name;
}

std::string ranks_of(const MemberRecord& record) {
  if (record.ranks.empty()) return record.journal != nullptr ? "spare" : "no journal";
  if (record.ranks.size() == 1) return fmt::format("rank {}", record.ranks.front());
  return fmt::format("rank {}{}{}", record.ranks.front(),
                     record.ranks.size() > 2 ? " → … → " : " → ", record.ranks.back());
}

std::string location_of(const trace::Joined& identity) {
  return fmt::format("process {} on {}{}", identity.pid, identity.host,
                     identity.device.empty() ? "" : ", device " + identity.device);
}

std::string title_of(const Segment& segment) {
  using enum Segment::Kind;
  switch (segment.kind) {
    case discarded: return fmt::format("step {}, discarded", segment.first_step);
    case recovery: return "recovery: " + segment.name;
    case standby: return "standing by";
    case marked: return segment.name;
    case steps: break;
  }
  return segment.first_step == segment.last_step
             ? fmt::format("step {}", segment.first_step)
             : fmt::format("steps {}–{}", segment.first_step, segment.last_step);
}

std::string outcome_of(const History& history) {
  if (!history.ending) return "still running, or cut off";
  const auto& [reason, message] = *history.ending;
  return reason == "finished" ? reason : fmt::format("{}: {}", reason, message);
}

}  // namespace regroup::report
