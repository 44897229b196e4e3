// A vector loop, compiled for each instruction set, reduces as many leading elements as it can, and
// one scalar loop does the rest with the same arithmetic. Which NaN an instruction returns depends
// on the processor and on how the compiler ordered its operands, so both loops replace every NaN by
// the same one.

#include "src/kernels/reduce.hpp"

#include <array>
#include <bit>
#include <cstring>

#include "src/kernels/dispatch.hpp"
#include "src/kernels/elements.hpp"
#include "src/kernels/highway_config.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "src/kernels/reduce.cpp"
#include <hwy/foreach_target.h>

#include "src/kernels/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace regroup::kernels::HWY_NAMESPACE {
namespace {

#if REGROUP_HAVE_VECTORS

template <ReduceOp op, class V>
HWY_INLINE V combine(V a, V b) {
  if constexpr (op == ReduceOp::sum || op == ReduceOp::avg) {
    return hn::Add(a, b);
  } else if constexpr (op == ReduceOp::prod) {
    return hn::Mul(a, b);
  } else if constexpr (std::is_integral_v<hn::TFromV<V>>) {
    return op == ReduceOp::min ? hn::Min(a, b) : hn::Max(a, b);
  } else {
    const auto better = op == ReduceOp::min ? hn::Lt(b, a) : hn::Lt(a, b);
    return hn::IfThenElse(hn::Or(better, hn::IsNaN(b)), b, a);
  }
}

template <ReduceOp op, class D>
HWY_INLINE hn::Vec<D> finish(D d, hn::Vec<D> values, std::size_t terms) {
  if constexpr (std::is_integral_v<hn::TFromD<D>>) {
    return values;
  } else if constexpr (op == ReduceOp::avg) {
    return canonical_nans(d, hn::Div(values, hn::Set(d, static_cast<hn::TFromD<D>>(terms))));
  } else {
    return canonical_nans(d, values);
  }
}

/// The vector loop. run() returns how many leading elements it has reduced.
template <class T>
struct Body {
  template <ReduceOp op>
  static std::size_t run(std::span<const void* const> terms, void* output, std::size_t count) {
    // Processors have no vector instructions for integer division, nor for most integer products.
    if constexpr (std::is_integral_v<T> &&
                  (op == ReduceOp::avg || (op == ReduceOp::prod && sizeof(T) != 4))) {
      return 0;
    } else {
      const hn::ScalableTag<Computed<T>> d;
      const std::size_t lanes = hn::Lanes(d);
      const T* const first = static_cast<const T*>(terms[0]);
      const T* const second = static_cast<const T*>(terms[1]);
      T* const out = static_cast<T*>(output);
      std::size_t i = 0;
      for (; i + 2 * lanes <= count; i += 2 * lanes) {
        auto low = combine<op>(load(d, first + i), load(d, second + i));
        auto high = combine<op>(load(d, first + i + lanes), load(d, second + i + lanes));
        for (const void* term : terms.subspan(2)) {
          low = combine<op>(low, load(d, static_cast<const T*>(term) + i));
          high = combine<op>(high, load(d, static_cast<const T*>(term) + i + lanes));
        }
        store(d, finish<op>(d, low, terms.size()), out + i);
        store(d, finish<op>(d, high, terms.size()), out + i + lanes);
      }
      return i;
    }
  }
};

#else

template <class T>
struct Body {
  template <ReduceOp op>
  static std::size_t run(std::span<const void* const> /*terms*/, void* /*output*/,
                         std::size_t /*count*/) {
    return 0;
  }
};

#endif

std::size_t reduce_body(std::span<const void* const> terms, void* output, std::size_t count,
                        DataType type, ReduceOp op) {
  return dispatch<Body>(type, op, terms, output, count);
}

}  // namespace
}  // namespace regroup::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regroup::kernels {
namespace {

HWY_EXPORT(reduce_body);

/// The scalar loop, for the elements from `begin` up to `end`.
template <class T>
struct Tail {
  static Computed<T> element(const void* term, std::size_t i) {
    std::array<std::byte, sizeof(T)> bytes;
    std::memcpy(bytes.data(), static_cast<const std::byte*>(term) + i * sizeof(T), sizeof(T));
    return static_cast<Computed<T>>(std::bit_cast<T>(bytes));
  }

  template <ReduceOp op>
  static void run(std::span<const void* const> terms, void* output, std::size_t begin,
                  std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      auto value = element(terms[0], i);
      for (const void* term : terms.subspan(1)) value = combine_terms<op>(value, element(term, i));
      static_cast<T*>(output)[i] = static_cast<T>(finish_terms<op>(value, terms.size()));
    }
  }
};

}  // namespace

void reduce(std::span<const void* const> terms, void* output, std::size_t count, DataType type,
            ReduceOp op) noexcept {
  if (count == 0) return;
  if (terms.size() == 1) {
    if (output != terms[0]) std::memcpy(output, terms[0], count * size_of(type));
    return;
  }
  const std::size_t done = HWY_DYNAMIC_DISPATCH(reduce_body)(terms, output, count, type, op);
  if (done < count) dispatch<Tail>(type, op, terms, output, done, count);
}

}  // namespace regroup::kernels
#endif
