#pragma once

#include <cstddef>
#include <cstdint>

namespace regroup {

/// XXH3 with 64 bits and seed 0. Checkpoints store these checksums, so the function must never
/// change.
std::uint64_t checksum(const void* data, std::size_t bytes) noexcept;

}  // namespace regroup
