#pragma once

// Include this before any header of Highway's.
//
// Each target compiles every kernel once more, so only the instruction sets of training
// machines are enabled. HWY_EMU128 and HWY_SCALAR cover all other processors, with scalar loops.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

// Whether the target being compiled has vectors of doubles, and converts halves as IEEE 754 says.
// Highway's emulated conversion turns infinities and NaNs into numbers.
#define REGROUP_HAVE_VECTORS \
  (HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR && (HWY_ARCH_X86 || HWY_ARCH_ARM_A64))
