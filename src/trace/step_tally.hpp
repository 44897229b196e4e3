#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "src/trace/format.hpp"

namespace regroup::trace {

/// Turns steps and scalars into Steps events. The first cover one step each; after every
/// `bytes_per_stride` of them they cover twice as many, so that a journal grows with the logarithm
/// of the steps. They end at multiples of the stride, which members therefore have in common. One
/// thread at a time.
class StepTally {
 public:
  static constexpr std::size_t bytes_per_stride = 256 << 10;

  void set_generation(Generation generation) noexcept { generation_ = generation; }

  /// Returns the steps before it, if those are complete. Until then they may still gain scalars.
  std::optional<Stamped> begin(std::int64_t step, Duration time);
  void commit(Duration time);
  std::optional<Discarded> discard(Duration time);

  /// See Journal::scalar().
  void add(std::string_view name, double value, Duration time);

  /// Returns the steps so far, complete or not.
  std::optional<Stamped> close();

 private:
  Generation generation_ = 0;
  std::int64_t stride_ = 1;
  std::size_t bytes_ = 0;  ///< At this stride.
  std::set<std::string, std::less<>> names_;

  std::optional<Steps> attempt_;
  Duration attempt_began_{};
  Steps open_;
  Duration open_began_{};
  Duration open_ended_{};
};

}  // namespace regroup::trace
