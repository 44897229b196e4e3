#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "src/trace/format.hpp"

namespace regroup::trace {

/// Turns steps and scalars into Steps events. An event covers up to `stride` steps. The stride
/// starts at 1 and doubles after every `bytes_per_stride` bytes of events, so a journal grows with
/// the logarithm of the number of steps. Events end at multiples of the stride, so that the events
/// of different members line up. For one thread at a time.
class StepTally {
 public:
  static constexpr std::size_t bytes_per_stride = 256 << 10;

  void set_generation(Generation generation) noexcept { generation_ = generation; }

  /// Begins an attempt at `step`. Returns the event for the earlier steps if that event is
  /// complete. It is returned only now because a step can still gain scalars after its commit.
  std::optional<Stamped> begin(std::int64_t step, Duration time);
  void commit(Duration time);
  std::optional<Discarded> discard(Duration time);

  /// See Journal::scalar().
  void add(std::string_view name, double value, Duration time);

  /// Returns the event for the steps so far, even if it does not fill a stride.
  std::optional<Stamped> close();

 private:
  Generation generation_ = 0;
  std::int64_t stride_ = 1;
  std::size_t bytes_ = 0;  ///< The size of the events at the current stride.
  std::set<std::string, std::less<>> names_;

  std::optional<Steps> attempt_;
  Duration attempt_began_{};
  Steps open_;  ///< The committed steps that no event has covered yet.
  Duration open_began_{};
  Duration open_ended_{};
};

}  // namespace regroup::trace
