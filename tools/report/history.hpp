#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tools/report/clocks.hpp"
#include "tools/report/journals.hpp"

/// What happened in a run, as pieced together from its journals and flight rings.
namespace regroup::report {

/// A stretch of one member's life.
struct Segment {
  enum class Kind : std::uint8_t { steps, discarded, recovery, standby, marked };

  Kind kind = Kind::steps;
  Seconds begin = 0;
  Seconds end = 0;
  Generation generation = 0;  ///< At its beginning.
  Rank rank = -1;
  std::string name = {};  ///< Of a phase or a mark.
  std::int64_t first_step = 0;
  std::int64_t last_step = 0;
};

struct MemberRecord {
  int launch = 1;
  trace::Joined identity;
  const JournalFile* journal = nullptr;  ///< Null if only the coordinator has a record of it.
  Seconds begin = 0;
  Seconds end = 0;
  std::vector<Rank> ranks = {};  ///< That it has held, in order.
  std::vector<Segment> segments = {};
  std::optional<trace::Ended> ending = {};
  std::map<Generation, Rank> rank_in = {};  ///< For each generation that it was part of.
};

struct Culprit {
  trace::Faulted fault;
  Seconds time = 0;
  const MemberRecord* record = nullptr;  ///< Null for a founder that never joined.
  std::string stack = {};
  /// Of a member that never came back.
  std::optional<trace::Flight::Operation> last_operation = {};
};

/// From a fault until the job trains again or has ended, however many more come meanwhile. A
/// straggler is one too.
struct Incident {
  int launch = 1;
  Generation generation = 0;
  std::int64_t step = 0;
  std::string cause;
  Seconds time = 0;  ///< When it was detected.
  Seconds end = 0;
  std::vector<Culprit> culprits = {};
  std::vector<trace::Decided> decisions = {};
  /// "recovered", "ended" if the job did, "unknown" if the record does, or "none" needed.
  std::string outcome = {};
  std::string end_message = {};  ///< Of a job that ended.
  std::int64_t steps_redone = 0;
  std::uint64_t bytes_repaired = 0;
  std::vector<std::pair<std::string, Seconds>> phases = {};

  /// The sum of the phases.
  Seconds duration() const;
};

/// What is no incident: the job grows, a member leaves, a spare dies.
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

/// Of all members that logged it.
struct Sample {
  Seconds time = 0;
  std::int64_t step = 0;
  trace::Summary summary = {};
};

/// Its parts point to each other, so it stays where it is made.
class History {
 public:
  /// A folder may have seen many launches. Unless `all` are wanted, this takes the last and those
  /// from whose checkpoints it has resumed. Throws UsageError if `run_dir` is no run folder.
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
  std::optional<trace::Ended> ending;  ///< Of the last launch.
  std::vector<MemberRecord> records;   ///< By launch and member.
  std::vector<Incident> incidents;     ///< These and the rest, in the order of time.
  std::vector<Change> changes;
  std::vector<StepRun> progress;
  std::map<std::string, std::vector<Sample>> scalars;

  /// From the first step's start, the share of the time that went into steps which were kept.
  std::optional<double> goodput;
};

}  // namespace regroup::report
