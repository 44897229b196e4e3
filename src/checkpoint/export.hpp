#pragma once

#include <cstddef>
#include <filesystem>

#include "src/checkpoint/store.hpp"

namespace regroup::checkpoint {

/// Writes a checkpoint as one safetensors file, in bounded memory, and returns the number of
/// tensors. An array that lists its contents becomes one tensor "KEY/NAME" for each of them. Any
/// other array becomes a flat tensor "KEY". Throws Damaged or std::system_error, and then leaves
/// `path` as it was.
/// Unless `only` is empty, it writes just the state of that name, and those whose names begin with
/// it and a slash.
std::size_t export_safetensors(const Reader& reader, const std::filesystem::path& path,
                               const std::string& only = {});

}  // namespace regroup::checkpoint
