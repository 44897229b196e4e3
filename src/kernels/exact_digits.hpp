#pragma once

// The layout of an ExactSum, for the host and for the device's kernel that builds one.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "src/kernels/elements.hpp"

namespace regroup::kernels::exact {

inline constexpr int digit_bits = 32;
inline constexpr std::uint64_t digit_mask = (std::uint64_t{1} << digit_bits) - 1;
inline constexpr int least_exponent = -1074;

// 2,098 bits from the least subnormal to the top of the range, and a digit for carries and sign.
inline constexpr std::size_t digits = 67;
inline constexpr std::size_t plus_infinities = digits;
inline constexpr std::size_t minus_infinities = digits + 1;
inline constexpr std::size_t word_count = digits + 2;

/// Calls add(index, amount) for each word of a sum that `term` changes.
template <class Add>
REGROUP_ELEMENTWISE void add_term(double term, Add add) {
  constexpr int mantissa_bits = 52;
  std::uint64_t bits;
  std::memcpy(&bits, &term, sizeof bits);
  bits &= ~(std::uint64_t{1} << 63);
  const std::uint64_t exponent = bits >> mantissa_bits;
  if (exponent == 0x7ff) {
    // A NaN counts as an infinity of each sign, which also makes the sum's value NaN.
    add(std::size_t{plus_infinities}, std::int64_t{term < 0 ? 0 : 1});
    add(std::size_t{minus_infinities}, std::int64_t{term > 0 ? 0 : 1});
    return;
  }
  // |term| = mantissa * 2^(position + least_exponent)
  const std::uint64_t position = exponent == 0 ? 0 : exponent - 1;
  const std::uint64_t mantissa = bits - (position << mantissa_bits);

  const std::int64_t sign = term < 0 ? -1 : 1;
  const std::size_t digit = position / digit_bits;
  const std::uint64_t shift = position % digit_bits;
  const std::uint64_t upper = mantissa >> (digit_bits - shift);
  add(digit, sign * static_cast<std::int64_t>(mantissa << shift & digit_mask));
  add(digit + 1, sign * static_cast<std::int64_t>(upper & digit_mask));
  add(digit + 2, sign * static_cast<std::int64_t>(upper >> digit_bits));
}

}  // namespace regroup::kernels::exact
