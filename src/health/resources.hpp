#pragma once

#include <string_view>

namespace regroup {

/// Throws Terminated unless this process can open `count` more file descriptors. It opens none. The
/// message names the limit, and has `purpose` after the words "needs N more descriptors".
void require_descriptors(int count, std::string_view purpose);

}  // namespace regroup
