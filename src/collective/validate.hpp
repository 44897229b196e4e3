#pragma once

#include <cstddef>

#include "src/collective/host/task.hpp"

namespace regroup::collective {

/// The most elements in a buffer. It keeps every byte count far from overflow.
inline constexpr std::size_t max_count = std::size_t{1} << 48;

/// Throws UsageError unless `operation` makes sense on rank `self` of a group of `size`. Returns it
/// without the buffers that this rank does not use.
Operation validated(Operation operation, Rank self, int size);

bool overlap(ConstBuffer a, ConstBuffer b) noexcept;

}  // namespace regroup::collective
