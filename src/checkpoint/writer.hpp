#pragma once

#include <filesystem>
#include <functional>

#include "src/checkpoint/part.hpp"
#include "src/checkpoint/storage.hpp"

namespace regroup::checkpoint {

/// Implements Store::write(). `folder` is the subfolder of the part's checkpoint.
void write_part(Storage& storage, const std::filesystem::path& folder, const Part& part,
                const std::function<void()>& midway);

}  // namespace regroup::checkpoint
