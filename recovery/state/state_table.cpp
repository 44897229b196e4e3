#include "recovery/state/state_table.hpp"

#include <algorithm>

#include "recovery/state/addresses.hpp"
#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/part.hpp"

namespace regroup {
namespace {

using namespace protocol;

constexpr int max_ranges_named = 4;

bool is_dropped(const std::shared_ptr<StateEntry>& entry) { return entry->is_dropped; }

/// The replica range that the caller's memory is saved to. Null for other kinds of state, and
/// before the state is initialised.
ReplicaRange* saved_copy(const std::shared_ptr<StateEntry>& entry) {
  return entry->is_saved_each_step() && !is_dropped(entry) ? entry->held(0) : nullptr;
}

/// The replica range that is the caller's memory itself. Null for other kinds of state, and before
/// the state is initialised.
ReplicaRange* in_place(const std::shared_ptr<StateEntry>& entry) {
  return entry->is_in_place() && !is_dropped(entry) ? entry->held(0) : nullptr;
}

/// Checks ShardedSpec::memory. `name` is already quoted.
void check_external_storages(const StateEntry& entry, const std::string& name) {
  const StateDeclaration& state = entry.declaration;
  require(!entry.initialize, "state {} starts from its memory, so it takes no initialize", name);
  const device::Location location = device::location_of(entry.memory);
  std::uint64_t count = 0;
  std::vector<Range> spans;
  for (const Buffer tensor : entry.external_storages) {
    if (tensor.count() == 0) continue;
    require(tensor.count() <= state.count - count, "state {} has {} elements, but its memory more",
            name, state.count);
    count += tensor.count();
    require(tensor.type() == state.type ||
                (state.type == DataType::float32 && tensor.type() == DataType::bfloat16),
            "state {} is {}, and cannot lie in {}", name, to_string(state.type),
            to_string(tensor.type()));
    require(device::location_of(tensor) == location, "the memory of state {} must all lie on {}",
            name, location ? "its device, with its stream" : "the host");
    spans.push_back(addresses_of(tensor));
    require(tensor.data() != nullptr && spans.back().begin % size_of(tensor.type()) == 0,
            "some memory of state {} is null or misaligned", name);
  }
  require(count == state.count, "state {} has {} elements, but its memory {}", name, state.count,
          count);
  std::ranges::sort(spans);
  const auto collide = [](Range a, Range b) { return a.end > b.begin; };
  require(std::ranges::adjacent_find(spans, collide) == spans.end(),
          "the memory of state {} overlaps itself", name);
}

}  // namespace

StateTable::StateTable(bool checksums, std::function<void()> raise_damage,
                       std::function<void()> before_release)
    : checksums_(checksums),
      raise_damage_(std::move(raise_damage)),
      before_release_(std::move(before_release)) {}

StateTable::~StateTable() {
  for (const auto& entry : entries_) entry->raise_damage = entry->before_release = nullptr;
}

template <class Function>
void StateTable::for_each_derived(Function function) const {
  for (const auto& weak : derived_) {
    if (const std::shared_ptr<Derived> derived = weak.lock())
      function(derived->name, derived->replica);
  }
}

template <class Function>
void StateTable::for_each_replica(Function function) const {
  for (const auto& entry : entries_) {
    if (is_dropped(entry)) continue;
    for (ReplicaRange& replica : entry->replica_ranges) function(entry->declaration.name, replica);
  }
  for_each_derived(function);
}

std::shared_ptr<StateEntry> StateTable::add(StateEntry entry) {
  if (entries_.size() == max_states) std::erase_if(entries_, is_dropped);
  const StateDeclaration& state = entry.declaration;
  const std::string name = quote(state.name);
  require(!state.name.empty() && state.name.size() <= max_name_bytes &&
              state.name.find('@') == std::string::npos,
          "state {} needs a name of 1 to {} bytes, without '@'", name, max_name_bytes);
  require(entries_.size() < max_states, "state {} is past the limit of {} states", name,
          max_states);
  require(std::max(state.count, state.granule) <= max_state_count && state.granule > 0,
          "state {} needs a granule of 1 or more, and at most 2^48 elements", name);
  std::weak_ptr<void>& same_name = names_[state.name];
  require(same_name.expired(), "state {} is already declared", name);
  checkpoint::validate({state.name, state.type, state.count, entry.contents});
  if (!entry.external_storages.empty()) check_external_storages(entry, name);

  entry.checksums = checksums_;
  entry.raise_damage = raise_damage_;
  entry.before_release = before_release_;
  if (entry.is_saved_each_step() && !state.resizable) entry.live_guard = guard_for(entry.memory);
  StateEntry* added = entries_.emplace_back(std::make_shared<StateEntry>(std::move(entry))).get();
  // The caller's handle has its own reference count. When the handle goes, the caller may free the
  // state's memory, so the entry stops using that memory and frees its own copies.
  std::shared_ptr<StateEntry> registration(added, [owner = entries_.back()](StateEntry*) mutable {
    if (owner->before_release) owner->before_release();
    owner->is_dropped = true;
    owner->live_guard = {};
    owner->replica_ranges.clear();
    owner.reset();
  });
  same_name = registration;
  return registration;
}

std::shared_ptr<void> StateTable::add_derived(std::string name, Buffer memory) {
  auto derived = std::make_shared<Derived>(Derived{
      std::move(name), ReplicaRange({no_stable_id, {0, memory.count()}}, memory, checksums_)});
  derived_.push_back(derived);
  return derived;
}

void StateTable::close() {
  std::erase_if(entries_, is_dropped);
  names_.clear();
  for (const auto& entry : entries_) {
    if (entry->is_per_rank()) per_rank_.push_back(entry.get());
  }
}

bool StateTable::retired() const {
  return std::any_of(entries_.begin(), entries_.end(), is_dropped);
}

std::vector<StateDeclaration> StateTable::declarations() const {
  std::vector<StateDeclaration> all;
  all.reserve(entries_.size());
  for (const auto& entry : entries_) all.push_back(entry->declaration);
  return all;
}

std::vector<Holding> StateTable::holdings() const {
  std::vector<Holding> all;
  for (std::uint32_t state = 0; state < entries_.size(); ++state) {
    for (const ReplicaRange& replica : entries_[state]->replica_ranges) {
      const int stable_id = replica.extent().stable_id;
      if (!entries_[state]->declaration.resizable) {
        for (const Range range : replica.good(replica.range()))
          all.push_back({state, stable_id, range});
      } else if (replica.bad(replica.range()).empty()) {
        // The planner sees a resizable state as one element, which a member has or lacks.
        all.push_back({state, stable_id, {0, 1}});
      }
    }
  }
  return all;
}

void StateTable::lay_out(const View& view, int self, int replicas) {
  for (const auto& entry : entries_) entry->lay_out(view, self, replicas);
}

void StateTable::settle() {
  for (const auto& entry : entries_) entry->settle();
}

void StateTable::drop_ranges() {
  for (const auto& entry : entries_) {
    entry->copies.clear();
    entry->wanted.clear();
    entry->replica_ranges.clear();
  }
}

void StateTable::initialize() {
  for (const auto& entry : entries_) {
    for (const Extent& extent : entry->wanted) {
      ReplicaRange& replica = entry->replica_ranges.emplace_back(entry->make_replica_range(extent));
      if (entry->is_saved_each_step()) copy(entry->memory, replica.values());
      if (entry->initialize) entry->initialize(extent.range.begin, replica.values());
      replica.compute_checksums();
    }
  }
}

/// Copies rewound and per-rank state from the caller's memory to its saved copies.
void StateTable::save() {
  for (const auto& entry : entries_) {
    ReplicaRange* saved = saved_copy(entry);
    if (saved == nullptr) continue;
    entry->fit(*saved, entry->memory.count());
    copy(entry->memory, saved->values());
    saved->compute_checksums();
    if (!entry->live_guard.take_lost().empty()) saved->mark_corrupt(saved->range());
  }
}

bool StateTable::restore() {
  bool all_good = true;
  for (const auto& entry : entries_) {
    // Even a damaged copy is restored. That is harmless: no step can commit until it is repaired.
    ReplicaRange* saved = saved_copy(entry);
    if (saved == nullptr) continue;
    all_good = saved->verify() && all_good;
    entry->fit_memory(saved->range().size());
    copy(saved->values(), entry->memory);
    static_cast<void>(entry->live_guard.take_lost());
  }
  return all_good;
}

void StateTable::keep_saved() {
  for (const auto& entry : entries_) {
    ReplicaRange* saved = saved_copy(entry);
    if (saved == nullptr) continue;
    ReplicaRange& earlier = entry->earlier.emplace(entry->make_replica_range(saved->extent()));
    earlier.copy_from(*saved, saved->range());
    if (saved->verify()) earlier.compute_checksums();
  }
}

void StateTable::put_back_saved() {
  for (const auto& entry : entries_) {
    ReplicaRange* saved = saved_copy(entry);
    if (saved != nullptr && entry->earlier) *saved = std::move(*entry->earlier);
  }
  forget_saved();
}

void StateTable::forget_saved() {
  for (const auto& entry : entries_) entry->earlier.reset();
}

std::string StateTable::verify_in_place() {
  std::string changed;
  const auto verify = [&](const std::string& name, ReplicaRange& replica) {
    if (!replica.verify() && changed.empty()) changed = name;
  };
  for (const auto& entry : entries_) {
    if (ReplicaRange* replica = in_place(entry)) verify(entry->declaration.name, *replica);
  }
  for_each_derived(verify);
  return changed;
}

void StateTable::mark_in_place_stale() {
  for (const auto& entry : entries_) {
    if (!entry->is_in_place() && entry->external_storages.empty()) continue;
    for (ReplicaRange& replica : entry->replica_ranges) replica.mark_stale(replica.range());
  }
}

void StateTable::begin_update() {
  for (const auto& entry : entries_) entry->updating = true;
}

void StateTable::end_update(bool is_step) {
  drain();
  for (const auto& entry : entries_) {
    entry->updating = false;
    ReplicaRange* replica = in_place(entry);
    if (replica == nullptr) continue;
    // The update may have computed any element from a damaged one, so damage spreads to all blocks.
    replica->is_whole() ? replica->compute_checksums() : replica->mark_corrupt(replica->range());
  }
  // A step's update may already write derived memory. That must not count as damage.
  if (is_step) mark_derived_stale();
  save();
}

void StateTable::trust_in_place() {
  for (const auto& entry : entries_) {
    if (ReplicaRange* replica = in_place(entry)) replica->compute_checksums();
  }
}

std::optional<std::uint64_t> StateTable::digest(bool with_saved) {
  if (!checksums_) return std::nullopt;
  std::vector<std::uint64_t> digests;
  for (const auto& entry : entries_) {
    if (!with_saved && entry->is_saved_each_step()) continue;
    if (const ReplicaRange* replica = entry->held(0)) digests.push_back(replica->digest());
  }
  return checksum(digests.data(), digests.size() * sizeof(std::uint64_t));
}

std::optional<std::uint64_t> StateTable::adopt_derived() {
  const std::uint64_t before = derived_digest();
  for_each_derived([](const std::string&, ReplicaRange& replica) {
    if (replica.is_whole()) replica.compute_checksums();
  });
  const std::uint64_t now = derived_digest();
  return now != before ? std::optional(now) : std::nullopt;
}

std::uint64_t StateTable::derived_digest() const {
  std::vector<std::uint64_t> digests;
  for_each_derived(
      [&](const std::string&, ReplicaRange& replica) { digests.push_back(replica.digest()); });
  return checksum(digests.data(), digests.size() * sizeof(std::uint64_t));
}

void StateTable::mark_derived_stale() {
  for_each_derived(
      [](const std::string&, ReplicaRange& replica) { replica.mark_stale(replica.range()); });
}

void StateTable::publish(const std::function<void()>& hooks) {
  mark_derived_stale();
  hooks();
  for_each_derived([](const std::string&, ReplicaRange& replica) { replica.compute_checksums(); });
}

void StateTable::drain() const {
  std::vector<CudaStream> drained;
  const auto drain_once = [&](ConstBuffer memory) {
    const device::Location stream = device::location_of(memory);
    if (!stream || std::ranges::count(drained, *stream) != 0) return;
    drained.push_back(*stream);
    device::of(memory).synchronize(memory);
  };
  for (const auto& entry : entries_) {
    if (!is_dropped(entry)) drain_once(entry->memory);
  }
  for_each_derived(
      [&](const std::string&, ReplicaRange& replica) { drain_once(replica.values()); });
}

void StateTable::verify_all() {
  for_each_replica([](const std::string&, ReplicaRange& replica) { replica.verify(); });
}

void StateTable::report(ConstBuffer memory) {
  const std::lock_guard lock(mutex_);
  reported_.push_back(memory);
}

std::string StateTable::take_damage() {
  std::vector<ConstBuffer> reported;
  {
    const std::lock_guard lock(mutex_);
    reported.swap(reported_);
  }
  std::string text;
  int named = 0;
  const auto add = [&](const std::string& name, Range range) {
    if (++named > max_ranges_named) return;
    text +=
        fmt::format("{}{} [{}, {})", text.empty() ? "" : ", ", quote(name), range.begin, range.end);
  };
  for_each_replica([&](const std::string& name, ReplicaRange& replica) {
    for (const ConstBuffer memory : reported) replica.mark_corrupt(memory);
    if (const Range range = replica.take_damage(); !range.empty()) add(name, range);
  });
  for (const auto& entry : entries_) {
    if (!entry->live_guard.take_lost().empty())
      add(entry->declaration.name, {0, entry->declaration.count});
  }
  return named > max_ranges_named ? text + " and more" : text;
}

ReplicaRange* StateTable::target(std::string_view name) {
  ReplicaRange* best = nullptr;
  for (const auto& entry : entries_) {
    ReplicaRange* replica = entry->held(0);
    if (replica == nullptr || (!name.empty() && entry->declaration.name != name)) continue;
    if (best == nullptr || replica->values().bytes() > best->values().bytes()) best = replica;
  }
  for_each_derived([&](const std::string& own, ReplicaRange& replica) {
    if (best == nullptr && own == name) best = &replica;
  });
  return best;
}

}  // namespace regroup
