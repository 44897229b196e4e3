#pragma once

// The state lies in the order of the parameters' declaration, but their memory may lie in any, with
// gaps. This turns what is contiguous in memory into as few operations as the shards allow.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "recovery/optimizer/layout.hpp"

namespace regroup::optimizer {

/// For each slot, the one whose memory is of the same type and begins where its own ends.
using Links = std::vector<std::int32_t>;
inline constexpr std::int32_t no_link = -1;

/// Of each parameter's `values`, or its `gradient`, in this process.
Links links_of(const Layout& layout, Buffer Parameter::*memory);

/// Of an array in the layout's own order.
Links links_in_order(const Layout& layout);

/// A collective. Keeps the links that every rank has. An allocator's whims make others, and those
/// must not decide which operations there are.
void keep_common(const Group& group, Links& links);

/// Slots with elements whose memory lies back to back, in this order.
struct Run {
  std::vector<const Slot*> slots;
  std::size_t count = 0;

  /// Calls visit(slot, part, owner, place) for the part of each slot in each shard, in the order of
  /// memory. `place` is where in the run that part lies.
  template <class Visit>
  void for_each_part(std::span<const Shard> shards, Visit visit) const {
    std::size_t offset = 0;
    for (const Slot* slot : slots) {
      auto shard = std::partition_point(shards.begin(), shards.end(), [&](const Shard& candidate) {
        return range_of(candidate).end() <= slot->range.offset;
      });
      for (; shard != shards.end() && shard->offset < slot->range.end(); ++shard) {
        const Range part = slot->range.clipped_to(range_of(*shard));
        if (part.count == 0) continue;
        visit(*slot, part, static_cast<Rank>(shard - shards.begin()), Range{offset, part.count});
        offset += part.count;
      }
    }
  }
};

/// The runs of the slots from `first` up to `end`.
std::vector<Run> runs_of(const Layout& layout, const Links& links, std::size_t first,
                         std::size_t end);

inline std::vector<Run> runs_of(const Layout& layout, const Links& links) {
  return runs_of(layout, links, 0, links.size());
}

/// Memory in which the owners follow in rank order, as one reduce_scatter or all_gather needs.
struct Spread {
  Buffer whole;
  std::vector<std::size_t> counts;

  Buffer block_of(Rank owner) const noexcept;
};

/// Cuts `memory`, which holds `run`, wherever an owner is followed by a lower rank.
std::vector<Spread> spreads_of(const Run& run, Buffer memory, std::span<const Shard> shards);

}  // namespace regroup::optimizer
