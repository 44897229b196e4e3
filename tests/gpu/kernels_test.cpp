// The device's kernels give the bits of the host's, at any length and alignment.

#include "src/device/kernels.hpp"

#include <set>

#include "src/device/device.hpp"
#include "src/kernels/reduce.hpp"
#include "tests/gpu/fixture.hpp"
#include "tests/unit/kernels/samples.hpp"

namespace regroup::test {
namespace {

using enum DataType;
using device::cuda_device;
using kernels::Term;

/// Two arrays with the same random values, one on the host and one on the device. Each has `shift`
/// more elements before and after it, which changes its alignment and shows stray writes.
class ArrayPair {
 public:
  ArrayPair(std::size_t count, DataType type, std::size_t shift, Random& random)
      : memory_(count + 2 * shift),
        array_(count + 2 * shift, type),
        whole_(memory_.data(), count + 2 * shift, type),
        host(whole_.slice(shift, count)),
        device(array_.buffer().slice(shift, count)) {
    for (std::size_t i = 0; i < whole_.count(); ++i) {
      const double value = random.number(i % 50 == 0 ? -140 : -12, 4);
      switch (type) {
        case float32: all<float>()[i] = static_cast<float>(value); break;
        case float64: all<double>()[i] = value; break;
        case float16: all<Float16>()[i] = Float16(static_cast<float>(value)); break;
        case bfloat16: all<BFloat16>()[i] = BFloat16(static_cast<float>(value)); break;
        default: all<std::int64_t>()[i] = std::llround(value * 0x1p52);
      }
    }
    upload();
  }

  void upload() { cuda::copy(whole_, array_.buffer()); }

  /// Whether both sides have the same bits, also in the elements before and after the arrays.
  testing::AssertionResult agree() const {
    std::vector<std::int64_t> memory(whole_.count());
    const Buffer actual(memory.data(), whole_.count(), whole_.type());
    cuda::copy(array_.buffer(), actual);
    return same_bits(actual, whole_);
  }

 private:
  template <class T>
  T* all() {
    return static_cast<T*>(whole_.data());
  }

  std::vector<std::int64_t> memory_;
  cuda::Array array_;
  Buffer whole_;

 public:
  const Buffer host;
  const Buffer device;
};

template <class T>
T* as(Buffer buffer) {
  return static_cast<T*>(buffer.data());
}

class GpuKernels : public NeedsDevice {
 protected:
  /// Calls `body` for every length and alignment, with each of `types`.
  void for_each_shape(std::initializer_list<DataType> types,
                      const std::function<void(DataType)>& body) {
    for (const std::size_t count : {0, 1, 5, 1024, 4099}) {
      for (const std::size_t shift : {3, 8}) {
        for (const DataType type : types) {
          SCOPED_TRACE(testing::Message() << count << ' ' << to_string(type) << " from " << shift);
          count_ = count;
          shift_ = shift;
          body(type);
        }
      }
    }
  }

  ArrayPair make(DataType type, std::size_t arrays = 1) {
    return {arrays * count_, type, shift_, random_};
  }

  std::size_t count_ = 0;
  std::size_t shift_ = 0;
  Random random_{1};
};

TEST_F(GpuKernels, Convert) {
  for_each_shape({float32, bfloat16}, [&](DataType type) {
    const ArrayPair from = make(type);
    for (const DataType other : {float32, bfloat16}) {
      const ArrayPair to = make(other);
      kernels::convert(from.host, to.host);
      cuda_device.convert(from.device, to.device);
      EXPECT_TRUE(to.agree());
    }
  });
}

TEST_F(GpuKernels, SplitAndJoin) {
  for_each_shape({float32}, [&](DataType type) {
    const ArrayPair values = make(type);
    const ArrayPair joined = make(type);
    const ArrayPair rounded = make(bfloat16);
    const ArrayPair low = make(bfloat16);
    const ArrayPair carries = make(bfloat16);
    const auto parts = [&](const Buffer ArrayPair::*side) {
      return kernels::SplitFloats{as<BFloat16>(rounded.*side), as<std::uint16_t>(low.*side),
                                  as<std::uint8_t>(carries.*side), shift_ % 8};
    };
    kernels::split(values.host, parts(&ArrayPair::host));
    cuda_device.split(values.device, parts(&ArrayPair::device));
    kernels::join(parts(&ArrayPair::host), joined.host);
    cuda_device.join(parts(&ArrayPair::device), joined.device);
    for (const ArrayPair* each : {&rounded, &low, &carries, &joined}) EXPECT_TRUE(each->agree());
    EXPECT_TRUE(same_bits(joined.host, values.host));
  });
}

TEST_F(GpuKernels, Accumulate) {
  for_each_shape({float32, bfloat16}, [&](DataType type) {
    const ArrayPair sums = make(float32);
    for (const Term term : {Term::first, Term::further}) {
      const ArrayPair terms = make(type);
      kernels::accumulate(terms.host, as<float>(sums.host), term);
      cuda_device.accumulate(terms.device, as<float>(sums.device), term);
      EXPECT_TRUE(sums.agree());
    }
  });
}

TEST_F(GpuKernels, AccumulateFixedPoint) {
  std::set<bool> outcomes;
  for_each_shape({float32, bfloat16}, [&](DataType type) {
    const ArrayPair sums = make(int64);
    for (const Term term : {Term::first, Term::further}) {
      const ArrayPair terms = make(type);
      const kernels::FixedPoint format{0x1p40, term == Term::first ? 0x1p60 : 0x1p42};
      const bool fit = kernels::accumulate(terms.host, as<std::int64_t>(sums.host), term, format);
      const cuda::Array flag(1, int32);
      cuda_device.accumulate(terms.device, as<std::int64_t>(sums.device), term, format,
                             as<std::int32_t>(flag.buffer()));
      std::int32_t overflow = 0;
      cuda::copy(flag.buffer(), {&overflow, 1});
      EXPECT_TRUE(sums.agree());
      EXPECT_EQ(overflow == 0, fit);
      outcomes.insert(fit);
    }
  });
  EXPECT_EQ(outcomes.size(), 2);
}

TEST_F(GpuKernels, Squares) {
  for_each_shape({float32, bfloat16, int64}, [&](DataType type) {
    const ArrayPair values = make(type);
    std::array<kernels::ExactSum, 2> expected;
    std::array<kernels::ExactSum, 2> actual;
    kernels::add_squares(values.host, 0, expected[0]);
    kernels::add_squares(values.host, 2043, expected[1]);
    cuda_device.add_squares(std::array{device::SquaresPart{values.device, 0, &actual[0]},
                                       device::SquaresPart{values.device, 2043, &actual[1]}});
    for (const int i : {0, 1}) EXPECT_TRUE(same_bits(actual[i].words(), expected[i].words()));
  });
}

TEST_F(GpuKernels, AdamW) {
  for_each_shape({float32, bfloat16, int64}, [&](DataType type) {
    const ArrayPair master = make(float32);
    const ArrayPair m = make(float32);
    ArrayPair v = make(float32);
    for (float& value : std::span(as<float>(v.host), count_)) value = std::fabs(value);
    v.upload();
    const kernels::AdamWFactors factors{
        type == int64 ? 0x1.3p-52F : 0.3F, 0.999F, 0.1F, 0.95F, 0.05F, 1.7F, 1e-8F, 3e-3F};
    for (const DataType written : {float32, bfloat16, uint8}) {
      const ArrayPair gradients = make(type);
      const ArrayPair parameters = make(written == uint8 ? float32 : written);
      const std::size_t count = written == uint8 ? 0 : count_;
      kernels::adamw(factors, gradients.host,
                     {as<float>(master.host), as<float>(m.host), as<float>(v.host)},
                     parameters.host.slice(0, count));
      cuda_device.adamw(factors, gradients.device,
                        {as<float>(master.device), as<float>(m.device), as<float>(v.device)},
                        parameters.device.slice(0, count));
      for (const ArrayPair* each : {&master, &m, &std::as_const(v), &parameters}) {
        EXPECT_TRUE(each->agree());
      }
    }
  });
}

TEST_F(GpuKernels, Reduce) {
  for_each_shape({float32, float64, float16, bfloat16}, [&](DataType type) {
    const ArrayPair terms = make(type, 3);
    const ArrayPair output = make(type);
    const auto term = [&](std::size_t i) -> const void* {
      return terms.host.slice(i * count_, 0).data();
    };
    using enum ReduceOp;
    for (const ReduceOp op : {sum, prod, min, max, avg}) {
      kernels::reduce(std::array{term(0), term(1), term(2)}, output.host.data(), count_, type, op);
      device::reduce(terms.device, output.device, op);
      EXPECT_TRUE(output.agree()) << to_string(op);
    }
  });
}

TEST_F(GpuKernels, AChecksumDependsOnEveryByteOfItsBlockAndOnNothingElse) {
  constexpr std::size_t first = 1001;
  constexpr std::size_t block = 40000;
  std::vector<std::uint8_t> bytes(first + block + 13);
  for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(random_.bits());
  const auto sums_at = [&](std::size_t shift) {
    const cuda::Array array(shift + bytes.size(), uint8);
    const Buffer values = array.buffer().slice(shift, bytes.size());
    cuda::copy(bytes, values);
    std::array<std::uint64_t, 3> sums{};
    cuda_device.checksum_blocks(values, first, block, sums);
    return sums;
  };
  const auto original = sums_at(0);
  for (const std::size_t shift : {1, 3, 4}) EXPECT_EQ(sums_at(shift), original);

  for (const std::size_t at : {std::size_t{0}, first - 1, first, first + 16383, first + 16384,
                               first + block - 1, first + block, bytes.size() - 1}) {
    bytes[at] ^= 1U << at % 8;
    const auto sums = sums_at(0);
    bytes[at] ^= 1U << at % 8;
    const std::size_t hit = (at + block - first) / block;
    for (std::size_t i = 0; i < sums.size(); ++i) EXPECT_EQ(sums[i] != original[i], i == hit) << at;
  }
  std::swap_ranges(&bytes[0], &bytes[8], &bytes[8]);
  EXPECT_NE(sums_at(0)[0], original[0]);
}

}  // namespace
}  // namespace regroup::test
