#include "recovery/state/state_table.hpp"

#include <algorithm>
#include <utility>

#include "recovery/state/addresses.hpp"
#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/part.hpp"
#include "src/device/health.hpp"
#include "src/device/memory.hpp"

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
  for (const auto& entry : entries_) {
    entry->raise_damage = entry->before_release = nullptr;
    entry->check_shards_on_device = nullptr;
    entry->updating = false;
  }
}

template <class Function>
void StateTable::for_each_derived(Function function) const {
  after_publish_.join();
  for (const auto& weak : derived_) {
    if (const std::shared_ptr<Derived> derived = weak.lock())
      function(derived->name, derived->replica);
  }
}

/// Replicated state, and then derived memory.
template <class Function>
void StateTable::for_each_in_place(Function function) const {
  for (const auto& entry : entries_) {
    if (ReplicaRange* replica = in_place(entry)) function(entry->declaration.name, *replica);
  }
  for_each_derived(function);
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
  if (entry.is_sharded()) {
    entry.check_shards_on_device = [this](bool on_device) { check_shards_on_device(on_device); };
  }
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
    has_pinned_memory_ = has_pinned_memory_ || device::is_pinned(entry->memory);
  }
  for_each_derived([&](const std::string&, ReplicaRange& replica) {
    has_pinned_memory_ = has_pinned_memory_ || device::is_pinned(replica.values());
  });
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
    ReplicaRange* saved = saved_copy(entry);
    if (saved == nullptr) continue;
    // A member that loses its rank gets no repair, and brings its memory to the next rank it takes.
    if (!saved->verify()) {
      all_good = false;
      continue;
    }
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

StateTable::Change StateTable::verify_in_place() {
  start_verifying();
  drain();
  return finish_verifying();
}

void StateTable::start_verifying() {
  if (!device::in_use()) return;  // Spares the host a pass over all states.
  DeviceChecksums::Ranges ranges;
  for_each_in_place([&](const std::string&, ReplicaRange& replica) {
    if (replica.can_keep_checksums_on_device()) ranges.push_back(&replica);
  });
  before_vote_.clear();
  before_vote_.compare(ranges);
  has_started_verifying_ = true;
}

StateTable::Change StateTable::finish_verifying() {
  // If a stream has been abandoned, the comparison on it has never run.
  const bool is_device_intact = std::exchange(has_started_verifying_, false) &&
                                !before_vote_.differs() && !device::has_abandoned_streams();
  Change first;
  for_each_in_place([&](const std::string& name, ReplicaRange& replica) {
    const bool is_compared = is_device_intact && replica.can_keep_checksums_on_device();
    const bool is_whole = is_compared ? replica.is_whole() : replica.verify();
    if (is_whole) return;
    if (first.name.empty()) first = {name, &replica};
    for (const auto bad : replica.bad(replica.range())) {
      first.blocks += (bad.size() + ReplicaRange::block - 1) / ReplicaRange::block;
    }
  });
  return first;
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

void StateTable::check_shards_on_device(bool on_device) {
  if (!on_device) return after_update_.store({}, take_compared_shards());
  if (!std::exchange(has_compared_shards_, true)) before_update_.compare({}, shards_on_device());
}

/// The shards whose checksums stay on the device, so that the host need not wait for a comparison
/// before an update rewrites them. The list changes during an update only if a state is dropped.
DeviceChecksums::Ranges StateTable::shards_on_device() const {
  DeviceChecksums::Ranges shards;
  for (const auto& entry : entries_) {
    if (!entry->is_sharded() || is_dropped(entry)) continue;
    for (ReplicaRange& replica : entry->replica_ranges) {
      if (replica.can_keep_checksums_on_device() && replica.is_whole()) shards.push_back(&replica);
    }
  }
  return shards;
}

DeviceChecksums::Ranges StateTable::take_compared_shards() {
  return std::exchange(has_compared_shards_, false) ? shards_on_device()
                                                    : DeviceChecksums::Ranges();
}

void StateTable::end_update(bool is_step) {
  if (!is_step || has_pinned_memory_) drain();
  DeviceChecksums::Ranges on_device;
  for (const auto& entry : entries_) {
    entry->updating = false;
    ReplicaRange* replica = in_place(entry);
    if (replica == nullptr) continue;
    // The update may have computed any element from a damaged one, so damage spreads to all blocks.
    if (!replica->is_whole()) {
      replica->mark_corrupt(replica->range());
    } else if (replica->can_keep_checksums_on_device()) {
      on_device.push_back(replica);
    } else {
      replica->compute_checksums();
    }
  }
  after_update_.store(on_device, take_compared_shards());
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

void StateTable::publish(const std::function<DeviceChecksums::Order()>& hooks) {
  mark_derived_stale();
  DeviceChecksums::Order order = hooks();
  DeviceChecksums::Ranges on_device;
  for_each_derived([&](const std::string&, ReplicaRange& replica) {
    replica.can_keep_checksums_on_device() ? on_device.push_back(&replica)
                                           : replica.compute_checksums();
  });
  order ? after_publish_.store_aside(on_device, std::move(order)) : after_publish_.store(on_device);
}

std::vector<CudaStream> StateTable::streams() const {
  std::vector<CudaStream> found;
  const auto add = [&](ConstBuffer memory) {
    if (memory.on_device() && std::ranges::count(found, memory.stream()) == 0) {
      found.push_back(memory.stream());
    }
  };
  for (const auto& entry : entries_) {
    if (!is_dropped(entry)) add(entry->memory);
  }
  for_each_derived([&](const std::string&, ReplicaRange& replica) { add(replica.values()); });
  return found;
}

void StateTable::drain() const {
  for (const CudaStream stream : streams()) device::drain(stream);
}

void StateTable::verify_all() {
  check_shards_on_device(false);
  for_each_replica([](const std::string&, ReplicaRange& replica) { replica.verify(); });
}

void StateTable::report(ConstBuffer memory) {
  const std::lock_guard lock(mutex_);
  reported_.push_back(memory);
}

std::string StateTable::take_damage() {
  if (before_update_.differs()) {
    check_shards_on_device(false);
    drain();
    before_update_.clear();
    for (ReplicaRange* shard : shards_on_device()) shard->verify();
  }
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

ReplicaRange* StateTable::any_target(std::uint64_t number) {
  std::vector<ReplicaRange*> all;
  for (const auto& entry : entries_) {
    ReplicaRange* replica = entry->held(0);
    if (replica != nullptr && !replica->range().empty()) all.push_back(replica);
  }
  return all.empty() || number % 2 == 0 ? target({}) : all[number / 2 % all.size()];
}

}  // namespace regroup
