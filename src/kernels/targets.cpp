#include "src/kernels/targets.hpp"

#include "src/kernels/highway_config.hpp"

#include <hwy/targets.h>

namespace regroup::kernels {

void for_each_target(const std::function<void(std::string_view name)>& body) {
  struct Restore {
    ~Restore() { hwy::SetSupportedTargetsForTest(0); }
  } const restore;
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    body(hwy::TargetName(target));
  }
}

}  // namespace regroup::kernels
