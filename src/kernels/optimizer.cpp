#include "src/kernels/optimizer.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "src/base/check.hpp"
#include "src/kernels/highway_config.hpp"
#include "src/kernels/prefetch.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "src/kernels/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "src/kernels/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace regroup::kernels::HWY_NAMESPACE {
namespace {

#if REGROUP_HAVE_VECTORS

using Floats = hn::ScalableTag<float>;
using Halves = hn::ScalableTag<std::uint16_t>;
using Doubles = hn::ScalableTag<double>;
using Integers = hn::RebindToSigned<Doubles>;

template <class T>
HWY_INLINE hn::Vec<Doubles> load_doubles(const T* from) {
  if constexpr (std::is_same_v<T, std::int64_t>) {
    return hn::ConvertTo(Doubles(), hn::LoadU(Integers(), from));
  } else {
    return hn::PromoteTo(Doubles(), load(hn::Rebind<float, Doubles>(), from));
  }
}

template <class T>
HWY_INLINE hn::Vec<Floats> load_floats(const T* from) {
  if constexpr (std::is_same_v<T, std::int64_t>) {
    const hn::Half<Floats> half;
    return hn::Combine(Floats(), hn::DemoteTo(half, load_doubles(from + hn::Lanes(half))),
                       hn::DemoteTo(half, load_doubles(from)));
  } else {
    return load(Floats(), from);
  }
}

template <class T>
HWY_INLINE void store_floats(hn::Vec<Floats> values, T* to) {
  const Floats d;
  store(d, std::is_same_v<T, float> ? values : canonical_nans(d, values), to);
}

#endif

template <class From, class To>
void convert_as(const From* from, To* to, std::size_t count) {
  std::size_t i = 0;
#if REGROUP_HAVE_VECTORS
  for (const std::size_t lanes = hn::Lanes(Floats()); i + lanes <= count; i += lanes) {
    store_floats(load_floats(from + i), to + i);
  }
#endif
  for (; i < count; ++i) assign(to[i], to_float(from[i]));
}

void split_elements(const float* values, SplitFloats parts, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    const SplitFloats at = parts.from(i);
    const unsigned carry = split_element(values[i], *at.rounded, *at.low) ? 1 : 0;
    *at.carries = (*at.carries & ~(1U << at.first_bit)) | carry << at.first_bit;
  }
}

void join_elements(SplitFloats parts, float* values, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    const SplitFloats at = parts.from(i);
    values[i] = join_element(*at.rounded, *at.low, (*at.carries >> at.first_bit & 1) != 0);
  }
}

/// How many elements come before the first whole byte of carries, where the vector loop begins.
std::size_t head_of(SplitFloats parts, std::size_t count) {
  return std::min(count, (8 - parts.first_bit) % 8);
}

void split_kernel(const float* values, SplitFloats parts, std::size_t count) {
  std::size_t i = head_of(parts, count);
  split_elements(values, parts, i);
#if REGROUP_HAVE_VECTORS
  const Halves d;
  const hn::RebindToSigned<Halves> di;
  constexpr std::size_t lanes = hn::MaxLanes(Halves());
  const auto infinity = hn::Set(di, 0x7f80);
  for (; i + lanes <= count; i += lanes) {
    const auto first = hn::BitCast(d, load_floats(values + i));
    const auto second = hn::BitCast(d, load_floats(values + i + lanes / 2));
    const auto low = hn::ConcatEven(d, second, first);
    const auto high = hn::BitCast(di, hn::ConcatOdd(d, second, first));
    // A float rounds up if its lower half, minus 0x8000, is above `threshold`. See split_element().
    const auto magnitude = hn::And(high, hn::Set(di, 0x7fff));
    auto threshold = hn::Neg(hn::And(high, hn::Set(di, 1)));
    threshold = hn::IfThenElse(hn::Eq(magnitude, infinity), hn::Set(di, -0x8000), threshold);
    threshold = hn::IfThenElse(hn::Gt(magnitude, infinity), hn::Set(di, 0x7fff), threshold);
    const auto carries = hn::Gt(hn::BitCast(di, hn::Xor(low, hn::Set(d, 0x8000))), threshold);

    const SplitFloats at = parts.from(i);
    hn::StoreU(hn::BitCast(d, hn::Sub(high, hn::VecFromMask(di, carries))), d, &at.rounded->bits);
    hn::StoreU(low, d, at.low);
    std::array<std::uint8_t, 8> bytes;
    hn::StoreMaskBits(di, carries, bytes.data());
    std::memcpy(at.carries, bytes.data(), lanes / 8);
  }
#endif
  split_elements(values + i, parts.from(i), count - i);
}

void join_kernel(SplitFloats parts, float* values, std::size_t count) {
  std::size_t i = head_of(parts, count);
  join_elements(parts, values, i);
#if REGROUP_HAVE_VECTORS
  const Halves d;
  const hn::RebindToUnsigned<Floats> d32;
  constexpr std::size_t lanes = hn::MaxLanes(Halves());
  for (; i + lanes <= count; i += lanes) {
    const SplitFloats at = parts.from(i);
    std::array<std::uint8_t, 8> bytes = {};
    std::memcpy(bytes.data(), at.carries, lanes / 8);
    const auto carries = hn::VecFromMask(d, hn::LoadMaskBits(d, bytes.data()));
    const auto high = hn::Add(hn::LoadU(d, &at.rounded->bits), carries);
    const auto low = hn::LoadU(d, at.low);
    const hn::Half<Halves> half;
    const auto first = hn::Or(hn::ShiftLeft<16>(hn::PromoteTo(d32, hn::LowerHalf(half, high))),
                              hn::PromoteTo(d32, hn::LowerHalf(half, low)));
    const auto second = hn::Or(hn::ShiftLeft<16>(hn::PromoteTo(d32, hn::UpperHalf(half, high))),
                               hn::PromoteTo(d32, hn::UpperHalf(half, low)));
    store_floats(hn::BitCast(Floats(), first), values + i);
    store_floats(hn::BitCast(Floats(), second), values + i + lanes / 2);
  }
#endif
  join_elements(parts.from(i), values + i, count - i);
}

template <class T>
void add_as(const T* terms, float* sums, std::size_t count) {
  std::size_t i = 0;
#if REGROUP_HAVE_VECTORS
  for (const std::size_t lanes = hn::Lanes(Floats()); i + lanes <= count; i += lanes) {
    store_floats(hn::Add(load_floats(sums + i), load_floats(terms + i)), sums + i);
  }
#endif
  for (; i < count; ++i) sums[i] += to_float(terms[i]);
}

template <Term term, class T>
bool add_fixed_elements(const T* terms, std::int64_t* sums, std::size_t count, FixedPoint format) {
  bool all_fit = true;
  for (std::size_t i = 0; i < count; ++i) {
    std::int64_t fixed = 0;
    all_fit &= to_fixed(to_float(terms[i]), format, fixed);
    const std::uint64_t before = term == Term::first ? 0 : static_cast<std::uint64_t>(sums[i]);
    sums[i] = static_cast<std::int64_t>(before + static_cast<std::uint64_t>(fixed));
  }
  return all_fit;
}

template <Term term, class T>
bool add_fixed_as(const T* terms, std::int64_t* sums, std::size_t count, FixedPoint format) {
  bool all_fit = true;
  std::size_t i = 0;
#if REGROUP_HAVE_VECTORS
  // AVX2 cannot convert to int64. But adding 1.5 * 2^52 to a double below 2^51 rounds it to an
  // integer and leaves that in the low bits. With 40 fraction bits this covers terms up to 2,048;
  // a vector with a larger one takes the scalar loop.
  const Doubles d;
  const Integers di;
  const std::size_t lanes = hn::Lanes(d);
  const auto multiplier = hn::Set(d, format.multiplier);
  const auto limit = hn::Set(d, std::min(format.limit, 0x1p51));
  const auto magic = hn::Set(d, 0x1.8p52);
  for (; i + 2 * lanes <= count; i += 2 * lanes) {
    const auto low = hn::Mul(load_doubles(terms + i), multiplier);
    const auto high = hn::Mul(load_doubles(terms + i + lanes), multiplier);
    const auto small = hn::And(hn::Lt(hn::Abs(low), limit), hn::Lt(hn::Abs(high), limit));
    if (HWY_UNLIKELY(!hn::AllTrue(d, small))) {
      all_fit &= add_fixed_elements<term>(terms + i, sums + i, 2 * lanes, format);
      continue;
    }
    auto low_sum = hn::Sub(hn::BitCast(di, hn::Add(low, magic)), hn::BitCast(di, magic));
    auto high_sum = hn::Sub(hn::BitCast(di, hn::Add(high, magic)), hn::BitCast(di, magic));
    if constexpr (term == Term::further) {
      low_sum = hn::Add(low_sum, hn::LoadU(di, sums + i));
      high_sum = hn::Add(high_sum, hn::LoadU(di, sums + i + lanes));
    }
    hn::StoreU(low_sum, di, sums + i);
    hn::StoreU(high_sum, di, sums + i + lanes);
  }
#endif
  return add_fixed_elements<term>(terms + i, sums + i, count - i, format) && all_fit;
}

/// Element i goes to partial sum i mod 16, whatever the width of a vector.
template <class T>
double sum_of_squares(const T* values, std::size_t count) {
  constexpr std::size_t ways = 16;
  std::array<double, ways> partial = {};
  std::size_t i = 0;
#if REGROUP_HAVE_VECTORS
  const Doubles d;
  constexpr std::size_t lanes = hn::MaxLanes(Doubles());
  hn::Vec<Doubles> sums[ways / lanes];
  for (auto& sum : sums) sum = hn::Zero(d);
  for (; i + ways <= count; i += ways) {
#pragma GCC unroll 8
    for (std::size_t k = 0; k < ways / lanes; ++k) {
      const auto value = load_doubles(values + i + k * lanes);
      sums[k] = hn::Add(sums[k], hn::Mul(value, value));
    }
  }
#pragma GCC unroll 8
  for (std::size_t k = 0; k < ways / lanes; ++k) hn::StoreU(sums[k], d, &partial[k * lanes]);
#endif
  for (; i < count; ++i) {
    const auto value = to_double(values[i]);
    partial[i % ways] += value * value;
  }
  for (std::size_t half = ways / 2; half > 0; half /= 2) {
    for (std::size_t k = 0; k < half; ++k) partial[k] += partial[k + half];
  }
  return partial[0];
}

template <class Gradient, class Parameter>
void adamw_as(AdamWFactors factors, const Gradient* gradients, AdamWArrays state,
              Parameter* parameters, std::size_t count) {
  std::size_t i = 0;
#if REGROUP_HAVE_VECTORS
  // ShardedState::update() checksums each run of 8,192 elements before it calls this kernel. With
  // little to compute, the checksum would spend its time waiting for memory. So this kernel, which
  // has much to compute, prefetches the next run.
  constexpr std::size_t next_run = 8192 * sizeof(float);
  const Floats d;
  for (const std::size_t lanes = hn::Lanes(d); i + lanes <= count; i += lanes) {
    for (const float* array : {state.master, state.exp_avg, state.exp_avg_sq}) {
      prefetch<Cache::second>(array + i, next_run);
    }
    const auto g = load_floats(gradients + i) * hn::Set(d, factors.gradient_scale);
    const auto exp_avg = load_floats(state.exp_avg + i);
    const auto m = exp_avg + (g - exp_avg) * hn::Set(d, factors.one_minus_beta1);
    const auto v = load_floats(state.exp_avg_sq + i) * hn::Set(d, factors.beta2) +
                   (g * hn::Set(d, factors.one_minus_beta2)) * g;
    const auto denominator =
        hn::Sqrt(v) * hn::Set(d, factors.correction2) + hn::Set(d, factors.epsilon);
    const auto master = load_floats(state.master + i) * hn::Set(d, factors.decay) -
                        hn::Set(d, factors.step_size) * (m / denominator);
    store_floats(m, state.exp_avg + i);
    store_floats(v, state.exp_avg_sq + i);
    store_floats(master, state.master + i);
    if (parameters != nullptr) store_floats(master, parameters + i);
  }
#endif
  for (; i < count; ++i) {
    adamw_element(factors, to_float(gradients[i]), state.master[i], state.exp_avg[i],
                  state.exp_avg_sq[i]);
    if (parameters != nullptr) assign(parameters[i], state.master[i]);
  }
}

/// Calls `use` with the buffer's data, which must be float or `Other`.
template <class Other, class Void, class Use>
auto as_float_or(BasicBuffer<Void> buffer, Use use) {
  constexpr bool is_const = std::is_const_v<Void>;
  if (buffer.type() == DataType::float32) {
    return use(static_cast<std::conditional_t<is_const, const float, float>*>(buffer.data()));
  }
  auto* data = static_cast<std::conditional_t<is_const, const Other, Other>*>(buffer.data());
  REGROUP_CHECK(buffer.type() == regroup::detail::type_of(data));
  return use(data);
}

/// Calls `use` with the buffer's data, which must have a type in which gradients are summed.
template <class Use>
auto as_sums(ConstBuffer sums, Use use) {
  return sums.type() == DataType::int64 ? as_float_or<std::int64_t>(sums, use)
                                        : as_float_or<BFloat16>(sums, use);
}

void convert_kernel(ConstBuffer from, Buffer to) {
  as_float_or<BFloat16>(from, [&](auto* source) {
    as_float_or<BFloat16>(to, [&](auto* target) { convert_as(source, target, from.count()); });
  });
}

void add_kernel(ConstBuffer terms, float* sums) {
  as_float_or<BFloat16>(terms, [&](auto* data) { add_as(data, sums, terms.count()); });
}

bool add_fixed_kernel(ConstBuffer terms, std::int64_t* sums, Term term, FixedPoint format) {
  return as_float_or<BFloat16>(terms, [&](auto* data) {
    return term == Term::first ? add_fixed_as<Term::first>(data, sums, terms.count(), format)
                               : add_fixed_as<Term::further>(data, sums, terms.count(), format);
  });
}

double squares_kernel(ConstBuffer values) {
  return as_sums(values, [&](auto* data) { return sum_of_squares(data, values.count()); });
}

void adamw_kernel(const AdamWFactors& factors, ConstBuffer gradients, AdamWArrays state,
                  Buffer parameters) {
  as_sums(gradients, [&](auto* source) {
    as_float_or<BFloat16>(parameters, [&](auto* target) {
      adamw_as(factors, source, state, target, gradients.count());
    });
  });
}

}  // namespace
}  // namespace regroup::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regroup::kernels {
namespace {

HWY_EXPORT(convert_kernel);
HWY_EXPORT(split_kernel);
HWY_EXPORT(join_kernel);
HWY_EXPORT(add_kernel);
HWY_EXPORT(add_fixed_kernel);
HWY_EXPORT(squares_kernel);
HWY_EXPORT(adamw_kernel);

}  // namespace

void convert(ConstBuffer from, Buffer to) noexcept {
  REGROUP_CHECK(from.count() == to.count());
  if (from.type() != to.type()) {
    HWY_DYNAMIC_DISPATCH(convert_kernel)(from, to);
  } else if (from.count() != 0) {
    std::memcpy(to.data(), from.data(), from.bytes());
  }
}

void split(ConstBuffer values, SplitFloats parts) noexcept {
  REGROUP_CHECK(values.type() == DataType::float32);
  const auto* floats = static_cast<const float*>(values.data());
  HWY_DYNAMIC_DISPATCH(split_kernel)(floats, parts, values.count());
}

void join(SplitFloats parts, Buffer values) noexcept {
  REGROUP_CHECK(values.type() == DataType::float32);
  HWY_DYNAMIC_DISPATCH(join_kernel)(parts, static_cast<float*>(values.data()), values.count());
}

void accumulate(ConstBuffer terms, float* sums, Term term) noexcept {
  if (term == Term::first) {
    convert(terms, {sums, terms.count()});
  } else {
    HWY_DYNAMIC_DISPATCH(add_kernel)(terms, sums);
  }
}

bool accumulate(ConstBuffer terms, std::int64_t* sums, Term term, FixedPoint format) noexcept {
  return HWY_DYNAMIC_DISPATCH(add_fixed_kernel)(terms, sums, term, format);
}

void add_squares(ConstBuffer values, std::size_t offset, ExactSum& sum) noexcept {
  for (std::size_t done = 0; done < values.count();) {
    const std::size_t count =
        std::min(values.count() - done, norm_block - (offset + done) % norm_block);
    sum.add(HWY_DYNAMIC_DISPATCH(squares_kernel)(values.slice(done, count)));
    done += count;
  }
}

void adamw(const AdamWFactors& factors, ConstBuffer gradients, AdamWArrays state,
           Buffer parameters) noexcept {
  if (parameters.count() == 0) {
    parameters = {nullptr, 0, DataType::float32};
  } else {
    REGROUP_CHECK(parameters.count() == gradients.count());
  }
  HWY_DYNAMIC_DISPATCH(adamw_kernel)(factors, gradients, state, parameters);
}

}  // namespace regroup::kernels
#endif
