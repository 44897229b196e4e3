#include "src/kernels/exact_sum.hpp"

#include <bit>
#include <cmath>
#include <limits>

namespace regroup::kernels {

using exact::digit_bits;
using exact::digit_mask;
using exact::digits;
using exact::least_exponent;
using exact::minus_infinities;
using exact::plus_infinities;

void ExactSum::add(double term) noexcept {
  exact::add_term(term, [this](std::size_t word, std::int64_t amount) { words_[word] += amount; });
}

std::span<std::int64_t> ExactSum::words() noexcept {
  carry();
  return words_;
}

double ExactSum::value() const noexcept {
  using Limits = std::numeric_limits<double>;
  if (words_[plus_infinities] != 0) {
    return words_[minus_infinities] != 0 ? Limits::quiet_NaN() : Limits::infinity();
  }
  if (words_[minus_infinities] != 0) return -Limits::infinity();

  ExactSum sum = *this;
  sum.carry();
  if (sum.words_[digits - 1] >= 0) return sum.magnitude();
  for (std::int64_t& word : sum.words_) word = -word;
  sum.carry();
  return -sum.magnitude();
}

/// Brings every digit but the last, which keeps the sign, into [0, 2^32).
void ExactSum::carry() noexcept {
  for (std::size_t i = 0; i + 1 < digits; ++i) {
    words_[i + 1] += words_[i] >> digit_bits;
    words_[i] &= static_cast<std::int64_t>(digit_mask);
  }
}

/// The value of a sum that is not negative, and on which carry() has been called.
double ExactSum::magnitude() const noexcept {
  if (words_[digits - 1] != 0) return std::numeric_limits<double>::infinity();
  std::size_t top = digits - 2;
  while (top > 2 && words_[top] == 0) --top;
  const auto digit = [&](std::size_t i) { return static_cast<std::uint64_t>(words_[i]); };
  if (digit(top) == 0) {
    return std::ldexp(static_cast<double>(digit(1) << digit_bits | digit(0)), least_exponent);
  }

  // Take the leading 64 bits, and set the last of them if any later bit is set (a sticky bit). They
  // then round to the same double as the whole number would.
  const int shift = std::countl_zero(digit(top)) - digit_bits;
  const std::uint64_t third = digit(top - 2) << shift;
  std::uint64_t leading =
      (digit(top) << digit_bits | digit(top - 1)) << shift | third >> digit_bits;
  std::uint64_t rest = third & digit_mask;
  for (std::size_t i = 0; i + 2 < top; ++i) rest |= digit(i);
  if (rest != 0) leading |= 1;
  return std::ldexp(static_cast<double>(leading),
                    static_cast<int>(top - 1) * digit_bits - shift + least_exponent);
}

}  // namespace regroup::kernels
