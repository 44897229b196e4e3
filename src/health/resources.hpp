#pragma once

#include <string_view>

namespace regroup {

/// Throws Terminated, with the limit, unless this process can open that many more descriptors. It
/// opens none. `purpose` follows "needs N more descriptors".
void require_descriptors(int count, std::string_view purpose);

}  // namespace regroup
