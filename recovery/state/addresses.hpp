#pragma once

// Helpers that relate damaged memory, which is known by its addresses, to elements of an array.

#include <cstdint>

#include "recovery/protocol/placement.hpp"
#include "regroup/buffer.hpp"
#include "src/health/poison_guard.hpp"

namespace regroup {

protocol::Range addresses_of(ConstBuffer memory) noexcept;

/// The elements of `values` that have a byte in `memory`. Elements are numbered from `first`.
protocol::Range elements_in(ConstBuffer values, std::uint64_t first, ConstBuffer memory) noexcept;

/// A guard that survives a SIGBUS in `memory`. It is inactive unless that is host memory.
PoisonGuard guard_for(Buffer memory);

}  // namespace regroup
