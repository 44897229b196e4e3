#pragma once

#include <cstdint>

namespace regroup::trace {

/// A step or a count above this, in a journal or a flight ring, is damage. Readers add many of them
/// up.
inline constexpr std::int64_t max_count = std::int64_t{1} << 40;

}  // namespace regroup::trace
