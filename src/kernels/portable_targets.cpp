// The two functions of Highway's library that choose a kernel at run time. The wheel has these in
// place of that library, every build of which needs a newer libgcc than manylinux_2_28 allows.

#include "src/kernels/highway_config.hpp"

#include <hwy/targets.h>

namespace hwy {

int64_t SupportedTargets() {  // NOLINT(readability-identifier-naming): Highway's name.
  int64_t targets = HWY_ENABLED_BASELINE;
#if HWY_ARCH_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
                        __builtin_cpu_supports("fma") && __builtin_cpu_supports("aes") &&
                        __builtin_cpu_supports("pclmul");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (has_avx2) targets |= HWY_AVX2;
  if (has_avx512) targets |= HWY_AVX3;
#endif
  return targets;
}

ChosenTarget& GetChosenTarget() {  // NOLINT(readability-identifier-naming): Highway's name.
  static ChosenTarget chosen;
  return chosen;
}

}  // namespace hwy
