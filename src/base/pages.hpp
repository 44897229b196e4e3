#pragma once

#include <cstddef>

#include "src/base/posix.hpp"

namespace regroup {

/// Zeroed private memory that goes back to the system when freed, in huge pages where it is large.
/// Throws std::system_error if there is none.
Mapping allocate_pages(std::size_t bytes);

}  // namespace regroup
