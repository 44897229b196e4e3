#include "recovery/state/device_checksums.hpp"

#include <algorithm>
#include <utility>

#include "src/device/checksum_table.hpp"

namespace regroup {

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
    auto& table = tables_[stream];
    if (!table) table = std::make_unique<device::ChecksumTable>(CudaStream{stream});
    stores ? table->store(std::move(arrays)) : table->compare(std::move(arrays));
  }
}

bool DeviceChecksums::differs() const noexcept {
  return std::ranges::any_of(tables_, [](const auto& entry) { return entry.second->differs(); });
}

void DeviceChecksums::clear() noexcept {
  for (auto& [stream, table] : tables_) table->clear();
}

}  // namespace regroup
