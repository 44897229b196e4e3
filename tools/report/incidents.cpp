// Groups a launch's faults, decisions and recoveries into incidents.

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "src/base/units.hpp"
#include "tools/report/launch.hpp"

namespace regroup::report {
namespace {

using namespace trace;
using Kind = Segment::Kind;

constexpr Generation never = std::numeric_limits<Generation>::max();

/// The generations that one incident has ended: from `first` up to, but without, the generation in
/// which the job has recovered.
struct GenerationRange {
  Generation first = 0;
  Generation recovered = never;

  bool has(Generation generation) const { return generation >= first && generation < recovered; }
};

/// The end of one recovery: when the last member resumed, and the bytes that all members received.
struct RecoveryEnd {
  Seconds time = 0;
  std::int64_t step = 0;
  std::uint64_t bytes = 0;
};

/// Finds the incidents of one launch, and adds them to the history. One thread.
class Analyzer {
 public:
  Analyzer(const Launch& launch, History& history) : launch_(launch), history_(history) {
    launch.each<Decided>([&](const JournalFile&, Seconds time, const Decided& decided) {
      decisions_[decided.generation] = {time, decided};
    });
    launch.each<Recovered>([&](const JournalFile&, Seconds time, const Recovered& recovered) {
      RecoveryEnd& all = recoveries_[recovered.generation];
      all = {std::max(all.time, time), recovered.step, all.bytes + recovered.bytes_received};
    });
    launch.each<Stack>([&](const JournalFile&, Seconds, const Stack& stack) {
      stacks_[{stack.member, stack.generation}] = stack.text;
    });
    gather_faults();
  }

  void find() {
    while (!faults_.empty()) history_.incidents.push_back(take_incident());
    account_for_end();
    launch_.each<Straggled>([&](const JournalFile&, Seconds time, const Straggled& straggled) {
      history_.incidents.push_back(describe_straggler(time, straggled));
    });
    launch_.each<Judged>(
        [&](const JournalFile&, Seconds time, const Judged& judged) { add_verdict(time, judged); });
    for (const auto& [generation, entry] : decisions_) {
      const auto& [time, decided] = entry;
      history_.changes.push_back(
          {time, fmt::format("after step {}: {}", decided.step, decided.summary)});
    }
  }

 private:
  /// A member's report of a fault counts only for a generation in which no coordinator recorded
  /// one.
  void gather_faults() {
    std::map<Generation, std::vector<Culprit>> reported;
    launch_.each<Faulted>([&](const JournalFile& journal, Seconds time, const Faulted& fault) {
      if (fault.cause == to_string(Cause::membership)) return;
      if (fault.rank < 0 && fault.member != MemberId::none) {
        if (journal.is_member()) return;
        history_.changes.push_back(
            {time, fmt::format("member {}, which had no rank, was lost: {}",
                               static_cast<std::uint32_t>(fault.member), fault.evidence)});
        return;
      }
      std::vector<Culprit>& known = (journal.is_member() ? reported : faults_)[fault.generation];
      const auto is_same = [&](const Culprit& each) { return each.fault.rank == fault.rank; };
      if (std::ranges::none_of(known, is_same)) {
        known.push_back({fault, time, launch_.record_of(fault.member)});
      }
    });
    faults_.merge(reported);
    for (auto& [generation, culprits] : faults_) {
      const auto is_nameless = [](const Culprit& each) { return each.fault.rank < 0; };
      if (culprits.size() > 1) std::erase_if(culprits, is_nameless);
      std::ranges::stable_sort(culprits, {}, &Culprit::time);
    }
  }

  /// Makes an incident of the earliest remaining fault and of all others before the next recovery.
  Incident take_incident() {
    GenerationRange range{faults_.begin()->first};
    const auto recovery = recoveries_.upper_bound(range.first);
    if (recovery != recoveries_.end()) range.recovered = recovery->first;

    Incident incident{launch_.number, range.first};
    do {
      for (Culprit& culprit : faults_.begin()->second) {
        incident.culprits.push_back(std::move(culprit));
      }
      faults_.erase(faults_.begin());
    } while (!faults_.empty() && range.has(faults_.begin()->first));
    incident.cause = incident.culprits.front().fault.cause;
    if (incident.cause == to_string(Cause::arithmetic)) {
      incident.verdict = incident.culprits.front().fault.rank >= 0 ? "bad device" : "no culprit";
    }
    incident.end = incident.time = incident.culprits.front().time;

    for (auto next = decisions_.upper_bound(range.first);
         next != decisions_.end() && next->first <= range.recovered;
         next = decisions_.erase(next)) {
      incident.decisions.push_back(next->second.second);
    }
    count_steps(incident, range);
    const Seconds stopped = time_phases(incident, range).value_or(incident.time);
    for (Culprit& culprit : incident.culprits) add_stack_and_flight(culprit, incident, stopped);

    if (recovery != recoveries_.end()) {
      mark_recovered(incident, recovery->second);
    } else if (const auto ending = launch_.ending()) {
      incident.outcome = "ended";
      incident.end_message = ending->second.message;
      incident.end = std::max(incident.end, ending->first);
    } else {
      incident.outcome = "unknown";
    }
    return incident;
  }

  /// A job can end badly with no fault, as when its ranks disagree on a call.
  void account_for_end() {
    const auto ending = launch_.ending();
    if (!ending) return;
    const auto& [time, ended] = *ending;
    std::vector<Incident>& incidents = history_.incidents;
    if (!incidents.empty() && incidents.back().launch == launch_.number &&
        incidents.back().outcome == "ended") {
      // Ranks that wait for each other time out first, and are then found to be in a cycle.
      if (ended.reason == "mismatch" && incidents.back().cause == to_string(Cause::timeout)) {
        incidents.back().cause = "deadlock";
      }
    } else if (ended.reason != "finished" && ended.reason != "stopped") {
      Incident& incident =
          incidents.emplace_back(Incident{launch_.number, 0, 1, ended.reason, time, time});
      incident.outcome = "ended";
      incident.end_message = ended.message;
      for (const MemberRecord& record : launch_.records) {
        for (const Segment& segment : record.segments) {
          incident.generation = std::max(incident.generation, segment.generation);
          if (segment.kind == Kind::steps)
            incident.step = std::max(incident.step, segment.last_step + 1);
        }
      }
    }
  }

  static void mark_recovered(Incident& incident, const RecoveryEnd& end) {
    incident.outcome = "recovered";
    incident.end = std::max(incident.end, end.time);
    incident.bytes_repaired = end.bytes;
    if (incident.decisions.empty()) return;
    incident.steps_redone += std::max<std::int64_t>(incident.decisions.front().step - end.step, 0);
  }

  /// The incident's step is the one that members discarded, or else the last one that they
  /// committed.
  void count_steps(Incident& incident, GenerationRange range) const {
    std::int64_t committed = incident.decisions.empty() ? 0 : incident.decisions.front().step;
    std::int64_t discarded = 0;
    for (const MemberRecord& record : launch_.records) {
      for (const Segment& segment : record.segments) {
        if (!range.has(segment.generation)) continue;
        if (segment.kind == Kind::steps) committed = std::max(committed, segment.last_step);
        if (segment.kind == Kind::discarded) discarded = std::max(discarded, segment.last_step);
      }
    }
    incident.step = discarded > 0 ? discarded : std::max<std::int64_t>(committed, 1);
    incident.steps_redone = discarded > 0 ? 1 : 0;
  }

  /// Takes the phases from a single survivor, so that they add up: the survivor that spent longest
  /// in them. Returns the time at which that survivor stopped its step.
  std::optional<Seconds> time_phases(Incident& incident, GenerationRange range) const {
    std::optional<Seconds> stopped;
    for (const MemberRecord& record : launch_.records) {
      Incident own;
      bool is_survivor = false;
      for (const Segment& segment : record.segments) {
        if (segment.kind == Kind::standby) is_survivor = false;
        if (segment.kind != Kind::recovery) continue;
        // Only the first phase of a recovery, the stop, is sure to be in the generation that
        // failed. Later phases may already be in the new generation.
        if (segment.name == to_string(Phase::stop)) {
          is_survivor = range.has(segment.generation) && segment.rank >= 0;
        }
        if (!is_survivor) continue;
        if (own.phases.empty()) own.time = segment.begin;
        auto phase =
            std::ranges::find(own.phases, segment.name, &std::pair<std::string, Seconds>::first);
        if (phase == own.phases.end()) phase = own.phases.insert(phase, {segment.name, 0});
        phase->second += segment.end - segment.begin;
      }
      if (own.duration() <= incident.duration()) continue;
      incident.phases = std::move(own.phases);
      stopped = own.time;
    }
    return stopped;
  }

  /// Adds the culprit's stack dump. If the member never rejoined, also reads from its flight ring
  /// which operation it was in, and when it last worked. That time gives the phase "detect".
  void add_stack_and_flight(Culprit& culprit, Incident& incident, Seconds stopped) const {
    const Faulted& fault = culprit.fault;
    if (const auto stack = stacks_.find({fault.member, fault.generation}); stack != stacks_.end()) {
      culprit.stack = stack->second;
    }
    const MemberRecord* record = culprit.record;
    if (record == nullptr || record->journal == nullptr) return;
    if (record->rank_in.upper_bound(fault.generation) != record->rank_in.end()) return;
    const std::optional<Flight> flight = read_flight(*record->journal);
    if (!flight) return;

    // The background threads of a hung member keep updating `last_alive`, so that field shows the
    // time of the fault only for a death or a freeze.
    const bool has_halted =
        fault.cause == to_string(Cause::died) || fault.cause == to_string(Cause::frozen);
    std::optional<Seconds> last_sign;
    const auto note = [&](Duration reading) {
      const Seconds time = launch_.clocks.at(*record->journal, reading);
      if (time <= culprit.time) last_sign = std::max(last_sign.value_or(time), time);
    };
    if (has_halted) note(flight->last_alive);
    for (const Flight::Operation& operation : flight->operations) {
      note(operation.began);
      if (operation.outcome == FlightRecorder::Outcome::done) note(*operation.ended);
      culprit.last_operation = operation;
    }

    if (&culprit != &incident.culprits.front()) return;
    if (flight->step > 0) incident.step = flight->step;
    if (!last_sign) return;
    incident.phases.emplace(incident.phases.begin(), "detect", std::max(stopped - *last_sign, 0.0));
  }

  /// A program that does not repeat its bits has done nothing wrong, so that is no incident.
  void add_verdict(Seconds time, const Judged& judged) {
    if (judged.verdict == "not repeatable") {
      history_.changes.push_back({time, fmt::format("step {}: {}", judged.step, judged.evidence)});
      return;
    }
    const bool is_fault = judged.verdict == "passing fault";
    const Faulted fault{is_fault ? std::string(to_string(Cause::arithmetic)) : "skipped",
                        judged.generation, judged.member, judged.rank, judged.evidence};
    Incident incident{launch_.number, fault.generation, judged.step, fault.cause, time, time};
    incident.culprits = {{fault, time, launch_.record_of(judged.member)}};
    incident.verdict = judged.verdict;
    incident.outcome = "none";
    history_.incidents.push_back(std::move(incident));
  }

  Incident describe_straggler(Seconds time, const Straggled& straggled) {
    const std::string evidence = fmt::format(
        "{:.0f}% slower than its peers: {} late in each step{}", 100 * straggled.ratio,
        format_duration(straggled.late), straggled.phase.empty() ? "" : ", in " + straggled.phase);
    const Faulted fault{"straggler", straggled.generation, straggled.member, straggled.rank,
                        evidence};
    const MemberRecord* record = launch_.record_of(straggled.member);
    Incident incident{launch_.number, fault.generation, straggled.step, fault.cause, time, time};
    incident.culprits = {{fault, time, record}};
    incident.outcome = "none";

    // The straggler was replaced if the next decision that no fault explains took its rank away.
    const auto next = decisions_.upper_bound(fault.generation);
    if (next == decisions_.end() || next->second.second.strategy != "replace") return incident;
    const bool keeps_rank = record != nullptr && record->rank_in.contains(next->first) &&
                            record->rank_in.at(next->first) >= 0;
    const auto recovery = recoveries_.find(next->first);
    if (keeps_rank || recovery == recoveries_.end()) return incident;
    incident.decisions = {next->second.second};
    time_phases(incident, {next->first - 1, next->first});
    mark_recovered(incident, recovery->second);
    decisions_.erase(next);
    return incident;
  }

  const Launch& launch_;
  History& history_;
  // Entries are removed from these two maps as incidents claim them.
  std::map<Generation, std::vector<Culprit>> faults_;
  std::map<Generation, std::pair<Seconds, Decided>> decisions_;
  std::map<Generation, RecoveryEnd> recoveries_;
  std::map<std::pair<MemberId, Generation>, std::string> stacks_;
};

}  // namespace

void find_incidents(const Launch& launch, History& history) { Analyzer(launch, history).find(); }

}  // namespace regroup::report
