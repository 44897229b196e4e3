#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "src/kernels/exact_digits.hpp"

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
  void carry() noexcept;
  double magnitude() const noexcept;

  std::array<std::int64_t, exact::word_count> words_ = {};
};

}  // namespace regroup::kernels
