#pragma once

// The optimizer's state lies in the order of the parameters' declaration. The caller's memory for
// parameters and gradients may lie in any order, with gaps. The functions here find what is
// contiguous in memory, so that as few collectives as possible can cover it in place.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "recovery/optimizer/parameter_layout.hpp"
#include "regroup/gradient_reducer.hpp"

namespace regroup::optimizer {

/// For each slot, the index of the slot that directly follows it in memory and has the same type,
/// or `no_slot`.
using Adjacency = std::vector<std::int32_t>;
inline constexpr std::int32_t no_slot = -1;

/// The adjacency of the parameters' `values`, or of their `gradient`s, in this process's memory.
Adjacency adjacency_of(const ParameterLayout& layout, Buffer Parameter::*memory);

/// The adjacency in one array that has the layout's own order.
Adjacency adjacency_in_order(const ParameterLayout& layout);

/// A collective of `group`. Keeps only the entries that are equal on all ranks. Tensors can be
/// adjacent on one rank by chance, but all ranks must issue the same collectives.
void keep_common(const Group& group, Adjacency& adjacency);

/// Non-empty slots whose memory lies back to back, in this order.
struct Run {
  std::vector<const Slot*> slots;
  std::size_t count = 0;  ///< Elements in all slots.

  /// Calls visit(slot, part, owner, offset) for the part of each slot in each shard, in the order
  /// of memory. `offset` is how many elements into the run that part begins.
  template <class Visit>
  void for_each_part(std::span<const Shard> shards, Visit visit) const {
    std::size_t offset = 0;
    for (const Slot* slot : slots) {
      auto shard = std::ranges::partition_point(
          shards, [&](const Shard& each) { return range_of(each).end <= slot->range.begin; });
      for (; shard != shards.end() && shard->offset < slot->range.end; ++shard) {
        const Range part = overlap(slot->range, range_of(*shard));
        if (part.empty()) continue;
        visit(*slot, part, static_cast<Rank>(shard - shards.begin()), offset);
        offset += part.size();
      }
    }
  }
};

/// The runs of the slots from `first` up to `end`.
std::vector<Run> runs_of(const ParameterLayout& layout, const Adjacency& adjacency,
                         std::size_t first, std::size_t end);

inline std::vector<Run> runs_of(const ParameterLayout& layout, const Adjacency& adjacency) {
  return runs_of(layout, adjacency, 0, adjacency.size());
}

/// Appends `memory`, which holds `run`, to `buffers`. The owners in a ShardedBuffer must be in rank
/// order, so the memory is cut wherever an owner is followed by a lower rank.
void add_sharded_buffers(const Run& run, Buffer memory, std::span<const Shard> shards,
                         std::vector<detail::ShardedBuffer>& buffers);

}  // namespace regroup::optimizer
