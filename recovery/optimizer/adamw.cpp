#include "recovery/optimizer/adamw.hpp"

#include <cmath>

#include "src/base/check.hpp"
#include "src/device/device.hpp"

namespace regroup {

kernels::AdamWFactors optimizer::factors_of(const detail::AdamWStep& step) {
  const double correction1 = 1 - std::pow(step.beta1, step.number);
  const double correction2 = 1 - std::pow(step.beta2, step.number);
  return {.gradient_scale = static_cast<float>(step.gradient_scale),
          .decay = static_cast<float>(1 - step.lr * step.weight_decay),
          .one_minus_beta1 = static_cast<float>(1 - step.beta1),
          .beta2 = static_cast<float>(step.beta2),
          .one_minus_beta2 = static_cast<float>(1 - step.beta2),
          .correction2 = static_cast<float>(1 / std::sqrt(correction2)),
          .epsilon = static_cast<float>(step.epsilon),
          .step_size = static_cast<float>(step.lr / correction1)};
}

void detail::apply_adamw(const AdamWStep& step, std::span<const ArrayPart> sums, Buffer master,
                         Buffer exp_avg, Buffer exp_avg_sq) {
  const device::Location location = device::location_of(master);
  for (const Buffer each : {master, exp_avg, exp_avg_sq}) {
    require(each.type() == DataType::float32 && each.count() == master.count() &&
                device::location_of(each) == location,
            "AdamW's state must be three float32 arrays of one length, in one place");
  }
  const kernels::AdamWFactors factors = optimizer::factors_of(step);
  for (const ArrayPart& part : sums) {
    require(device::holds_sums(part.values) && device::location_of(part.values) == location,
            "sums of gradients must be float32, bfloat16 or int64, and lie beside the state");
    require(part.offset <= master.count() && part.values.count() <= master.count() - part.offset,
            "a sum of gradients lies outside the state");
    const auto at = [&](Buffer array) {
      return static_cast<float*>(array.slice(part.offset, part.values.count()).data());
    };
    device::at(location).adamw(factors, part.values, {at(master), at(exp_avg), at(exp_avg_sq)}, {});
  }
}

}  // namespace regroup
