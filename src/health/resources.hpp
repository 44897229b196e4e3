#pragma once

#include <cstdint>
#include <string_view>

namespace regroup {

/// Throws Terminated unless this process can open `count` more file descriptors. It opens none. The
/// message names the limit, and has `purpose` after the words "needs N more descriptors".
void require_descriptors(int count, std::string_view purpose);

/// How many more bytes this process can use before its machine or its container runs out of memory.
/// The cache of files counts as free.
std::uint64_t available_memory();

}  // namespace regroup
