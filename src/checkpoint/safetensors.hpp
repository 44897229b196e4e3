#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "regroup/buffer.hpp"
#include "src/checkpoint/files.hpp"

namespace regroup::checkpoint {

struct TensorSpec {
  std::string name;
  DataType type = DataType::uint8;
  std::vector<std::size_t> shape;  ///< Empty for a scalar.
};

/// A safetensors file is `header`, and then the values of the tensors with the indices in `order`.
struct SafetensorsLayout {
  std::string header;
  std::vector<std::size_t> order;
};

/// Lays out a file in which every tensor is aligned to its type. The file does not depend on the
/// order of `tensors`. Throws UsageError for a name or shape that the format cannot hold.
SafetensorsLayout lay_out(std::span<const TensorSpec> tensors);

/// Writes a file at a path that the user chose. `append_values` is called with the index of each
/// tensor, and must append that tensor's values.
void write_safetensors(const std::filesystem::path& path, std::span<const TensorSpec> tensors,
                       const std::function<void(std::size_t, PendingFile&)>& append_values);

}  // namespace regroup::checkpoint
