#pragma once

#include <filesystem>
#include <functional>

#include "src/checkpoint/part.hpp"

namespace regroup::checkpoint {

/// Store::write(), given the checkpoint's own folder.
void write_part(const std::filesystem::path& folder, const Part& part,
                const std::function<void()>& midway);

}  // namespace regroup::checkpoint
