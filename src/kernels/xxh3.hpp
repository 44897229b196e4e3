#pragma once

// The constants and the last step of XXH3 for long inputs, with seed 0. libxxhash cannot copy
// data while it hashes, so "src/kernels/checksum.cpp" has its own version of the main loop. Tests
// compare the two.

#include <array>
#include <cstddef>
#include <cstdint>

namespace regroup::kernels::xxh3 {

using Stripe = std::array<std::uint64_t, 8>;

inline constexpr std::size_t stripe_bytes = sizeof(Stripe);
inline constexpr std::size_t least_bytes = 241;  ///< Shorter inputs have formulas of their own.
inline constexpr std::uint64_t scrambling_factor = 0x9e3779b1;
inline constexpr Stripe first_sums{0xc2b2ae3d,         0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f,
                                   0x165667b19e3779f9, 0x85ebca77c2b2ae63, 0x85ebca77,
                                   0x27d4eb2f165667c5, 0x9e3779b1};

/// The 64-byte parts of XXH3's secret that serve as keys, each on a cache line of its own.
struct alignas(stripe_bytes) Keys {
  std::array<Stripe, 16> stripes;  ///< Used in turn. After each round the sums are scrambled.
  Stripe scrambling;
  Stripe last;
  Stripe merging;
};

const Keys& keys() noexcept;

/// The checksum of an input of `bytes` bytes, given the `sums` at the end of the main loop.
std::uint64_t merge(const Stripe& sums, std::size_t bytes) noexcept;

}  // namespace regroup::kernels::xxh3
