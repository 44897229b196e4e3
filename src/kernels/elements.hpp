#pragma once

// The arithmetic of the optimizer and of reductions, one element at a time. It defines the bits
// that every vector or device kernel must give, so it uses only operations that IEEE 754 rounds
// exactly. Compile it without fused multiply-adds: -ffp-contract=off, or nvcc's --fmad=false.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "regroup/buffer.hpp"

#ifdef __CUDACC__
#define REGROUP_ELEMENTWISE __host__ __device__ inline
#else
#define REGROUP_ELEMENTWISE inline
#endif

namespace regroup::kernels {

REGROUP_ELEMENTWISE float to_float(float value) { return value; }

REGROUP_ELEMENTWISE float to_float(BFloat16 value) {
  const std::uint32_t bits = std::uint32_t{value.bits} << 16;
  float result;
  std::memcpy(&result, &bits, sizeof result);
  return result;
}

REGROUP_ELEMENTWISE float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  return static_cast<float>(value);
#endif
}

/// Converts to double first, because not every processor converts in one step.
REGROUP_ELEMENTWISE float to_float(std::int64_t value) {
  return static_cast<float>(static_cast<double>(value));
}

template <class T>
REGROUP_ELEMENTWISE double to_double(T value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<double>(value);
  } else {
    return to_float(value);
  }
}

REGROUP_ELEMENTWISE void assign(float& to, float value) { to = value; }

REGROUP_ELEMENTWISE void assign(BFloat16& to, float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const bool nan = (bits & 0x7fffffff) > 0x7f800000;
  to.bits = nan ? 0x7fc0 : static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

REGROUP_ELEMENTWISE void assign(Float16& to, float value) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
  if (std::isnan(value)) to.bits = 0x7e00;
#else
  to = Float16(value);
#endif
}

REGROUP_ELEMENTWISE void assign(double& to, double value) { to = value; }

/// An array of floats, each stored as its nearest bfloat16 and 17 more bits that restore it
/// exactly. Sixteen would not be enough: with ties going to even, 65,537 floats round to each even
/// bfloat16.
struct SplitFloats {
  BFloat16* rounded = nullptr;
  std::uint16_t* low = nullptr;     ///< The lower 16 bits of each float.
  std::uint8_t* carries = nullptr;  ///< A bit for each float, lowest first: did it round up?
  std::size_t first_bit = 0;        ///< The first float's bit in `carries[0]`.

  REGROUP_ELEMENTWISE SplitFloats from(std::size_t index) const {
    return {rounded + index, low + index, carries + (first_bit + index) / 8,
            (first_bit + index) % 8};
  }
};

/// Splits one float, and returns its carry. `rounded` is what assign() gives, except that a NaN
/// keeps its payload.
REGROUP_ELEMENTWISE bool split_element(float value, BFloat16& rounded, std::uint16_t& low) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  low = static_cast<std::uint16_t>(bits);
  const std::uint32_t magnitude = bits >> 16 & 0x7fff;
  // A NaN whose payload is all in its lower half must not become an infinity.
  const bool carry =
      magnitude < 0x7f80 ? low + (magnitude & 1) > 0x8000 : magnitude == 0x7f80 && low != 0;
  rounded.bits = static_cast<std::uint16_t>((bits >> 16) + (carry ? 1 : 0));
  return carry;
}

REGROUP_ELEMENTWISE float join_element(BFloat16 rounded, std::uint16_t low, bool carry) {
  const std::uint32_t bits = (std::uint32_t{rounded.bits} - (carry ? 1 : 0)) << 16 | low;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

/// One step of a reduction. Integers wrap, and a NaN wins a comparison.
template <ReduceOp op, class C>
REGROUP_ELEMENTWISE C combine_terms(C a, C b) {
  if constexpr (op == ReduceOp::min) {
    return b < a || std::isnan(b) ? b : a;
  } else if constexpr (op == ReduceOp::max) {
    return a < b || std::isnan(b) ? b : a;
  } else if constexpr (std::is_integral_v<C> && std::is_signed_v<C>) {
    using Wrapping = std::make_unsigned_t<C>;
    return static_cast<C>(combine_terms<op>(static_cast<Wrapping>(a), static_cast<Wrapping>(b)));
  } else {
    return static_cast<C>(op == ReduceOp::prod ? a * b : a + b);
  }
}

/// The last step of a reduction over `terms` terms. Every NaN becomes the positive quiet one.
template <ReduceOp op, class C>
REGROUP_ELEMENTWISE C finish_terms(C value, std::size_t terms) {
  if constexpr (std::is_integral_v<C>) {
    return op == ReduceOp::avg ? static_cast<C>(value / static_cast<std::int64_t>(terms)) : value;
  } else {
    constexpr C quiet_nan = NAN;
    if (std::isnan(value)) return quiet_nan;
    return op == ReduceOp::avg ? value / static_cast<C>(terms) : value;
  }
}

/// How exact mode turns a gradient term into an integer.
struct FixedPoint {
  double multiplier = 1;
  double limit = 0;  ///< At most 2^63. The magnitude of a multiplied term must be below it.
};

/// Rounds to nearest, ties to even. A term that is not finite or too large gives 0 and false.
REGROUP_ELEMENTWISE bool to_fixed(float term, FixedPoint format, std::int64_t& fixed) {
  const double scaled = static_cast<double>(term) * format.multiplier;
  const bool fits = std::fabs(scaled) < format.limit;
  fixed = fits ? static_cast<std::int64_t>(std::rint(scaled)) : 0;
  return fits;
}

/// One update's hyperparameters, in the form that the arithmetic takes.
struct AdamWFactors {
  float gradient_scale = 1;  ///< Averages, unscales and clips.
  float decay = 1;           ///< 1 - lr * weight_decay
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float correction2 = 1;  ///< 1 / sqrt(1 - beta2^t)
  float epsilon = 0;
  float step_size = 0;  ///< lr / (1 - beta1^t)
};

/// As in PyTorch, decoupled weight decay comes first, and epsilon is outside the bias correction.
REGROUP_ELEMENTWISE void adamw_element(const AdamWFactors& factors, float gradient, float& master,
                                       float& exp_avg, float& exp_avg_sq) {
  const float g = gradient * factors.gradient_scale;
  const float m = exp_avg + (g - exp_avg) * factors.one_minus_beta1;
  const float v = exp_avg_sq * factors.beta2 + (g * factors.one_minus_beta2) * g;
  const float denominator = std::sqrt(v) * factors.correction2 + factors.epsilon;
  master = master * factors.decay - factors.step_size * (m / denominator);
  exp_avg = m;
  exp_avg_sq = v;
}

}  // namespace regroup::kernels
