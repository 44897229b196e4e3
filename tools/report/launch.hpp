#pragma once

#include <span>
#include <vector>

#include "tools/report/history.hpp"

// The stages in which a History is made, one launch at a time.

namespace regroup::report {

struct Launch {
  int number = 1;
  std::span<const JournalFile> journals;
  const Clocks& clocks;
  std::span<const MemberRecord> records = {};

  /// Calls `visit(source, time, event)` for each event of that type, in no order of time.
  template <class Event>
  void each(auto visit) const {
    for (const JournalFile& journal : journals) {
      journal.each<Event>([&](Duration time, const Event& event) {
        visit(journal, clocks.at(journal, time), event);
      });
    }
  }

  /// Null if it has none.
  const MemberRecord* record_of(MemberId member) const;

  /// How the job ended, and when. Empty if it has not, or the record stops before.
  std::optional<std::pair<Seconds, trace::Ended>> ending() const;
};

/// By member.
std::vector<MemberRecord> make_member_records(const Launch& launch);

/// Adds the launch's incidents and changes. It needs its lanes.
void find_incidents(const Launch& launch, History& history);

}  // namespace regroup::report
