#pragma once

#include <span>
#include <vector>

#include "tools/report/history.hpp"

// A History is built one launch at a time. This header is private to that.

namespace regroup::report {

/// The journals of one launch of a job.
struct Launch {
  int number = 1;
  std::span<const JournalFile> journals;
  const Clocks& clocks;
  std::span<const MemberRecord> records = {};

  /// Calls `visit(journal, time, event)` for each event of that type, one journal after the other.
  template <class Event>
  void each(auto visit) const {
    for (const JournalFile& journal : journals) {
      journal.each<Event>([&](Duration time, const Event& event) {
        visit(journal, clocks.at(journal, time), event);
      });
    }
  }

  /// Null if the member is not of this launch.
  const MemberRecord* record_of(MemberId member) const;

  /// When and how the job ended. Empty if it is still running, or if the journals stop earlier.
  std::optional<std::pair<Seconds, trace::Ended>> ending() const;
};

/// The result is sorted by member.
std::vector<MemberRecord> make_member_records(const Launch& launch);

/// Adds the launch's incidents and changes to the history. `launch.records` must be set.
void find_incidents(const Launch& launch, History& history);

}  // namespace regroup::report
