#pragma once

#include "src/base/posix.hpp"
#include "src/checkpoint/storage.hpp"

namespace regroup::checkpoint {

/// These wrap a descriptor, whose errors then name `path`. If `file` is empty, they throw for
/// errno.
std::unique_ptr<InputFile> posix_input(const Storage::Path& path, Fd file);
std::unique_ptr<OutputFile> posix_output(const Storage::Path& path, Fd file);

}  // namespace regroup::checkpoint
