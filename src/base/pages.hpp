#pragma once

#include <cstddef>

#include "src/base/posix.hpp"

namespace regroup {

/// Allocates zeroed private memory, which goes back to the system when it is freed. A large
/// allocation asks for huge pages. Throws std::system_error if there is no memory.
Mapping allocate_pages(std::size_t bytes);

}  // namespace regroup
