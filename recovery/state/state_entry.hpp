#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "recovery/protocol/view.hpp"
#include "recovery/state/replica_range.hpp"
#include "regroup/state.hpp"

namespace regroup {

/// One declared state: which replica ranges this member holds of it, and which it should hold in
/// the present view. It belongs to the StateTable, and is used from the job's thread.
///
/// The four kinds of state differ as follows. Code asks through the predicates below.
///
///     kind        replica range          written            other copies
///     replicated  the caller's memory    only in an update  on every rank of the group
///     rewound     a saved host copy      at any time        on every rank of the group
///     per_rank    a saved host copy      at any time        mirrors on a few other ranks
///     sharded     one for each shard     only in an update  on the shard's other holders
class detail::StateEntry {
 public:
  /// This member's copy of another rank's per-rank state. The committed values are one of the
  /// entry's replica ranges. See mirrors.hpp.
  struct Mirror {
    Rank source = 0;    ///< The world rank whose state it is.
    ReplicaRange next;  ///< Receives the source's state before a vote, and is swapped in on commit.
    std::uint64_t next_sum = 0;  ///< The checksum of the values in `next`.
    std::uint64_t sum = 0;     ///< The checksum of the last committed values that the source sent.
    bool is_arriving = false;  ///< The exchange that is not yet committed puts values in `next`.
    /// The committed values are a guess by extrapolate_mirrors(), and `next` has the last real
    /// ones.
    bool is_extrapolated = false;
  };

  // Set by the declaration.
  protocol::StateDeclaration declaration;
  Buffer memory;  ///< The caller's memory. For sharded state it is empty, and gives the location.
  std::vector<Buffer> external_storages;  ///< ShardedSpec::memory.
  std::function<void(std::size_t, Buffer)> initialize;
  std::vector<TensorInfo> contents;
  ResizableState::Resize resize;
  bool is_optional = false;  ///< A checkpoint may lack this state, since it was declared empty.

  /// This is a constant per-rank state of the job's own. It shows which stable ids a checkpoint
  /// must have.
  bool marks_stable_ids = false;

  // Set by the table.
  bool is_dropped = false;  ///< The caller has destroyed its handle, and maybe the memory.
  std::function<void()> before_release;
  bool checksums = true;
  bool updating = false;               ///< An update is running, so the state may be written.
  std::function<void()> raise_damage;  ///< Throws StepAborted if any state has new damage.
  /// See StateTable::check_shards_on_device().
  std::function<void(bool on_device)> check_shards_on_device;

  /// The replica ranges that this member holds, mirrors included. Their good blocks have the values
  /// of the committed position. During a repair, ranges of the old and the new layout coexist.
  std::list<ReplicaRange> replica_ranges;
  std::optional<ReplicaRange> earlier;  ///< See StateTable::keep_saved().
  PoisonGuard live_guard;  ///< Guards `memory`, if the replica range is only a saved copy of it.

  // This generation's layout, set by lay_out().
  std::vector<Rank> group;     ///< The world ranks of the state's group.
  Rank rank = 0;               ///< This member's index in `group`.
  std::vector<Extent> wanted;  ///< What this member should hold, its own first, without mirrors.
  std::vector<Rank> mirror_holders;  ///< The world ranks that mirror this member's state.
  std::vector<Mirror> mirrors;
  std::uint64_t mirrored_sum = 0;  ///< The checksum of the values last sent to `mirror_holders`.
  std::vector<Shard> shards;
  std::vector<Copy> copies;  ///< For sharded state, one for each of `wanted`.

  bool is(protocol::StateKind kind) const noexcept { return declaration.kind == kind; }
  bool is_sharded() const noexcept { return is(protocol::StateKind::sharded); }
  bool is_per_rank() const noexcept { return is(protocol::StateKind::per_rank); }

  /// Whether the replica range is the caller's `memory` itself.
  bool is_in_place() const noexcept { return is(protocol::StateKind::replicated); }

  /// Whether the replica range is a copy of `memory`, saved at each commit and restored on an
  /// abort.
  bool is_saved_each_step() const noexcept { return !is_in_place() && !is_sharded(); }

  /// Works out what participant `self` of `view` should hold. No replica range changes.
  void lay_out(const protocol::View& view, int self, int replicas);

  /// Ends a change of layout: drops every replica range that the layout does not want, and points
  /// `copies` at the rest. Every wanted range must be there.
  void settle();

  /// The replica range for `extent`, or null. For resizable state only the stable id is compared,
  /// since the size may have changed and a member holds one range for each id.
  ReplicaRange* find(const Extent& extent);

  /// The replica range for `wanted[index]`, or null if there is none yet.
  ReplicaRange* held(std::size_t index) {
    return index < wanted.size() ? find(wanted[index]) : nullptr;
  }

  /// A new replica range for `extent`, with no good blocks. The caller adds it to the entry.
  ReplicaRange make_replica_range(const Extent& extent) const;

  /// Makes a saved copy or a mirror `count` elements long. If its size changes, it loses its
  /// values.
  void fit(ReplicaRange& replica, std::uint64_t count) const;

  /// Asks the caller for `memory` of `count` elements, unless it has that size already.
  void fit_memory(std::uint64_t count);

  /// For resizable state: replaces this member's own replica range by a new one of `count`
  /// elements, with no good blocks.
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
