#pragma once

#include <cstdint>

#include "tests/sim/checker.hpp"

namespace regroup::sim {

/// Plays out the job and the faults that `seed` stands for. Throws Violation.
Tally play(std::uint64_t seed, bool verbose);

}  // namespace regroup::sim
