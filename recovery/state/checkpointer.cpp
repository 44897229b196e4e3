#include "recovery/state/checkpointer.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/pages.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/files.hpp"

namespace regroup {
namespace {

using namespace protocol;
using Reason = Terminated::Reason;

/// The axes that shape the state. Others may differ from one launch to the next.
std::string split_of(const MeshShape& shape) {
  return fmt::format("tp={} pp={} ep={}", shape.tp, shape.pp, shape.ep);
}

checkpoint::Id id_of(const View& view, Position position) {
  return {view.run, view.generation, position.step, position.stage()};
}

/// Goes between a seat's key and the member that has written a mirror of it.
constexpr std::string_view mirror_mark = ".mirror";

/// A mirror can lack its owner's last update. So each is an array of its own, which is read only if
/// the owner has saved none.
std::string key_of(const Checkpointer::Holder& holder, const StateEntry& entry, int stable_id) {
  std::string key = array_key(entry.declaration, holder.view.shape, holder.place, stable_id);
  const bool is_own = !entry.wanted.empty() && entry.wanted.front().stable_id == stable_id;
  if (entry.marks_stable_ids || stable_id == no_stable_id || is_own) return key;
  return fmt::format("{}{}{}", key, mirror_mark, static_cast<std::uint32_t>(holder.member));
}

/// A part that is being put together.
class PartBuilder {
 public:
  /// Lists the arrays of the member's place. Those of single seats, but for the markers, are
  /// listed as their pieces are added.
  PartBuilder(const Checkpointer::Holder& holder, Position position) : holder_(holder) {
    const Mesh mesh = holder.view.mesh();
    const std::vector<ModelCoords> places = places_of(mesh);
    const auto place = std::find(places.begin(), places.end(), holder.place) - places.begin();
    part = {id_of(holder.view, position), holder.member, split_of(holder.view.shape),
            static_cast<int>(place), static_cast<int>(places.size())};
    for (const View::Slot& slot : holder.view.ranks) seats_.insert(slot.stable_id.number);
    for (const auto& entry : holder.table.entries()) {
      const StateDeclaration& state = entry->declaration;
      if (!entry->is(StateKind::per_rank)) {
        if (!state.resizable) list(*entry, no_stable_id, state.count);
        if (state.resizable && !entry->pieces.empty()) {
          list(*entry, no_stable_id, entry->pieces.front().range().size());
        }
        continue;
      }
      for (Rank rank = 0; rank < mesh.world() && entry->marks_stable_ids; ++rank) {
        const StableId& stable_id = holder.view.ranks[rank].stable_id;
        const bool is_due =
            model_coords_of(mesh, rank) == holder.place && stable_id.since.step < position.step;
        if (is_due) list(*entry, stable_id.number, state.count);
      }
    }
  }

  /// Lists the piece's array. Returns false if the piece is of a seat that is gone.
  bool admit(const StateEntry& entry, const ReplicaRange& piece) {
    const int stable_id = piece.extent().stable_id;
    if (stable_id == no_stable_id) return true;
    if (seats_.contains(stable_id)) list(entry, stable_id, piece.range().size());
    return seats_.contains(stable_id);
  }

  /// Adds a range of an admitted piece, without its values.
  void add_outline(const StateEntry& entry, const ReplicaRange& piece, Range range) {
    part.pieces.push_back(
        {key_of(holder_, entry, piece.extent().stable_id), range.begin, piece.outline(range)});
  }

  checkpoint::Part part;

 private:
  void list(const StateEntry& entry, int stable_id, std::uint64_t count) {
    std::string key = key_of(holder_, entry, stable_id);
    if (!listed_.insert(key).second) return;
    part.arrays.push_back({std::move(key), entry.declaration.type, count, entry.contents});
  }

  const Checkpointer::Holder& holder_;
  std::set<int> seats_;
  std::set<std::string> listed_;
};

/// The stored array with that key, else a mirror of it, else another seat's if `state` inherits.
const checkpoint::Array* find_stored(const checkpoint::Reader& reader,
                                     const StateDeclaration& state, const std::string& key) {
  const auto first_from = [&](const std::string& prefix) -> const checkpoint::Array* {
    const auto at = std::ranges::lower_bound(reader.arrays(), prefix, {}, &checkpoint::Array::key);
    return at != reader.arrays().end() && at->key.starts_with(prefix) ? &*at : nullptr;
  };
  if (const auto* same = first_from(key); same != nullptr && same->key == key) return same;
  if (state.kind != StateKind::per_rank) return nullptr;
  if (const auto* mirror = first_from(key + std::string(mirror_mark))) return mirror;
  if (!state.inherited) return nullptr;
  return first_from(key.substr(0, key.find_last_not_of("0123456789") + 1));
}

/// Host copies of pieces that are not plain, for as long as a part refers to them.
using Staging = std::list<Mapping>;

Buffer stage(const ReplicaRange& piece, Range range, Staging& staging) {
  const Buffer values = piece.outline(range);
  return {staging.emplace_back(allocate_pages(values.bytes())).data(), values.count(),
          values.type()};
}

/// What this rank writes of a periodic checkpoint, so that each range is written once.
Range share_of(StateEntry& entry) {
  const Range own = entry.held(0)->range();
  if (entry.is(StateKind::sharded) || entry.is(StateKind::per_rank)) return own;
  return shard_range(own.size(), 1, static_cast<int>(entry.group.size()), entry.rank);
}

[[noreturn]] void refuse(const checkpoint::Id& id, const std::string& difference) {
  throw Terminated(Reason::mismatch, fmt::format("the checkpoint of {} is of another model: {}",
                                                 to_string(id), difference));
}

}  // namespace

Checkpointer::Checkpointer(const Options& options, const std::filesystem::path& folder, Hooks hooks)
    : options_(options),
      hooks_(std::move(hooks)),
      store_(folder),
      writer_(store_, options.checkpoint_keep,
              [writing = hooks_.writing](const checkpoint::Id& id) { writing(id.step); }) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && ::access(folder.c_str(), R_OK | W_OK | X_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  require(!error, "cannot keep checkpoints in {}: {}", quote(folder.string()), error.message());
  require(!store_.is_one_checkpoint(),
          "{} is one checkpoint, and no folder of checkpoints. To resume from it, name the folder "
          "that it lies in; if that has later ones, copy it into a new folder first",
          quote(folder.string()));
}

void Checkpointer::drain() {
  std::uint64_t bytes = checkpoint::bytes_written();
  while (!writer_.drain(options_.grace_period)) {
    if (const auto before = std::exchange(bytes, checkpoint::bytes_written()); bytes == before)
      return;
  }
}

void Checkpointer::save(const Holder& holder, Position position) {
  PartBuilder builder(holder, position);
  std::vector<StateEntry*> sources;
  for (const auto& entry : holder.table.entries()) {
    if (!builder.admit(*entry, *entry->held(0))) continue;
    builder.add_outline(*entry, *entry->held(0), share_of(*entry));
    sources.push_back(entry.get());
  }
  writer_.submit(std::move(builder.part), options_.op_timeout / 2,
                 [&](std::size_t piece, Buffer to) {
                   StateEntry& entry = *sources[piece];
                   const bool is_good = entry.held(0)->read_verified(share_of(entry), to);
                   if (!is_good) entry.raise_damage();
                   return is_good;
                 });
}

void Checkpointer::reserve(const Holder& holder) {
  if (options_.checkpoint_every == 0) return;
  checkpoint::Part sizes;
  for (const auto& entry : holder.table.entries()) {
    sizes.pieces.push_back({.values = entry->held(0)->outline(share_of(*entry))});
  }
  writer_.reserve(sizes);
}

void Checkpointer::save_emergency(const Holder& holder, Position position, bool may_write) {
  PartBuilder builder(holder, position);
  checkpoint::Part& part = builder.part;
  Staging staging;
  for (const auto& entry : holder.table.entries()) {
    for (ReplicaRange& piece : entry->pieces) {
      // Such a piece is an array of its own, so no other part could fill its holes.
      const bool stands_alone = entry->is(StateKind::per_rank) && !entry->marks_stable_ids;
      if ((!piece.verify() && stands_alone) || !builder.admit(*entry, piece)) continue;
      for (const Range range : piece.good(piece.range())) {
        const bool is_staged = may_write || !piece.is_plain();
        const Buffer values = is_staged ? stage(piece, range, staging) : piece.outline(range);
        if (is_staged && !piece.read_verified(range, values)) continue;
        builder.add_outline(*entry, piece, range);
        part.pieces.back().values = values;
      }
    }
  }
  try {
    store_.write(part, hooks_.gasping);
  } catch (const std::system_error& error) {
    log::error("cannot save step {}: {}", position.step, error.what());
  }
}

bool Checkpointer::begun(const View& view, Position position) const {
  return store_.begun(id_of(view, position));
}

bool Checkpointer::publish(const View& view, Position position) const {
  return publish(id_of(view, position));
}

bool Checkpointer::publish(const checkpoint::Id& id) const {
  try {
    return store_.publish(id, options_.checkpoint_keep);
  } catch (const std::system_error& error) {
    log::warning("cannot publish {}: {}", to_string(id), error.what());
  }
  // Its parts alone make it whole.
  try {
    return checkpoint::Reader(store_.folder(id)).id() == id;
  } catch (const std::runtime_error&) {
    return false;
  }
}

std::uint64_t Checkpointer::bytes_so_far(const View& view, Position position) const try {
  return store_.bytes_so_far(id_of(view, position));
} catch (const std::system_error&) {
  return 0;
}

std::optional<checkpoint::Id> Checkpointer::best() const try {
  for (const checkpoint::Id& id : store_.list()) {
    if (publish(id)) return id;
  }
  return std::nullopt;
} catch (const std::system_error& error) {
  log::warning("{}", error.what());
  return std::nullopt;
}

bool Checkpointer::has_step(std::int64_t step) const {
  const std::optional<checkpoint::Id> id = best();
  return id && id->step == step;
}

std::optional<std::string> Checkpointer::describe_best() const {
  const std::optional<checkpoint::Id> id = best();
  if (!id) return std::nullopt;
  return fmt::format("step {} is saved in {}", id->step, store_.folder(*id).string());
}

std::optional<checkpoint::Id> Checkpointer::load(const Holder& holder, const Reload& reload,
                                                 const Group& world) {
  const std::vector<checkpoint::Id> ids = candidates(reload, world);
  if (ids.empty() && reload.may_start_afresh) {
    if (world.rank() == 0)
      log::info("{} has no checkpoint, so the job starts from nothing", quote(folder().string()));
    return std::nullopt;
  }

  std::string damage;
  for (const checkpoint::Id& id : ids) {
    std::string found;
    try {
      read(holder, id);
    } catch (const checkpoint::LaterFormat& error) {
      throw Terminated(Reason::mismatch, error.what());
    } catch (const checkpoint::Damaged& error) {
      found = error.what();
    } catch (const std::system_error& error) {
      throw Terminated(Reason::state_lost,
                       fmt::format("cannot read a checkpoint: {}", error.what()));
    }
    Rank witness = found.empty() ? world.size() : world.rank();
    world.all_reduce({&witness, 1}, ReduceOp::min);
    if (witness < world.size()) {
      damage = world.broadcast_bytes(found, witness);
      if (world.rank() == 0) log::warning("passing over {}: {}", to_string(id), damage);
      continue;
    }
    if (world.rank() == 0) {
      if (!reload.may_start_afresh) store_.revoke(id, holder.view.run, holder.view.generation);
      log::info("loaded {}", store_.folder(id).string());
    }
    world.barrier();
    return id;
  }

  const std::string folder = quote(store_.root().string());
  if (!damage.empty()) damage = fmt::format(" ({})", damage);
  throw Terminated(
      Reason::state_lost,
      reload.may_start_afresh
          ? fmt::format("no checkpoint in {} is whole{}; move them away to train from scratch",
                        folder, damage)
          : fmt::format("{}, and {} has no whole checkpoint to go back to{}", reload.why, folder,
                        damage));
}

/// One rank looks, so that all try the same ones in the same order.
std::vector<checkpoint::Id> Checkpointer::candidates(const Reload& reload, const Group& world) {
  writer_.drain(options_.op_timeout / 2);
  world.barrier();
  std::vector<checkpoint::Id> ids;
  if (world.rank() == 0) ids = store_.list();
  std::erase_if(ids, [&](const checkpoint::Id& id) { return id.step > reload.newest_step; });
  auto count = static_cast<std::int64_t>(ids.size());
  world.broadcast({&count, 1}, 0);
  ids.resize(count);
  static_assert(std::has_unique_object_representations_v<checkpoint::Id>);
  world.broadcast(std::as_writable_bytes(std::span(ids)), 0);
  return ids;
}

void Checkpointer::read(const Holder& holder, const checkpoint::Id& id) const {
  const checkpoint::Reader reader(store_.folder(id));
  if (const std::string split = split_of(holder.view.shape); reader.mesh() != split) {
    refuse(id, fmt::format("it is split {}, and this job {}", reader.mesh(), split));
  }
  hooks_.loading();
  for (const auto& entry : holder.table.entries()) {
    entry->pieces.clear();
    const StateDeclaration& state = entry->declaration;
    for (const Extent& extent : entry->wanted) {
      const std::string key = key_of(holder, *entry, extent.stable_id);
      const checkpoint::Array* stored = find_stored(reader, state, key);
      // A seat is missing if the job was smaller then.
      if (stored == nullptr && extent.stable_id == no_stable_id && !entry->is_optional) {
        refuse(id, fmt::format("it lacks {}", quote(key)));
      }
      if (stored != nullptr &&
          (stored->type != state.type || (stored->count != state.count && !state.resizable))) {
        refuse(id, fmt::format("{} is {} x {} there, and {} x {} here", quote(key), stored->count,
                               to_string(stored->type), state.count, to_string(state.type)));
      }
      if (stored != nullptr && stored->contents != entry->contents) {
        refuse(id, fmt::format("{} holds other tensors there", quote(key)));
      }

      const std::uint64_t count = stored != nullptr    ? stored->count
                                  : entry->is_optional ? 0
                                                       : entry->memory.count();
      ReplicaRange& piece = state.resizable ? entry->renew(count)
                                            : entry->pieces.emplace_back(entry->make_piece(extent));
      if (stored != nullptr) {
        Staging staging;
        const Buffer values =
            piece.is_plain() ? piece.outline(piece.range()) : stage(piece, piece.range(), staging);
        reader.read(stored->key, piece.range().begin, values);
        if (!piece.is_plain()) piece.write(piece.range(), values);
      } else if (count != 0) {
        copy(entry->memory, piece.values());
      }
      piece.seal();
    }
  }
}

}  // namespace regroup
