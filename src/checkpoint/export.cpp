#include "src/checkpoint/export.hpp"

#include <algorithm>

#include "src/base/check.hpp"
#include "src/base/pages.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/limits.hpp"
#include "src/checkpoint/manifest.hpp"
#include "src/checkpoint/safetensors.hpp"

namespace regroup::checkpoint {

std::size_t export_safetensors(const Reader& reader, const std::filesystem::path& path,
                               const std::string& only) {
  struct Slice {
    const Array* array;
    std::uint64_t offset;
    std::uint64_t count;
  };
  std::vector<TensorSpec> tensors;
  std::vector<Slice> slices;
  for (const Array& array : reader.arrays()) {
    const bool is_chosen = only.empty() || array.key == only || array.key.starts_with(only + '/') ||
                           array.key.starts_with(only + '@');
    if (!is_chosen) continue;
    if (array.contents.empty()) {
      tensors.push_back({array.key, array.type, {array.count}});
      slices.push_back({&array, 0, array.count});
    }
    for (const TensorInfo& tensor : array.contents) {
      tensors.push_back({array.key + "/" + tensor.name, array.type, tensor.shape});
      slices.push_back({&array, tensor.offset, element_count(tensor.shape).value()});
    }
  }

  require(only.empty() || !tensors.empty(), "the checkpoint has no state named {}", quote(only));

  // A chunk holds many blocks, because a block that straddles two chunks has to be read twice.
  const Mapping chunk = allocate_pages(16 * block_bytes);
  write_safetensors(path, tensors, [&](std::size_t index, PendingFile& file) {
    const auto& [array, offset, count] = slices[index];
    const std::uint64_t at_once = chunk.size() / size_of(array->type);
    for (std::uint64_t done = 0; done < count; done += at_once) {
      const Buffer values(chunk.data(), std::min(at_once, count - done), array->type);
      reader.read(array->key, offset + done, values);
      file.append(values.data(), values.bytes());
    }
  });
  return tensors.size();
}

}  // namespace regroup::checkpoint
