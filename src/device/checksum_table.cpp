#include "src/device/checksum_table.hpp"

#include <utility>

#include "src/device/launch.hpp"

namespace regroup::device {

void ChecksumTable::run(std::vector<ChecksumArray> arrays, std::int32_t* differs) {
  std::erase_if(arrays, [](const ChecksumArray& array) { return array.bytes == 0; });
  std::size_t blocks = 0;
  for (ChecksumArray& array : arrays) {
    array.first_block = std::exchange(blocks, blocks + array.blocks());
  }
  if (blocks == 0) return;
  if (arrays != arrays_) {
    const ConstBuffer bytes(arrays.data(), arrays.size() * sizeof(ChecksumArray), DataType::uint8);
    arrays_.clear();
    drain(stream_);  // If the stream is stuck, this lasts until route() picks another.
    if (table_.values.count() < bytes.count()) {
      table_ = allocate(bytes.count(), DataType::uint8, stream_);
    }
    copy(bytes, table_.values.slice(0, bytes.count()));
    arrays_ = std::move(arrays);
  }
  const auto* table = static_cast<const ChecksumArray*>(table_.values.data());
  launch(Checksum{table, arrays_.size(), blocks, differs}, stream_);
}

}  // namespace regroup::device
