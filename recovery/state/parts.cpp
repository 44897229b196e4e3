#include "recovery/state/parts.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "src/base/pages.hpp"

namespace regroup {
namespace {

using namespace protocol;

/// Builds the part that one member contributes to a checkpoint.
class PartBuilder {
 public:
  /// Lists the arrays that members at these model coordinates must cover between them. An array of
  /// per-rank state is listed only when admit() is called for it. The exception is the state that
  /// marks stable ids: listing it for every rank makes the checkpoint incomplete until each rank,
  /// or a mirror of it, has been saved.
  PartBuilder(const StateHolder& holder, Position position) : holder_(holder) {
    const Mesh mesh = holder.view.mesh();
    const std::vector<ModelCoords> places = all_model_coords(mesh);
    const auto place =
        std::find(places.begin(), places.end(), holder.model_coords) - places.begin();
    part = {id_of(holder.view, position), holder.member, split_of(holder.view.shape),
            static_cast<int>(place), static_cast<int>(places.size())};
    for (const View::Slot& slot : holder.view.ranks) stable_ids_.insert(slot.stable_id.number);
    for (const auto& entry : holder.table.entries()) {
      const StateDeclaration& state = entry->declaration;
      if (!entry->is(StateKind::per_rank)) {
        if (!state.resizable) list(*entry, no_stable_id, state.count);
        if (state.resizable && !entry->replica_ranges.empty()) {
          list(*entry, no_stable_id, entry->replica_ranges.front().range().size());
        }
        continue;
      }
      for (Rank rank = 0; rank < mesh.world() && entry->marks_stable_ids; ++rank) {
        const StableId& stable_id = holder.view.ranks[rank].stable_id;
        const bool is_due = model_coords_of(mesh, rank) == holder.model_coords &&
                            stable_id.since.step < position.step;
        if (is_due) list(*entry, stable_id.number, state.count);
      }
    }
  }

  /// Lists the array of a per-rank `replica`. Returns false if its stable id is no longer in the
  /// view, and then the replica must be left out.
  bool admit(const StateEntry& entry, const ReplicaRange& replica) {
    const int stable_id = replica.extent().stable_id;
    if (stable_id == no_stable_id) return true;
    if (stable_ids_.contains(stable_id)) list(entry, stable_id, replica.range().size());
    return stable_ids_.contains(stable_id);
  }

  /// Adds a range of an admitted replica to the part. The caller supplies the values later.
  void add_outline(const StateEntry& entry, const ReplicaRange& replica, Range range) {
    part.pieces.push_back(
        {key_of(holder_, entry, replica.extent().stable_id), range.begin, replica.outline(range)});
  }

  checkpoint::Part part;

 private:
  void list(const StateEntry& entry, int stable_id, std::uint64_t count) {
    std::string key = key_of(holder_, entry, stable_id);
    if (!listed_.insert(key).second) return;
    part.arrays.push_back({std::move(key), entry.declaration.type, count, entry.contents});
  }

  const StateHolder& holder_;
  std::set<int> stable_ids_;
  std::set<std::string> listed_;
};

Range share_of(StateEntry& entry) {
  const Range own = entry.held(0)->range();
  if (entry.is(StateKind::sharded) || entry.is(StateKind::per_rank)) return own;
  return shard_range(own.size(), 1, static_cast<int>(entry.group.size()), entry.rank);
}

}  // namespace

std::string split_of(const MeshShape& shape) {
  return fmt::format("tp={} pp={} ep={}", shape.tp, shape.pp, shape.ep);
}

checkpoint::Id id_of(const View& view, Position position) {
  return {view.run, view.generation, position.step, position.stage()};
}

std::string key_of(const StateHolder& holder, const StateEntry& entry, int stable_id) {
  std::string key = array_key(entry.declaration, holder.view.shape, holder.model_coords, stable_id);
  const bool is_own = !entry.wanted.empty() && entry.wanted.front().stable_id == stable_id;
  if (entry.marks_stable_ids || stable_id == no_stable_id || is_own) return key;
  return fmt::format("{}{}{}", key, mirror_mark, static_cast<std::uint32_t>(holder.member));
}

Buffer stage(const ReplicaRange& replica, Range range, Staging& staging) {
  const Buffer values = replica.outline(range);
  return {staging.emplace_back(allocate_pages(values.bytes())).data(), values.count(),
          values.type()};
}

checkpoint::Part outline_share(const StateHolder& holder) {
  checkpoint::Part sizes;
  for (const auto& entry : holder.table.entries()) {
    sizes.pieces.push_back({.values = entry->held(0)->outline(share_of(*entry))});
  }
  return sizes;
}

bool submit_share(checkpoint::BackgroundWriter& writer, const StateHolder& holder,
                  Position position, Duration timeout) {
  PartBuilder builder(holder, position);
  std::vector<StateEntry*> sources;
  for (const auto& entry : holder.table.entries()) {
    if (!builder.admit(*entry, *entry->held(0))) continue;
    builder.add_outline(*entry, *entry->held(0), share_of(*entry));
    sources.push_back(entry.get());
  }
  return writer.submit(std::move(builder.part), timeout, [&](std::size_t piece, Buffer to) {
    StateEntry& entry = *sources[piece];
    const bool is_good = entry.held(0)->read_verified(share_of(entry), to);
    if (!is_good) entry.raise_damage();
    return is_good;
  });
}

void submit_share_or_nothing(checkpoint::BackgroundWriter& writer, const StateHolder& holder,
                             Position position) {
  if (submit_share(writer, holder, position, Duration::zero())) return;
  writer.submit({.id = id_of(holder.view, position), .writer = holder.member}, Duration::zero());
}

checkpoint::Part all_held(const StateHolder& holder, Position position, bool may_write,
                          Staging& staging) {
  PartBuilder builder(holder, position);
  checkpoint::Part& part = builder.part;
  for (const auto& entry : holder.table.entries()) {
    for (ReplicaRange& replica : entry->replica_ranges) {
      // Per-rank state is stored as an array of its own, so no other part could fill the holes that
      // damaged blocks would leave. A damaged copy is therefore left out altogether.
      const bool stands_alone = entry->is(StateKind::per_rank) && !entry->marks_stable_ids;
      if ((!replica.verify() && stands_alone) || !builder.admit(*entry, replica)) continue;
      for (const Range range : replica.good(replica.range())) {
        const bool is_staged = may_write || !replica.is_plain();
        const Buffer values = is_staged ? stage(replica, range, staging) : replica.outline(range);
        if (is_staged && !replica.read_verified(range, values)) continue;
        builder.add_outline(*entry, replica, range);
        part.pieces.back().values = values;
      }
    }
  }
  return std::move(part);
}

}  // namespace regroup
