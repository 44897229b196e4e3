#include "src/checkpoint/safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <set>

#include "regroup/safetensors.hpp"
#include "src/base/check.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/limits.hpp"
#include "src/checkpoint/manifest.hpp"

static_assert(std::endian::native == std::endian::little,
              "values are stored as they lie in memory");

namespace regroup {
namespace checkpoint {
namespace {

namespace fs = std::filesystem;

std::string_view dtype_of(DataType type) {
  switch (type) {
    case DataType::float32: return "F32";
    case DataType::float64: return "F64";
    case DataType::float16: return "F16";
    case DataType::bfloat16: return "BF16";
    case DataType::int8: return "I8";
    case DataType::uint8: return "U8";
    case DataType::int32: return "I32";
    case DataType::int64: return "I64";
  }
  throw UsageError(fmt::format("{} is not a DataType", static_cast<int>(type)));
}

void check_names(std::span<const TensorSpec> tensors) {
  std::set<std::string_view> names;
  for (const TensorSpec& tensor : tensors) {
    require(is_utf8(tensor.name), "the tensor name {} is not UTF-8", quote(tensor.name));
    require(tensor.name != "__metadata__", "safetensors reserves the name __metadata__");
    require(names.insert(tensor.name).second, "two tensors are named {}", quote(tensor.name));
  }
}

/// Follows symbolic links, and refuses anything but a regular file. Otherwise renaming the new file
/// into place would replace the link itself, or a device such as /dev/null.
fs::path resolve_destination(const fs::path& path) {
  const fs::file_status status = fs::status(path);
  if (!fs::exists(status) && path.has_filename()) return path;
  if (fs::is_regular_file(status)) return fs::canonical(path);
  throw std::system_error(
      std::make_error_code(fs::is_directory(status) ? std::errc::is_a_directory
                                                    : std::errc::invalid_argument),
      fmt::format("cannot write {}, which is not a regular file", quote(path.native())));
}

}  // namespace

SafetensorsLayout lay_out(std::span<const TensorSpec> tensors) {
  check_names(tensors);
  SafetensorsLayout layout{.order = std::vector<std::size_t>(tensors.size())};
  std::iota(layout.order.begin(), layout.order.end(), 0);
  // The format allows no padding between tensors. Putting the widest types first keeps every tensor
  // aligned.
  std::ranges::sort(layout.order, {}, [&](std::size_t i) {
    return std::pair(-static_cast<int>(size_of(tensors[i].type)),
                     std::string_view(tensors[i].name));
  });

  std::vector<std::string> entries;
  std::uint64_t end = 0;
  for (const std::size_t index : layout.order) {
    const TensorSpec& tensor = tensors[index];
    const std::uint64_t start = end;
    const auto count = element_count(tensor.shape);
    require(count && !__builtin_add_overflow(start, *count * size_of(tensor.type), &end),
            "tensor {} is too large", quote(tensor.name));
    entries.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  json_string(tensor.name), dtype_of(tensor.type),
                                  fmt::join(tensor.shape, ","), start, end));
  }

  std::string& header = layout.header;
  header = std::string(8, '\0') + fmt::format("{{{}}}", fmt::join(entries, ","));
  header.resize((header.size() + 7) / 8 * 8, ' ');
  require(header.size() <= max_header_bytes,
          "{} tensors need a header of {} bytes; the limit is {}", tensors.size(), header.size(),
          max_header_bytes);
  const std::uint64_t length = header.size() - 8;
  std::memcpy(header.data(), &length, 8);
  return layout;
}

void write_safetensors(const fs::path& path, std::span<const TensorSpec> tensors,
                       const std::function<void(std::size_t, PendingFile&)>& append_values) {
  const SafetensorsLayout layout = lay_out(tensors);
  PendingFile file(Storage::posix(), resolve_destination(path));
  file.append(layout.header);
  for (const std::size_t index : layout.order) append_values(index, file);
  file.commit();
}

}  // namespace checkpoint

void save_safetensors(const std::filesystem::path& path, std::span<const NamedTensor> tensors) {
  std::vector<checkpoint::TensorSpec> specs;
  for (const NamedTensor& tensor : tensors) {
    require(!tensor.values.on_device(), "tensor {} is not in host memory", quote(tensor.name));
    const std::size_t count = tensor.values.count();
    std::vector<std::size_t> shape = tensor.shape.empty() ? std::vector{count} : tensor.shape;
    require(checkpoint::element_count(shape) == count, "tensor {} has {} values, but the shape {}",
            quote(tensor.name), count, fmt::format("[{}]", fmt::join(shape, ", ")));
    specs.push_back({tensor.name, tensor.values.type(), std::move(shape)});
  }
  checkpoint::write_safetensors(path, specs, [&](std::size_t i, checkpoint::PendingFile& file) {
    file.append(tensors[i].values.data(), tensors[i].values.bytes());
  });
}

}  // namespace regroup
