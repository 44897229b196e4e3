#include "recovery/state/mirrors.hpp"

#include <algorithm>
#include <list>
#include <map>
#include <utility>

#include "src/base/checksum.hpp"

namespace regroup {
namespace {

/// Sent in place of a state's size, if the state has not changed since it was last sent.
constexpr std::int64_t unchanged = -1;

std::uint64_t sum_of(ConstBuffer values) { return checksum(values.data(), values.bytes()); }

/// This member's values of one per-rank state, as they are to be sent to its mirrors.
struct Outgoing {
  StateEntry* entry = nullptr;
  ConstBuffer values;         ///< On the host.
  bool is_announced = false;  ///< The size, or `unchanged`, is sent before the values.
  bool is_unchanged = false;
};

/// Adds to `batch` the sends of the state's values, and the receives of the arriving mirrors.
void add_values(Batch& batch, const Outgoing& state) {
  if (!state.is_unchanged && state.values.count() != 0) {
    for (const Rank holder : state.entry->mirror_holders) batch.send(state.values, holder);
  }
  for (const StateEntry::Mirror& mirror : state.entry->mirrors) {
    if (mirror.is_arriving && mirror.next.values().count() != 0) {
      batch.recv(mirror.next.values(), mirror.source);
    }
  }
}

/// The first round carries the sizes of announced states, and the values of all other states. A
/// second round, which is often not needed, carries the values of the announced states.
void send_and_receive(const std::vector<Outgoing>& states, const Group& world) {
  std::map<Rank, std::vector<std::int64_t>> sizes_to;
  std::map<Rank, std::vector<std::int64_t>> sizes_from;
  Batch first = world.batch();
  for (const Outgoing& state : states) {
    for (StateEntry::Mirror& mirror : state.entry->mirrors) {
      mirror.is_arriving = !state.is_announced;
      if (state.is_announced) sizes_from[mirror.source].push_back(0);
    }
    if (!state.is_announced) {
      add_values(first, state);
      continue;
    }
    const auto size = static_cast<std::int64_t>(state.values.count());
    for (const Rank holder : state.entry->mirror_holders) {
      sizes_to[holder].push_back(state.is_unchanged ? unchanged : size);
    }
  }
  for (auto& [holder, sizes] : sizes_to) first.send(sizes, holder);
  for (auto& [source, sizes] : sizes_from) first.recv(sizes, source);
  first.run();

  std::map<Rank, std::size_t> taken;
  std::optional<Batch> second;
  for (const Outgoing& state : states) {
    if (!state.is_announced) continue;
    bool has_values = !state.is_unchanged && state.values.count() != 0;
    for (StateEntry::Mirror& mirror : state.entry->mirrors) {
      const std::int64_t size = sizes_from[mirror.source][taken[mirror.source]++];
      mirror.is_arriving = size != unchanged;
      if (mirror.is_arriving) state.entry->fit(mirror.next, size);
      has_values = has_values || size > 0;
    }
    if (!has_values) continue;
    if (!second) second = world.batch();
    add_values(*second, state);
  }
  if (second) second->run();

  for (const Outgoing& state : states) {
    if (!state.is_unchanged) state.entry->mirrored_sum = sum_of(state.values);
    for (StateEntry::Mirror& mirror : state.entry->mirrors) {
      if (!mirror.is_arriving) continue;
      mirror.next.compute_checksums();
      mirror.next_sum = sum_of(mirror.next.values());
    }
  }
}

bool is_mirrored(const StateEntry& entry) {
  return !entry.mirror_holders.empty() || !entry.mirrors.empty();
}

/// Swaps `mirror.next` with the committed replica range of that mirror.
void swap_in(StateEntry& entry, StateEntry::Mirror& mirror) {
  const Extent extent = mirror.next.extent();
  if (entry.find(extent) == nullptr)
    entry.replica_ranges.push_back(entry.make_replica_range(extent));
  std::swap(*entry.find(extent), mirror.next);
}

/// The per-rank state as the last update left it. A mirror gets new checksums, so a damaged saved
/// copy must not be sent: it would look sound there, and be used for the repair. The program's
/// memory serves instead, if it still has those values. Otherwise this throws StepAborted.
ConstBuffer sound_values(StateTable& table, StateEntry& entry) {
  ReplicaRange& saved = *entry.held(0);
  if (saved.verify()) return saved.values();
  if (entry.memory.count() == saved.values().count() &&
      device::of(entry.memory).is_host_accessible()) {
    ReplicaRange live = entry.make_replica_range(saved.extent());
    copy(entry.memory, live.values());
    live.compute_checksums();
    if (live.digest() == saved.digest()) return entry.memory;
  }
  table.raise_damage();
  return saved.values();
}

}  // namespace

void exchange_mirrors(StateTable& table, const Group& world) {
  std::vector<Outgoing> states;
  std::list<std::vector<std::byte>> staging;
  for (StateEntry* entry : table.per_rank_entries()) {
    if (!is_mirrored(*entry)) continue;
    Buffer own = entry->memory;
    if (!device::of(own).is_host_accessible()) {
      own = {staging.emplace_back(own.bytes()).data(), own.count(), own.type()};
      copy(entry->memory, own);
    }
    states.push_back({entry, own, entry->declaration.resizable});
  }
  if (!states.empty()) send_and_receive(states, world);
}

void commit_mirrors(StateTable& table) {
  for (StateEntry* entry : table.per_rank_entries()) {
    for (StateEntry::Mirror& mirror : entry->mirrors) {
      // If the source has sent nothing, its state is unchanged, and so an extrapolation was wrong.
      // `next` still has the last real values, so swapping undoes it.
      const bool was_extrapolated = std::exchange(mirror.is_extrapolated, false);
      if (mirror.is_arriving || was_extrapolated) swap_in(*entry, mirror);
      if (std::exchange(mirror.is_arriving, false)) mirror.sum = mirror.next_sum;
    }
  }
}

void extrapolate_mirrors(StateTable& table) {
  for (StateEntry* entry : table.per_rank_entries()) {
    const auto was_equal = [&](const auto& mirror) { return mirror.sum == entry->mirrored_sum; };
    if (std::ranges::none_of(entry->mirrors, was_equal) || entry->held(0) == nullptr) continue;
    const ConstBuffer own = entry->held(0)->values();
    if (sum_of(own) == entry->mirrored_sum) continue;
    for (StateEntry::Mirror& mirror : entry->mirrors) {
      if (!was_equal(mirror)) continue;
      if (!std::exchange(mirror.is_extrapolated, true)) swap_in(*entry, mirror);
      ReplicaRange& replica = *entry->find(mirror.next.extent());
      entry->fit(replica, own.count());
      copy(own, replica.values());
      replica.compute_checksums();
    }
  }
}

void refresh_mirrors(StateTable& table, const Group& world) {
  std::vector<Outgoing> states;
  for (StateEntry* entry : table.per_rank_entries()) {
    if (!is_mirrored(*entry)) continue;
    ConstBuffer own = entry->held(0)->values();
    const bool is_unchanged = sum_of(own) == entry->mirrored_sum;
    if (!is_unchanged) own = sound_values(table, *entry);
    states.push_back({entry, own, true, is_unchanged});
  }
  if (states.empty()) return;
  send_and_receive(states, world);
  commit_mirrors(table);
}

}  // namespace regroup
