#pragma once

// All of Regroup's C++ API. docs/api.md says what later releases keep of it; what is in `detail`,
// takes an argument from there or is marked as the library's alone is no part of it.

#include "regroup/checkpoint.hpp"
#include "regroup/cuda.hpp"
#include "regroup/job.hpp"
#include "regroup/logging.hpp"
#include "regroup/replica_optimizer.hpp"
#include "regroup/safetensors.hpp"
#include "regroup/weight_sync.hpp"
