#pragma once

#include <map>
#include <span>
#include <string>

#include "tools/report/journals.hpp"

namespace regroup::report {

/// Seconds, from the start of a run unless said otherwise.
using Seconds = double;

/// Puts the monotonic clocks of several hosts on one line of time.
///
/// Wall clocks may be minutes apart. But all members commit a step, or enter a generation, at about
/// the same instant, so each clock is shifted until those agree, and anew as it drifts. Only a
/// clock that has no such instant in common with another is placed by its wall clock.
class Clocks {
 public:
  Clocks() = default;
  explicit Clocks(std::span<const JournalFile> journals);

  Seconds at(const JournalFile& journal, Duration time) const;

  /// When the first process began, in seconds since 1970.
  Seconds origin() const noexcept { return epoch_ + origin_; }

  /// The shift from a clock's reading to the common time, from some reading on.
  using Shifts = std::map<Seconds, Seconds>;

 private:
  std::map<std::string, Shifts> shifts_;
  Seconds epoch_ = 0;  ///< Of the common time. From 1970 a double would not resolve operations.
  Seconds origin_ = 0;
};

}  // namespace regroup::report
