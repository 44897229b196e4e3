#include "recovery/state/checkpointer.hpp"

#include <algorithm>
#include <array>
#include <list>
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

/// A member that renews the claim reads the folder several times a second, so only a few do.
constexpr int max_claim_renewers = 8;

/// The axes of the mesh that determine what state a rank has. The other axes may differ between the
/// job that saves a checkpoint and the job that loads it.
std::string split_of(const MeshShape& shape) {
  return fmt::format("tp={} pp={} ep={}", shape.tp, shape.pp, shape.ep);
}

checkpoint::Id id_of(const View& view, Position position) {
  return {view.run, view.generation, position.step, position.stage()};
}

/// In the key of a mirror, this goes between the owner's key and the id of the writing member.
constexpr std::string_view mirror_mark = ".mirror";

/// The key of the array that stores `entry` for `stable_id`. A mirror of another rank's per-rank
/// state may lack the owner's last update. So each mirror is stored as an array of its own, and is
/// loaded only if the owner has saved nothing.
std::string key_of(const Checkpointer::Holder& holder, const StateEntry& entry, int stable_id) {
  std::string key = array_key(entry.declaration, holder.view.shape, holder.model_coords, stable_id);
  const bool is_own = !entry.wanted.empty() && entry.wanted.front().stable_id == stable_id;
  if (entry.marks_stable_ids || stable_id == no_stable_id || is_own) return key;
  return fmt::format("{}{}{}", key, mirror_mark, static_cast<std::uint32_t>(holder.member));
}

/// Builds the part that one member contributes to a checkpoint.
class PartBuilder {
 public:
  /// Lists the arrays that members at these model coordinates must cover between them. An array of
  /// per-rank state is listed only when admit() is called for it. The exception is the state that
  /// marks stable ids: listing it for every rank makes the checkpoint incomplete until each rank,
  /// or a mirror of it, has been saved.
  PartBuilder(const Checkpointer::Holder& holder, Position position) : holder_(holder) {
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

  const Checkpointer::Holder& holder_;
  std::set<int> stable_ids_;
  std::set<std::string> listed_;
};

/// The stored array with that key. For per-rank state that the checkpoint lacks, falls back on a
/// mirror of the array, and then, if the state is inherited, on the array of another stable id.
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

/// Host memory for the values of replica ranges that lie on a device or in external storage.
using Staging = std::list<Mapping>;

Buffer stage(const ReplicaRange& replica, Range range, Staging& staging) {
  const Buffer values = replica.outline(range);
  return {staging.emplace_back(allocate_pages(values.bytes())).data(), values.count(),
          values.type()};
}

/// The range of `entry` that this rank writes in a periodic checkpoint. The ranks that hold copies
/// of the same values divide them up, so that each value is written once.
Range share_of(StateEntry& entry) {
  const Range own = entry.held(0)->range();
  if (entry.is(StateKind::sharded) || entry.is(StateKind::per_rank)) return own;
  return shard_range(own.size(), 1, static_cast<int>(entry.group.size()), entry.rank);
}

[[noreturn]] void refuse(const checkpoint::Id& id, const std::string& difference) {
  throw Terminated(Reason::mismatch, fmt::format("the checkpoint of {} is of another model: {}",
                                                 to_string(id), difference));
}

/// A collective of the world. Returns the `problem` of the lowest rank whose problem is not empty.
std::optional<std::string> first_problem(const std::string& problem, const Group& world) {
  Rank first = problem.empty() ? world.size() : world.rank();
  world.all_reduce({&first, 1}, ReduceOp::min);
  if (first == world.size()) return std::nullopt;
  return world.broadcast_bytes(problem, first);
}

/// A collective of the world. If any rank has a problem, throws Terminated on every rank.
void end_on_any(const std::string& problem, const Group& world) {
  if (const auto first = first_problem(problem, world)) throw Terminated(Reason::mismatch, *first);
}

}  // namespace

Checkpointer::Checkpointer(const Options& options, const std::filesystem::path& folder, Hooks hooks,
                           checkpoint::Storage& storage)
    : options_(options),
      hooks_(std::move(hooks)),
      store_(folder, storage),
      writer_(store_, options.checkpoint_keep,
              [writing = hooks_.writing](const checkpoint::Id& id) { writing(id.step); }) {
  const std::error_code error = storage.prepare_root(folder);
  require(!error, "cannot keep checkpoints in {}: {}", quote(folder.string()), error.message());
  require(!store_.is_one_checkpoint(),
          "{} is one checkpoint, and no folder of checkpoints. To resume from it, name the folder "
          "that it lies in; if that has later ones, copy it into a new folder first",
          quote(folder.string()));
}

void Checkpointer::take_folder(MemberId member, bool should_test, const Group& world) {
  checkpoint::Claim& claim = claim_.value();
  const std::string name = quote(folder().string());
  const auto acquire = [&]() -> std::string {
    try {
      const std::optional<std::string> holder = claim.acquire();
      if (!holder) return "";
      return fmt::format("another job is using the checkpoint folder {}: {}", name, *holder);
    } catch (const std::system_error& error) {
      // The file system has no hard links, or is full. The job can go on without a claim. If the
      // folder cannot be written at all, the test below finds that out.
      log::warning("nothing keeps a second job out of {}: {}", name, error.what());
      return "";
    }
  };
  std::string problem = world.rank() == 0 ? acquire() : "";
  if (!should_test) return end_on_any(problem, world);

  // Each rank writes a probe file, and then looks for the next rank's.
  checkpoint::Storage& storage = store_.storage();
  try {
    checkpoint::make_folder(storage, claim.probe(member).parent_path());
    checkpoint::PendingFile(storage, claim.probe(member)).rename();
  } catch (const std::system_error& error) {
    if (problem.empty()) {
      problem = fmt::format("rank {} cannot write and rename files in the checkpoint folder: {}",
                            world.rank(), error.what());
    }
  }
  std::vector<std::int64_t> members(world.size());
  world.all_gather(std::array{static_cast<std::int64_t>(member)}, members);
  const Rank next = (world.rank() + 1) % world.size();
  const auto sees_next = storage.status(claim.probe(static_cast<MemberId>(members[next])));
  world.barrier();
  checkpoint::discard_file(storage, claim.probe(member));
  end_on_any(problem, world);
  end_on_any(sees_next ? ""
                       : fmt::format("the checkpoint folder {} is not shared: rank {} does not see "
                                     "what rank {} has written there",
                                     name, world.rank(), next),
             world);
}

void Checkpointer::keep_folder(int index, Generation generation) {
  renews_claim_ = claim_ && index < max_claim_renewers;
  if (claim_) claim_->keep(renews_claim_ ? std::optional(index) : std::nullopt, generation);
}

void Checkpointer::leave_folder(bool job_is_over) {
  if (!claim_ || !std::exchange(renews_claim_, false)) return;
  job_is_over ? claim_->release() : claim_->keep(std::nullopt, 0);
}

bool Checkpointer::is_taken() const try {
  return claim_ && claim_->is_lost();
} catch (const std::system_error&) {
  return false;
}

bool Checkpointer::is_kept_by_others(Generation generation, Duration timeout) try {
  leave_folder(false);
  return claim_ && claim_->is_kept_after(generation, timeout);
} catch (const std::system_error&) {
  return false;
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
  try {
    store_.write(part, hooks_.emergency_writing);
  } catch (const std::system_error& error) {
    log::error("cannot save step {}: {}", position.step, error.what());
  }
}

bool Checkpointer::begun(const View& view, Position position) const {
  return store_.begun(id_of(view, position));
}

bool Checkpointer::finalize(const View& view, Position position) const {
  return finalize(id_of(view, position));
}

bool Checkpointer::finalize(const checkpoint::Id& id) const {
  try {
    return store_.finalize(id, options_.checkpoint_keep);
  } catch (const std::system_error& error) {
    log::warning("cannot finalize {}: {}", to_string(id), error.what());
  }
  // Finalizing is optional: the checkpoint can be loaded if its parts are complete.
  try {
    return checkpoint::Reader(store_.folder(id), store_.storage()).id() == id;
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
    if (finalize(id)) return id;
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
    if (const auto problem = first_problem(found, world)) {
      damage = *problem;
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

/// A collective of the world. Only rank 0 lists the folder, so that all ranks try the same
/// checkpoints in the same order.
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
  const checkpoint::Reader reader(store_.folder(id), store_.storage());
  if (const std::string split = split_of(holder.view.shape); reader.mesh() != split) {
    refuse(id, fmt::format("it is split {}, and this job {}", reader.mesh(), split));
  }
  hooks_.loading();
  for (const auto& entry : holder.table.entries()) {
    entry->replica_ranges.clear();
    const StateDeclaration& state = entry->declaration;
    for (const Extent& extent : entry->wanted) {
      const std::string key = key_of(holder, *entry, extent.stable_id);
      const checkpoint::Array* stored = find_stored(reader, state, key);
      // Per-rank state may be missing, because the job that saved it may have had fewer ranks.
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
      ReplicaRange& replica =
          state.resizable ? entry->renew(count)
                          : entry->replica_ranges.emplace_back(entry->make_replica_range(extent));
      if (stored != nullptr) {
        Staging staging;
        const Buffer values = replica.is_plain() ? replica.outline(replica.range())
                                                 : stage(replica, replica.range(), staging);
        reader.read(stored->key, replica.range().begin, values);
        if (!replica.is_plain()) replica.write(replica.range(), values);
      } else if (count != 0) {
        copy(entry->memory, replica.values());
      }
      replica.compute_checksums();
    }
  }
}

}  // namespace regroup
