#pragma once

#include "regroup/gradient_reducer.hpp"
#include "src/kernels/elements.hpp"

namespace regroup::optimizer {

kernels::AdamWFactors factors_of(const detail::AdamWStep& step);

}  // namespace regroup::optimizer
