#pragma once

#include <map>
#include <span>
#include <string>

#include "tools/report/journals.hpp"

namespace regroup::report {

/// Seconds, from the start of a run unless said otherwise.
using Seconds = double;

/// Maps the monotonic clocks of several hosts onto one time axis. It never changes once it is
/// built.
///
/// Wall clocks may be minutes apart. But all members commit a step, or enter a generation, at about
/// the same instant. So each clock is shifted until those instants agree, and the shift is fitted
/// again as the clock drifts. Only a clock that shares no such instant with another is placed by
/// its wall clock.
class Clocks {
 public:
  Clocks() = default;
  explicit Clocks(std::span<const JournalFile> journals);

  Seconds at(const JournalFile& journal, Duration time) const;

  /// When the first process began, in seconds since 1970.
  Seconds origin() const noexcept { return epoch_ + origin_; }

  /// Maps a reading of one clock to the shift that turns it into the common time. Shifts between
  /// two entries are interpolated.
  using Shifts = std::map<Seconds, Seconds>;

 private:
  std::map<std::string, Shifts> shifts_;
  /// The zero of the common time, in seconds since 1970. A double that counted from 1970 would be
  /// too coarse for single operations.
  Seconds epoch_ = 0;
  Seconds origin_ = 0;
};

}  // namespace regroup::report
