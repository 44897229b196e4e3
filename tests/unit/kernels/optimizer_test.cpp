#include "src/kernels/optimizer.hpp"

#include <algorithm>

#include "tests/unit/kernels/samples.hpp"

namespace regroup::test {
namespace {

using kernels::ExactSum;
using kernels::FixedPoint;
using kernels::Term;
using Floats = std::vector<float>;
using Integers = std::vector<std::int64_t>;

constexpr std::size_t count = 1003;
constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float nan = std::numeric_limits<float>::quiet_NaN();

template <class T>
std::vector<T> numbers(std::uint64_t seed, int least, int greatest, std::size_t size = count) {
  Random random(seed);
  std::vector<T> values(size);
  for (T& value : values) {
    if constexpr (std::is_integral_v<T>) {
      value = static_cast<T>(random.number(least, greatest)) | 1;
    } else {
      value = static_cast<T>(static_cast<float>(random.number(least, greatest)));
    }
  }
  return values;
}

TEST(Convert, RoundsAsBFloat16Does) {
  // Every upper half, with a lower half just below, at or just above a tie.
  Floats floats(1 << 16);
  std::vector<BFloat16> expected(floats.size());
  Floats widened(floats.size());
  for (std::uint32_t i = 0; i < floats.size(); ++i) {
    floats[i] = std::bit_cast<float>(i << 16 | (0x7fff + i % 3));
    expected[i] = BFloat16(floats[i]);
    widened[i] = static_cast<float>(expected[i]);
  }
  on_every_target([&] {
    std::vector<BFloat16> narrow(floats.size());
    Floats wide(floats.size());
    kernels::convert(floats, narrow);
    kernels::convert(narrow, wide);
    EXPECT_TRUE(same_bits(narrow, expected));
    EXPECT_TRUE(same_bits(wide, widened));
  });
}

TEST(Split, LosesNoBitAndRoundsAsBFloat16Does) {
  // Every upper half, NaNs too, with each lower half that is at an edge.
  Floats floats;
  for (std::uint32_t upper = 0; upper < 1 << 16; ++upper) {
    for (const std::uint32_t lower : {0, 1, 0x7fff, 0x8000, 0x8001, 0xffff}) {
      floats.push_back(std::bit_cast<float>(upper << 16 | lower));
    }
  }
  std::vector<BFloat16> expected(floats.size());
  for (std::size_t i = 0; i < floats.size(); ++i) {
    std::uint16_t low = 0;
    kernels::split_element(floats[i], expected[i], low);
    ASSERT_TRUE(std::isnan(floats[i]) ? std::isnan(static_cast<float>(expected[i]))
                                      : expected[i].bits == BFloat16(floats[i]).bits);
  }
  on_every_target([&] {
    std::vector<BFloat16> rounded(floats.size());
    std::vector<std::uint16_t> low(floats.size());
    std::vector<std::uint8_t> carries(floats.size() / 8 + 1, 0xa5);
    const kernels::SplitFloats parts{rounded.data(), low.data(), carries.data(), 3};
    // Split from the end backwards, so that each call must keep the carries that the previous call
    // has left in a shared byte.
    for (std::size_t end = floats.size(); end > 0;) {
      const std::size_t size = std::min(end, count);
      end -= size;
      kernels::split(ConstBuffer(floats).slice(end, size), parts.from(end));
    }
    Floats joined(floats.size());
    kernels::join(parts, joined);
    EXPECT_TRUE(same_bits(rounded, expected));
    EXPECT_TRUE(same_bits(joined, floats));
    EXPECT_EQ(carries.front() & 0x07, 0x05);
    EXPECT_EQ(carries.back() & 0xf8, 0xa0);
  });
}

template <class T>
void expect_accumulates() {
  const auto first = numbers<T>(1, -50, 21);
  const auto second = numbers<T>(2, -45, 8);
  Floats expected(count);
  Integers expected_fixed(count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto a = static_cast<float>(first[i]);
    const auto b = static_cast<float>(second[i]);
    expected[i] = a + b;
    expected_fixed[i] = std::llrint(a * 0x1p40) + std::llrint(b * 0x1p40);
  }
  on_every_target([&] {
    Floats sums(count, nan);
    kernels::accumulate(first, sums.data(), Term::first);
    kernels::accumulate(second, sums.data(), Term::further);
    EXPECT_TRUE(same_bits(sums, expected));

    Integers fixed(count, 12345);
    const FixedPoint format{.multiplier = 0x1p40, .limit = 0x1p62};
    EXPECT_TRUE(kernels::accumulate(first, fixed.data(), Term::first, format));
    EXPECT_TRUE(kernels::accumulate(second, fixed.data(), Term::further, format));
    EXPECT_TRUE(same_bits(fixed, expected_fixed));
  });
}

TEST(Accumulate, Float32) { expect_accumulates<float>(); }
TEST(Accumulate, BFloat16) { expect_accumulates<BFloat16>(); }

TEST(Accumulate, FixedPointRoundsTiesToEvenOnBothSidesOfTheFastRange) {
  constexpr std::int64_t edge = std::int64_t{1} << 51;
  const std::vector<std::pair<float, std::int64_t>> cases = {{0.5F, 0},
                                                             {1.5F, 2},
                                                             {-2.5F, -2},
                                                             {-0.0F, 0},
                                                             {0x1p51F, edge},
                                                             {-0x1p52F, -2 * edge},
                                                             {0x1.fffffep50F, edge - (1 << 27)},
                                                             {-0x1.fffffep50F, (1 << 27) - edge}};
  on_every_target([&] {
    for (const auto& [term, fixed] : cases) {
      Integers sums(35);
      EXPECT_TRUE(kernels::accumulate(Floats(35, term), sums.data(), Term::first, {1, 0x1p63}));
      EXPECT_EQ(sums, Integers(35, fixed));
    }
  });
}

TEST(Accumulate, FixedPointFlagsWhatDoesNotFitWhereverItLies) {
  on_every_target([] {
    for (const double limit : {0x1p20, 0x1p60}) {
      for (const float bad : {nan, infinity, -infinity, 3e38F, static_cast<float>(-limit)}) {
        for (std::size_t at = 0; at < 37; ++at) {
          Floats terms(37, 3);
          terms[at] = bad;
          Integers sums(37, 1);
          Integers expected(37, 4);
          expected[at] = 1;
          ASSERT_FALSE(kernels::accumulate(terms, sums.data(), Term::further, {1, limit}));
          ASSERT_EQ(sums, expected);
        }
      }
    }
  });
}

template <class Gradient, class Parameter>
void expect_adamw_matches_elements(const std::vector<Gradient>& gradients, float scale) {
  const kernels::AdamWFactors factors{scale, 0.9999F, 0.1F, 0.999F, 0.001F, 3.7F, 1e-8F, 0.003F};
  Floats start = numbers<float>(3, -20, 2, 3 * count);
  for (std::size_t i = 2 * count; i < 3 * count; ++i) start[i] *= start[i];

  Floats expected = start;
  std::vector<Parameter> expected_parameters(count);
  for (std::size_t i = 0; i < count; ++i) {
    kernels::adamw_element(factors, kernels::to_float(gradients[i]), expected[i],
                           expected[count + i], expected[2 * count + i]);
    expected_parameters[i] = static_cast<Parameter>(expected[i]);
  }
  on_every_target([&] {
    std::vector<Parameter> parameters(count);
    for (const Buffer output : {Buffer(), Buffer(parameters)}) {
      Floats state = start;
      kernels::adamw(factors, gradients, {state.data(), &state[count], &state[2 * count]}, output);
      EXPECT_TRUE(same_bits(state, expected));
    }
    EXPECT_TRUE(same_bits(parameters, expected_parameters));
  });
}

TEST(AdamWKernel, GivesTheBitsOfTheElementForm) {
  expect_adamw_matches_elements<float, float>(numbers<float>(4, -140, 10), 0.3F);
  expect_adamw_matches_elements<float, BFloat16>(numbers<float>(5, -10, 10), 0.3F);
  expect_adamw_matches_elements<BFloat16, BFloat16>(numbers<BFloat16>(5, -10, 10), 0.3F);
  expect_adamw_matches_elements<std::int64_t, float>(numbers<std::int64_t>(6, 0, 62), 1e-13F);
  expect_adamw_matches_elements<std::int64_t, BFloat16>(numbers<std::int64_t>(7, 30, 45), 1e-13F);
}

template <class T>
void expect_squares_ignore_cuts(const std::vector<T>& values) {
  constexpr std::size_t offset = 1000;
  long double serial = 0;
  for (const T value : values)
    serial += std::pow(static_cast<long double>(kernels::to_double(value)), 2);
  ExactSum whole;
  kernels::add_squares(values, offset, whole);
  EXPECT_NEAR(whole.value() / static_cast<double>(serial), 1, 1e-14);

  on_every_target([&] {
    for (const std::size_t blocks : {1, 2, 4}) {
      const std::size_t cut = blocks * kernels::norm_block - offset;
      ExactSum parts;
      kernels::add_squares(ConstBuffer(values).slice(cut, values.size() - cut), offset + cut,
                           parts);
      kernels::add_squares(ConstBuffer(values).slice(0, cut), offset, parts);
      EXPECT_TRUE(same_bits(parts.words(), whole.words()));
    }
  });
}

TEST(Squares, DependOnNeitherShardsNorTarget) {
  expect_squares_ignore_cuts(numbers<float>(8, -5, 5, 5003));
  expect_squares_ignore_cuts(numbers<float>(9, -149, 127, 5003));
  expect_squares_ignore_cuts(numbers<BFloat16>(9, -20, 20, 5003));
  expect_squares_ignore_cuts(numbers<std::int64_t>(10, 20, 62, 5003));
}

TEST(Squares, AreFiniteOnlyIfEveryValueIs) {
  on_every_target([] {
    for (const float bad : {nan, -infinity}) {
      for (const std::size_t at : {0, 15, 34}) {
        Floats values(35, 1);
        values[at] = bad;
        ExactSum sum;
        kernels::add_squares(values, 0, sum);
        EXPECT_FALSE(std::isfinite(sum.value()));
      }
    }
  });
}

double exact_sum(const std::vector<double>& terms) {
  ExactSum sum;
  for (const double term : terms) sum.add(term);
  return sum.value();
}

TEST(ExactSum, RoundsOnceAsOneAdditionDoes) {
  Random random(11);
  for (int i = 0; i < 20000; ++i) {
    const int exponent = static_cast<int>(random.bits() % 2100) - 1076;
    const double a = random.number(exponent, exponent);
    const double b = random.number(exponent - 70, exponent);
    const double cancelled = random.number(-1074, 1023);
    ASSERT_EQ(exact_sum({a, cancelled, b, -cancelled}), a + b) << std::hexfloat << a << " " << b;
  }
  EXPECT_EQ(exact_sum({1, 0x1p-53}), 1);
  EXPECT_EQ(exact_sum({1, 0x1p-53, 0x1p-1074}), 1 + 0x1p-52);
  EXPECT_EQ(exact_sum({}), 0);
}

TEST(ExactSum, KeepsInfinitiesAndNans) {
  constexpr double largest = std::numeric_limits<double>::max();
  EXPECT_EQ(exact_sum({largest, largest, -largest}), largest);
  EXPECT_EQ(exact_sum({-largest, -largest}), -infinity);
  EXPECT_EQ(exact_sum(std::vector(1 << 15, largest)), infinity);
  EXPECT_EQ(exact_sum({1, infinity}), infinity);
  EXPECT_EQ(exact_sum({-infinity, 1}), -infinity);
  EXPECT_TRUE(std::isnan(exact_sum({infinity, -infinity})));
  EXPECT_TRUE(std::isnan(exact_sum({nan, 1})));
}

TEST(ExactSum, AddingWordsAddsSums) {
  Random random(12);
  std::vector<double> terms(1000);
  ExactSum even;
  ExactSum odd;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    terms[i] = random.number(-60, 60);
    (i % 2 == 0 ? even : odd).add(terms[i]);
  }
  const auto total = even.words();
  std::transform(total.begin(), total.end(), odd.words().begin(), total.begin(), std::plus());
  EXPECT_EQ(even.value(), exact_sum(terms));
}

}  // namespace
}  // namespace regroup::test
