#pragma once

#include <cstddef>
#include <cstdint>

namespace regroup::kernels {

/// The cache that a line is brought to, as __builtin_prefetch numbers them.
enum class Cache : std::uint8_t { second = 2, first = 3 };

/// Prefetches the cache line `distance` bytes past `at`. That address need not be valid.
template <Cache cache = Cache::first>
[[gnu::always_inline]] inline void prefetch(const void* at, std::size_t distance) noexcept {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): as a pointer, it could leave its array.
  const auto* line = reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(at) + distance);
  __builtin_prefetch(line, 0, static_cast<int>(cache));
}

}  // namespace regroup::kernels
