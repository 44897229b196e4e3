#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tools/report/clocks.hpp"
#include "tools/report/journals.hpp"

/// What happened in a run, reconstructed from its journals and flight rings.
namespace regroup::report {

/// A stretch of one member's life.
struct Segment {
  enum class Kind : std::uint8_t { steps, discarded, recovery, standby, marked };

  Kind kind = Kind::steps;
  Seconds begin = 0;
  Seconds end = 0;
  Generation generation = 0;  ///< The generation in which the segment began.
  Rank rank = -1;
  std::string name = {};  ///< The name of a recovery phase or of a marked phase.
  std::int64_t first_step = 0;
  std::int64_t last_step = 0;
};

/// What one member did, from its joining to its end.
struct MemberRecord {
  int launch = 1;
  trace::Joined identity;
  /// Null if only the coordinator's journal mentions the member.
  const JournalFile* journal = nullptr;
  Seconds begin = 0;
  Seconds end = 0;
  std::vector<Rank> ranks = {};  ///< The ranks that it has held, in order.
  std::vector<Segment> segments = {};
  std::optional<trace::Ended> ending = {};
  std::map<Generation, Rank> rank_in = {};  ///< Its rank in each of its generations, or -1.
};

/// One fault of an incident, with what is known about the member that it names.
struct Culprit {
  trace::Faulted fault;
  Seconds time = 0;
  const MemberRecord* record = nullptr;  ///< Null for an initial member that never joined.
  std::string stack = {};
  /// The last entry of the flight ring, if the member never rejoined the job.
  std::optional<trace::Flight::Operation> last_operation = {};
};

/// The time from a fault until the job trains again or ends, including any further faults in that
/// time. A straggler and a verdict on a step are also reported as incidents.
struct Incident {
  int launch = 1;
  Generation generation = 0;
  std::int64_t step = 0;
  std::string cause;
  Seconds time = 0;  ///< When it was detected.
  Seconds end = 0;
  std::vector<Culprit> culprits = {};
  std::vector<trace::Decided> decisions = {};
  /// "recovered"; "ended" if the job ended; "unknown" if the journals end first; or "none" if no
  /// recovery was needed.
  std::string outcome = {};
  std::string end_message = {};  ///< The job's last message, if the outcome is "ended".
  std::int64_t steps_redone = 0;
  std::uint64_t bytes_repaired = 0;
  std::vector<std::pair<std::string, Seconds>> phases = {};
  /// For wrong arithmetic and skipped steps: "bad device", "no culprit", or a trace::Judged's.
  std::string verdict = {};

  /// The sum of the phases.
  Seconds duration() const;
};

/// An event that is no incident, as when the job grows, a member leaves or a spare dies.
struct Change {
  Seconds time = 0;
  std::string text;
};

/// Steps that the job has committed without a break.
struct StepRun {
  Seconds begin = 0;
  Seconds end = 0;
  std::int64_t first_step = 0;
  std::int64_t last_step = 0;
  int world = 0;
  bool begins_generation = false;

  double steps() const { return static_cast<double>(last_step - first_step) + 1; }
};

/// The values of one scalar at one step, summarised over all members that logged it.
struct Sample {
  Seconds time = 0;
  std::int64_t step = 0;
  trace::Summary summary = {};
};

/// All that the reports show about a run. Its parts point to each other, so it can be neither
/// copied nor moved. It never changes once it is built.
class History {
 public:
  /// A folder may hold many launches. Unless `all` is set, this reads only the last launch and
  /// those whose checkpoints it has resumed from. Throws UsageError if `run_dir` is not a run
  /// folder.
  History(const std::filesystem::path& run_dir, bool all);
  History(const History&) = delete;
  History& operator=(const History&) = delete;

  /// The time in the run of a reading of the member's own clock. The member must have a journal.
  Seconds at(const MemberRecord& record, Duration time) const {
    return clocks.at(*record.journal, time);
  }

  std::filesystem::path folder;
  std::string name;
  std::vector<std::string> flaws;  ///< What could not be read, or was left out.
  std::vector<JournalFile> journals;
  Clocks clocks;

  int launches = 0;
  Seconds duration = 0;
  std::optional<trace::Ended> ending;  ///< How the last launch ended.
  std::vector<MemberRecord> records;   ///< Sorted by launch and member.
  std::vector<Incident> incidents;     ///< This and the lists below are sorted by time.
  std::vector<Change> changes;
  std::vector<StepRun> progress;
  std::map<std::string, std::vector<Sample>> scalars;

  /// The share of the time since the first step's start that went into steps which were kept.
  std::optional<double> goodput;
};

}  // namespace regroup::report
