#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "recovery/protocol/view.hpp"
#include "recovery/state/replica_range.hpp"
#include "regroup/state.hpp"

namespace regroup {

/// One declared state: what this member holds of it, and what it should hold.
class detail::StateEntry {
 public:
  /// Another rank's per-rank state, which this member keeps a copy of.
  struct Mirror {
    Rank source = 0;    ///< In the world.
    ReplicaRange next;  ///< Its state at the vote that is under way.
    std::uint64_t next_sum = 0;
    std::uint64_t sum = 0;     ///< The checksum of what the source has last sent, once committed.
    bool is_arriving = false;  ///< In `next`.
    bool is_extrapolated = false;  ///< See extrapolate_mirrors(). `next` then has what was sent.
  };

  protocol::StateDeclaration declaration;
  Buffer memory;  ///< The caller's. For sharded state it only says on which device, if any.
  std::vector<Buffer> external_storages;  ///< ShardedSpec::memory.
  std::function<void(std::size_t, Buffer)> initialize;
  std::vector<TensorInfo> contents;
  ResizableState::Resize resize;
  bool is_optional = false;  ///< A checkpoint may lack it, since it was declared empty.

  /// A constant per-rank state that shows which seats a checkpoint has.
  bool marks_stable_ids = false;

  // Set by the table.
  bool is_dropped = false;
  std::function<void()> before_release;
  bool checksums = true;
  bool updating = false;
  std::function<void()> raise_damage;  ///< Throws StepAborted if any piece has turned bad.

  /// Their good blocks are right at the committed position. During a repair there are old pieces
  /// and new ones. For state that changes while a step computes they are copies of it, on the host.
  std::list<ReplicaRange> pieces;
  std::optional<ReplicaRange> earlier;  ///< See StateTable::keep_saved().
  PoisonGuard live_guard;               ///< Of `memory`, where that is not a piece.

  // This generation's layout.
  std::vector<Rank> group;     ///< World ranks.
  Rank rank = 0;               ///< In `group`.
  std::vector<Extent> wanted;  ///< This member's own first. Mirrors are not among them.
  std::vector<Rank> mirror_holders;
  std::vector<Mirror> mirrors;
  std::uint64_t mirrored_sum = 0;  ///< The checksum of what it has last sent to `mirror_holders`.
  std::vector<Shard> shards;
  std::vector<Copy> copies;

  bool is(protocol::StateKind kind) const noexcept { return declaration.kind == kind; }
  bool is_saved_each_step() const noexcept {
    return is(protocol::StateKind::rewound) || is(protocol::StateKind::per_rank);
  }

  /// Works out what the participant with that index should hold. No piece changes.
  void lay_out(const protocol::View& view, int self, int replicas);

  /// Drops every piece outside the layout, which must be whole.
  void settle();

  /// Of a resizable state a member has one piece a seat, so there the range does not count.
  ReplicaRange* find(const Extent& extent);

  /// The piece for `wanted[index]`, or null if there is none yet.
  ReplicaRange* held(std::size_t index) {
    return index < wanted.size() ? find(wanted[index]) : nullptr;
  }

  /// Room for an extent, not yet among the pieces.
  ReplicaRange make_piece(const Extent& extent) const;

  /// Makes a piece that is a copy, and not the caller's memory, `count` elements long. If it was
  /// not, it loses its contents.
  void fit(ReplicaRange& piece, std::uint64_t count) const;

  /// Asks the caller for memory of that size, unless the state has it.
  void fit_memory(std::uint64_t count);

  /// Replaces this member's own piece by one of `count` elements, with no contents yet.
  ReplicaRange& renew(std::uint64_t count);

 private:
  bool is_same(const Extent& a, const Extent& b) const noexcept {
    return declaration.resizable ? a.stable_id == b.stable_id : a == b;
  }
  void lay_out_shards(const protocol::Placement& placement);
  void lay_out_mirrors(const protocol::Placement& placement, const protocol::View& view);
};

using detail::StateEntry;

}  // namespace regroup
