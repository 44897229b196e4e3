#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace regroup::kernels {

/// A sum of doubles with no rounding until it is read, so the order of its terms does not matter.
///
/// It is one fixed-point number that spans the whole range of double, in 32-bit digits that have 64
/// bits each to grow in. It takes up to 2^31 terms between calls of words(). One thread at a time
/// may use an object.
class ExactSum {
 public:
  void add(double term) noexcept;

  /// The sum as an array of integers. Adding the arrays of up to 2^31 sums element by element, as
  /// an all_reduce does, gives the array of their total.
  std::span<std::int64_t> words() noexcept;

  /// Rounded to nearest. NaN if a term was, or if infinities of both signs were added.
  double value() const noexcept;

 private:
  // 2,098 bits from the least subnormal to the top of the range, and a digit for carries and sign.
  static constexpr std::size_t digits = 67;
  static constexpr std::size_t plus_infinities = digits;
  static constexpr std::size_t minus_infinities = digits + 1;

  void carry() noexcept;
  double magnitude() const noexcept;

  std::array<std::int64_t, digits + 2> words_ = {};
};

}  // namespace regroup::kernels
