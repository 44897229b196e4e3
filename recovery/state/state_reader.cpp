#include "recovery/state/state_reader.hpp"

#include <algorithm>

#include "src/base/check.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

using namespace protocol;
using checkpoint::Array;
using checkpoint::Reader;

[[noreturn]] void refuse(const Reader& reader, const std::string& difference) {
  throw Terminated(Terminated::Reason::mismatch,
                   fmt::format("the checkpoint of {} is of another model: {}",
                               to_string(reader.id()), difference));
}

/// The arrays whose keys begin with `prefix`.
std::span<const Array> with_prefix(const Reader& reader, const std::string& prefix) {
  const auto first = std::ranges::lower_bound(reader.arrays(), prefix, {}, &Array::key);
  return {first, std::partition_point(first, reader.arrays().end(), [&](const Array& array) {
            return array.key.starts_with(prefix);
          })};
}

const Array* first_with_prefix(const Reader& reader, const std::string& prefix) {
  const std::span<const Array> found = with_prefix(reader, prefix);
  return found.empty() ? nullptr : &found.front();
}

/// The stored array with that key. For per-rank state that the checkpoint lacks, falls back on a
/// mirror of the array, and then, if the state is inherited, on the array of another stable id.
const Array* find_stored(const Reader& reader, const StateDeclaration& state,
                         const std::string& key) {
  const Array* same = first_with_prefix(reader, key);
  if (same != nullptr && same->key == key) return same;
  if (state.kind != StateKind::per_rank) return nullptr;
  if (const Array* mirror = first_with_prefix(reader, key + std::string(mirror_mark)))
    return mirror;
  if (!state.inherited) return nullptr;
  return first_with_prefix(reader, key.substr(0, key.find_last_not_of("0123456789") + 1));
}

/// Likewise for per-rank state that was saved with another tp size, at whichever tp coordinate.
const Array* find_at_any_tp(const Reader& reader, const StateDeclaration& state, int stable_id) {
  const std::span<const Array> all = with_prefix(reader, state.name + '@');
  const std::string seat = fmt::format("seat{}", stable_id);
  const auto own = std::ranges::find_if(all, [&](const Array& array) {
    return array.key.ends_with(seat) ||
           array.key.find(seat + std::string(mirror_mark)) != std::string::npos;
  });
  if (own != all.end()) return &*own;
  return state.inherited && !all.empty() ? &all.front() : nullptr;
}

ReplicaRange& make_range(StateEntry& entry, const Extent& extent, std::uint64_t count) {
  return entry.declaration.resizable
             ? entry.renew(count)
             : entry.replica_ranges.emplace_back(entry.make_replica_range(extent));
}

/// `stored` is null if the checkpoint lacks the array `key`.
void read_range(const Reader& reader, StateEntry& entry, const Extent& extent,
                const std::string& key, const Array* stored) {
  const StateDeclaration& state = entry.declaration;
  // Per-rank state may be missing, because the job that saved it may have had fewer ranks.
  if (stored == nullptr && extent.stable_id == no_stable_id && !entry.is_optional) {
    refuse(reader, fmt::format("it lacks {}", quote(key)));
  }
  if (stored != nullptr &&
      (stored->type != state.type || (stored->count != state.count && !state.resizable))) {
    refuse(reader, fmt::format("{} is {} x {} there, and {} x {} here", quote(key), stored->count,
                               to_string(stored->type), state.count, to_string(state.type)));
  }
  if (stored != nullptr && stored->contents != entry.contents) {
    refuse(reader, fmt::format("{} holds other tensors there", quote(key)));
  }

  const std::uint64_t count = stored != nullptr   ? stored->count
                              : entry.is_optional ? 0
                                                  : entry.memory.count();
  ReplicaRange& replica = make_range(entry, extent, count);
  if (stored != nullptr) {
    Staging staging;
    const Buffer values = replica.is_plain() ? replica.outline(replica.range())
                                             : stage(replica, replica.range(), staging);
    reader.read(stored->key, replica.range().begin, values);
    if (!replica.is_plain()) replica.write(replica.range(), values);
  } else if (count != 0) {
    copy(entry.memory, replica.values());
  }
  replica.compute_checksums();
}

void reshard_range(const std::shared_ptr<const Reader>& reader, const Job::Reshard& reshard,
                   StateEntry& entry) {
  const StateDeclaration& state = entry.declaration;
  const Checkpoint checkpoint(reader);
  ConstBuffer values;
  try {
    values = reshard(checkpoint, state.name);
  } catch (const UsageError& error) {
    refuse(*reader, error.what());
  } catch (...) {
    // A hook in another language may have replaced the reader's exception with one of its own.
    checkpoint.rethrow_failure();
    throw;
  }
  const std::size_t count = values.bytes() / size_of(state.type);
  if (values.bytes() % size_of(state.type) != 0 || (count != state.count && !state.resizable)) {
    refuse(*reader, fmt::format("it gives {} bytes for {}, which is {} x {} here", values.bytes(),
                                quote(state.name), state.count, to_string(state.type)));
  }
  ReplicaRange& replica = make_range(entry, entry.wanted.front(), count);
  if (count != 0) replica.write(replica.range(), {values.data(), count, state.type});
  replica.compute_checksums();
}

}  // namespace

void StateReader::read(const checkpoint::Store& store, const checkpoint::Id& id) const {
  const auto reader = std::make_shared<const Reader>(store.folder(id), store.storage());
  const std::string split = split_of(holder.view.shape);
  const bool reshards = reader->mesh() != split;
  const bool only_tp_differs = reader->mesh().ends_with(split.substr(split.find(' ')));
  const auto is_sharded = [](const auto& entry) { return entry->is_sharded(); };
  if (reshards &&
      (!reshard || !only_tp_differs || std::ranges::any_of(holder.table.entries(), is_sharded))) {
    refuse(*reader, fmt::format("it is split {}, and this job {}", reader->mesh(), split));
  }
  loading();
  for (const auto& entry : holder.table.entries()) {
    entry->replica_ranges.clear();
    const StateDeclaration& state = entry->declaration;
    for (const Extent& extent : entry->wanted) {
      const std::string key = key_of(holder, *entry, extent.stable_id);
      const Array* stored = reshards && entry->is_per_rank()
                                ? find_at_any_tp(*reader, state, extent.stable_id)
                                : find_stored(*reader, state, key);
      const bool is_split = stored == nullptr || key != state.name;
      if (reshards && is_split && !entry->is_per_rank()) {
        reshard_range(reader, reshard, *entry);
      } else {
        read_range(*reader, *entry, extent, key, stored);
      }
    }
  }
}

}  // namespace regroup
