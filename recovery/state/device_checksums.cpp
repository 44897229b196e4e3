#include "recovery/state/device_checksums.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "src/device/checksum_table.hpp"
#include "src/device/event.hpp"

namespace regroup {

struct DeviceChecksums::Aside {
  device::OwnStream stream;
  std::set<void*> unjoined;  ///< The ranges' streams.
  Order order;
};

DeviceChecksums::DeviceChecksums() = default;
DeviceChecksums::~DeviceChecksums() = default;

void DeviceChecksums::compare(const Ranges& whole, const Ranges& shards) {
  run(whole, shards, /*stores=*/false);
}

void DeviceChecksums::store(const Ranges& whole, const Ranges& shards) {
  run(whole, shards, /*stores=*/true);
}

void DeviceChecksums::run(const Ranges& whole, const Ranges& shards, bool stores) {
  std::map<void*, std::vector<device::ChecksumArray>> by_stream;
  const auto add = [&](ReplicaRange& replica) -> device::ChecksumArray& {
    return by_stream[replica.values().stream().handle].emplace_back(
        stores ? replica.array_to_store() : replica.array_to_compare());
  };
  for (ReplicaRange* replica : whole) add(*replica).marks = nullptr;
  std::map<std::pair<void*, protocol::Range>, std::uint64_t*> marks;
  for (ReplicaRange* replica : shards) {
    device::ChecksumArray& array = add(*replica);
    const std::pair key(replica->values().stream().handle, replica->range());
    array.marks = marks.try_emplace(key, array.marks).first->second;
  }
  for (auto& [stream, arrays] : by_stream) {
    device::ChecksumTable& table = table_on({stream});
    stores ? table.store(std::move(arrays)) : table.compare(std::move(arrays));
  }
}

device::ChecksumTable& DeviceChecksums::table_on(CudaStream stream) {
  auto& table = tables_[stream.handle];
  if (!table) table = std::make_unique<device::ChecksumTable>(stream);
  return *table;
}

void DeviceChecksums::store_aside(const Ranges& whole, Order order) {
  if (whole.empty()) return;
  if (!aside_) aside_ = std::make_unique<Aside>();
  std::vector<device::ChecksumArray> arrays;
  for (ReplicaRange* replica : whole) {
    arrays.emplace_back(replica->array_to_store()).marks = nullptr;
    aside_->unjoined.insert(replica->values().stream().handle);
  }
  const CudaStream own = aside_->stream.get();
  for (void* stream : aside_->unjoined) device::Event({stream}).precede(own);
  aside_->order = std::move(order);
  aside_->order(own);
  table_on(own).store(std::move(arrays));
}

void DeviceChecksums::join() {
  if (!aside_ || aside_->unjoined.empty()) return;
  const std::set<void*> streams = std::exchange(aside_->unjoined, {});
  if (device::has_abandoned_streams() || device::runtime::loss()) return;
  const device::Event stored(aside_->stream.get());
  for (void* stream : streams) {
    aside_->order({stream});  // If an abort hangs, the stream then counts as stuck too.
    stored.precede({stream});
  }
}

bool DeviceChecksums::differs() const noexcept {
  return std::ranges::any_of(tables_, [](const auto& entry) { return entry.second->differs(); });
}

void DeviceChecksums::clear() noexcept {
  for (auto& [stream, table] : tables_) table->clear();
}

}  // namespace regroup
