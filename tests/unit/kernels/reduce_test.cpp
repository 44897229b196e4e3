#include "src/kernels/reduce.hpp"

#include <array>

#include "tests/unit/kernels/samples.hpp"

namespace regroup::test {
namespace {

constexpr std::array all_ops = {ReduceOp::sum, ReduceOp::prod, ReduceOp::min, ReduceOp::max,
                                ReduceOp::avg};

template <class T>
using Terms = std::vector<std::vector<T>>;

/// Ordinary numbers, zeros of both signs, infinities, subnormals, and NaNs with payloads.
template <class T>
T sample(Random& random) {
  const std::uint64_t bits = random.bits();
  T value;
  std::memcpy(&value, &bits, sizeof value);
  if constexpr (!std::is_integral_v<T>) {
    constexpr float inf = std::numeric_limits<float>::infinity();
    constexpr std::array special = {0.0F, -0.0F, inf, -inf, 1e-7F, 1e-40F, 65504.0F};
    const std::uint64_t kind = random.bits() % 16;
    if (kind < 10) return static_cast<T>(static_cast<float>(random.number(-3, 3)));
    if (kind < 13) return static_cast<T>(special[random.bits() % special.size()]);
    if (kind < 14)
      return static_cast<T>(std::bit_cast<float>(0x7fc00000U | static_cast<std::uint32_t>(bits)));
  }
  return value;
}

template <class C>
C apply(ReduceOp op, C a, C b) {
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<C>::quiet_NaN();
  if (op == ReduceOp::min) return std::min(a, b);
  if (op == ReduceOp::max) return std::max(a, b);
  using Wide = std::conditional_t<std::is_integral_v<C>, std::uint64_t, C>;
  return static_cast<C>(op == ReduceOp::prod ? Wide(a) * Wide(b) : Wide(a) + Wide(b));
}

template <class T>
std::vector<T> serial(const Terms<T>& terms, ReduceOp op) {
  using C = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  std::vector<T> result = terms[0];
  for (std::size_t i = 0; i < result.size() && terms.size() > 1; ++i) {
    auto value = static_cast<C>(result[i]);
    for (std::size_t t = 1; t < terms.size(); ++t) {
      value = apply(op, value, static_cast<C>(terms[t][i]));
    }
    if (op == ReduceOp::avg) value = static_cast<C>(value / static_cast<int>(terms.size()));
    result[i] = static_cast<T>(std::isnan(value) ? std::numeric_limits<C>::quiet_NaN() : value);
  }
  return result;
}

/// Reduces in two calls, the second of them unaligned, into a copy of the last term that also
/// serves as that term.
template <class T>
std::vector<T> reduced(const Terms<T>& terms, ReduceOp op, std::size_t cut) {
  std::vector<T> output = terms.back();
  for (const auto& [begin, end] : {std::pair{std::size_t{0}, cut}, {cut, output.size()}}) {
    std::vector<const void*> pointers(terms.size(), output.data() + begin);
    for (std::size_t t = 0; t + 1 < terms.size(); ++t) pointers[t] = terms[t].data() + begin;
    kernels::reduce(pointers, output.data() + begin, end - begin, Buffer(output).type(), op);
  }
  return output;
}

template <class T>
void expect_serial_bits() {
  Random random(sizeof(T));
  for (const int term_count : {1, 2, 3, 9, 130}) {
    Terms<T> terms(term_count, std::vector<T>(397));
    for (auto& term : terms) {
      for (T& value : term) value = sample<T>(random);
    }
    for (const ReduceOp op : all_ops) {
      const std::vector<T> expected = serial(terms, op);
      on_every_target([&] {
        for (const std::size_t cut : {0, 1, 131}) {
          EXPECT_TRUE(same_bits(reduced(terms, op, cut), expected))
              << to_string(op) << " of " << term_count << " terms, cut at " << cut;
        }
      });
    }
  }
}

TEST(Reduce, Float32) { expect_serial_bits<float>(); }
TEST(Reduce, Float64) { expect_serial_bits<double>(); }
TEST(Reduce, Float16) { expect_serial_bits<Float16>(); }
TEST(Reduce, BFloat16) { expect_serial_bits<BFloat16>(); }
TEST(Reduce, Int8) { expect_serial_bits<std::int8_t>(); }
TEST(Reduce, Uint8) { expect_serial_bits<std::uint8_t>(); }
TEST(Reduce, Int32) { expect_serial_bits<std::int32_t>(); }
TEST(Reduce, Int64) { expect_serial_bits<std::int64_t>(); }

template <class T>
void expect_every_value_converts() {
  Terms<T> terms(2, std::vector<T>(1 << 16));
  Random random(1);
  for (std::uint32_t bits = 0; bits < 1 << 16; ++bits) {
    terms[0][bits].bits = static_cast<std::uint16_t>(bits);
    // A nearby value, so that many sums and averages are ties.
    terms[1][bits].bits = static_cast<std::uint16_t>(bits + random.bits() % 4);
  }
  for (const ReduceOp op : all_ops) {
    const std::vector<T> expected = serial(terms, op);
    on_every_target([&] { EXPECT_TRUE(same_bits(reduced(terms, op, 0), expected)); });
  }
}

TEST(Reduce, EveryFloat16) { expect_every_value_converts<Float16>(); }
TEST(Reduce, EveryBFloat16) { expect_every_value_converts<BFloat16>(); }

TEST(Reduce, HalvesAreRoundedOnce) {
  // A float16 cannot hold 2048 + 1, so rounding after each term would leave 2048.
  const Terms<Float16> terms = {std::vector(40, Float16(2048)), std::vector(40, Float16(1)),
                                std::vector(40, Float16(1))};
  EXPECT_TRUE(same_bits(reduced(terms, ReduceOp::sum, 0), std::vector(40, Float16(2050))));
}

TEST(Reduce, IntegerAveragesWrapThenRoundTowardZero) {
  const Terms<std::int8_t> terms = {{-3, 3, 100}, {0, 0, 100}};
  EXPECT_EQ(reduced(terms, ReduceOp::avg, 0), (std::vector<std::int8_t>{-1, 1, -28}));
}

}  // namespace
}  // namespace regroup::test
