#pragma once

#include <cstdint>

#include "regroup/buffer.hpp"

namespace regroup {

/// The digest of a sequence, from that of all but its last part. The empty sequence has 0.
constexpr std::uint64_t chain_digests(std::uint64_t earlier, std::uint64_t last) {
  return earlier * 0x9e3779b97f4a7c15 + last;
}

// These read device memory through the host, and so wait for its stream. Any thread.

/// A hash of the values' bits, which does not depend on where they lie.
std::uint64_t digest(ConstBuffer values);

/// The sum of int64 `values`, each times an odd number that depends on its index from `offset` on.
/// So the checksum of a sum of arrays is the sum of their checksums, modulo 2^64.
std::uint64_t linear_checksum(ConstBuffer values, std::uint64_t offset);

/// Integers are always finite.
bool is_finite(ConstBuffer values);

}  // namespace regroup
