#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <vector>

#include "regroup/buffer.hpp"
#include "src/kernels/targets.hpp"

namespace regroup::test {

/// SplitMix64, whose numbers are the same with every standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits() {
    std::uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  /// Either sign, and a magnitude below 2^e for a random e in the range.
  double number(int least_exponent, int greatest_exponent) {
    const auto exponent = static_cast<int>(bits() % (greatest_exponent - least_exponent + 1));
    return std::ldexp(static_cast<double>(static_cast<std::int64_t>(bits())),
                      least_exponent + exponent - 63);
  }

 private:
  std::uint64_t state_;
};

inline void on_every_target(const std::function<void()>& body) {
  int targets = 0;
  kernels::for_each_target([&](std::string_view name) {
    SCOPED_TRACE(name);
    ++targets;
    body();
  });
  EXPECT_GE(targets, 1);
}

inline testing::AssertionResult same_bits(ConstBuffer actual, ConstBuffer expected) {
  if (actual.bytes() != expected.bytes()) return testing::AssertionFailure() << "sizes differ";
  if (actual.count() == 0 || std::memcmp(actual.data(), expected.data(), actual.bytes()) == 0) {
    return testing::AssertionSuccess();
  }
  for (std::size_t i = 0;; ++i) {
    std::uint64_t a = 0;
    std::uint64_t b = 0;
    std::memcpy(&a, actual.slice(i, 1).data(), size_of(actual.type()));
    std::memcpy(&b, expected.slice(i, 1).data(), size_of(actual.type()));
    if (a != b) {
      return testing::AssertionFailure()
             << (testing::Message() << "element " << i << " is " << std::hex << a << ", not " << b);
    }
  }
}

}  // namespace regroup::test
