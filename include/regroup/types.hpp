#pragma once

#include <chrono>
#include <cstdint>

#include "regroup/export.h"

namespace regroup {

/// One process. Its id is never reused within a job.
enum class MemberId : std::uint32_t { none = 0 };

/// A member's index in the job or in a group, from 0. It can change at a recovery.
using Rank = int;

/// A numbered membership, from 0. Every recovery starts a new one.
using Generation = std::uint32_t;

using Duration = std::chrono::nanoseconds;

/// The most ranks that a job can have.
inline constexpr int max_ranks = 1 << 16;

}  // namespace regroup
