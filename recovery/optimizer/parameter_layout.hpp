#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "recovery/protocol/placement.hpp"
#include "regroup/replica_optimizer.hpp"
#include "src/device/device.hpp"

namespace regroup::optimizer {

/// Here, a Range counts elements of the flat array that a ParameterLayout defines.
using protocol::Range;

inline Range range_of(const Shard& shard) noexcept {
  return {shard.offset, shard.offset + shard.count};
}

/// The memory for `part`, given that `values` is the memory for `whole`, which contains `part`.
template <class Void>
BasicBuffer<Void> part_of(BasicBuffer<Void> values, Range whole, Range part) noexcept {
  return values.slice(part.begin - whole.begin, part.size());
}

/// A parameter and its range in the flat array.
struct Slot {
  Parameter parameter;
  Range range;

  /// The parameter's own memory for `part`, which lies in `range`.
  Buffer values(Range part) const noexcept { return part_of(parameter.values, range, part); }
};

/// Numbers the elements of some parameters as one flat array, in the order of their declaration.
/// The optimizer's state is sharded, and saved, as such arrays. The layout does not depend on the
/// number of ranks, nor on where the parameters lie in memory. It is constant once it is built.
class ParameterLayout {
 public:
  /// Appends a parameter, and returns the index of its slot.
  std::size_t add(Parameter parameter);

  std::span<const Slot> slots() const noexcept { return slots_; }
  std::size_t count() const noexcept { return slots_.empty() ? 0 : slots_.back().range.end; }
  std::vector<TensorInfo> contents() const;

  /// Where all the parameters lie.
  device::Location location() const noexcept { return location_; }
  const device::Device& device() const noexcept { return device::at(location_); }

  /// Whether the caller has given Parameter::gradient.
  bool has_gradients() const noexcept { return has_gradients_; }

  /// Calls visit(slot, part) for each parameter that has elements in `range`.
  template <class Visit>
  void for_each_in(Range range, Visit visit) const {
    auto slot = std::ranges::partition_point(
        slots_, [&](const Slot& candidate) { return candidate.range.end <= range.begin; });
    for (; slot != slots_.end() && slot->range.begin < range.end; ++slot) {
      const Range part = overlap(slot->range, range);
      if (!part.empty()) visit(*slot, part);
    }
  }

  /// These copy and convert between the parameters' memory and `values`, which holds the elements
  /// from `offset` on. On CUDA they do not wait.
  void read(std::size_t offset, Buffer values) const;
  void write(std::size_t offset, ConstBuffer values) const;

 private:
  std::vector<Slot> slots_;
  device::Location location_;
  bool has_gradients_ = false;
};

}  // namespace regroup::optimizer
