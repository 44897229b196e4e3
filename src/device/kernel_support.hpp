#pragma once

// What the kernels of "src/device/kernel_bodies.hpp" are made of: the ways in which threads
// interact, and wide loads and stores. All of it runs on the host too.

#include <cstddef>
#include <cstdint>

#include "regroup/buffer.hpp"
#include "src/kernels/elements.hpp"

// Unrolling lets a thread have several loads under way at once.
#ifdef __CUDA_ARCH__
#define REGROUP_UNROLL _Pragma("unroll 8")
#else
#define REGROUP_UNROLL
#endif

namespace regroup::device {

inline constexpr unsigned block_threads = 256;

REGROUP_ELEMENTWISE std::size_t divide_up(std::size_t count, std::size_t unit) {
  return (count + unit - 1) / unit;
}

REGROUP_ELEMENTWISE std::size_t smaller(std::size_t a, std::size_t b) { return a < b ? a : b; }

/// Returns the sum of term(0) to term(lanes - 1) to lane 0, adding the upper half to the lower
/// until one is left. `lanes` consecutive threads must call it together, and each computes its own
/// term.
template <unsigned lanes, class Term>
REGROUP_ELEMENTWISE auto sum_over_lanes(unsigned lane, Term term) {
  static_assert(lanes == 16 || lanes == 32);
#ifdef __CUDA_ARCH__
  const unsigned mask = lanes == 32 ? 0xffffffffU : 0xffffU << (threadIdx.x & 16);
  auto sum = term(lane);
  for (unsigned half = lanes / 2; half > 0; half /= 2) {
    sum += __shfl_down_sync(mask, sum, half, lanes);
  }
  return sum;
#else
  decltype(term(lane)) sums[lanes] = {};
  if (lane != 0) return sums[0];
  for (unsigned k = 0; k < lanes; ++k) sums[k] = term(k);
  for (unsigned half = lanes / 2; half > 0; half /= 2) {
    for (unsigned k = 0; k < half; ++k) sums[k] += sums[k + half];
  }
  return sums[0];
#endif
}

REGROUP_ELEMENTWISE void add_atomically(std::int64_t& sum, std::int64_t term) {
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<unsigned long long*>(&sum), static_cast<unsigned long long>(term));
#else
  sum += term;
#endif
}

/// Sets a flag in pinned memory, which the host may be reading.
REGROUP_ELEMENTWISE void raise_flag(
    std::int32_t* flag) {  // NOLINT(readability-non-const-parameter)
#ifdef __CUDA_ARCH__
  *static_cast<volatile std::int32_t*>(flag) = 1;
#else
  __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
#endif
}

/// One launch can cover many arrays. Their blocks are numbered through, and a table has each
/// array's `first_block`, in ascending order. This finds the array that has `block`.
template <class Array>
REGROUP_ELEMENTWISE Array array_of(const Array* table, std::size_t count, std::size_t block) {
  while (count > 1) {
    const std::size_t half = count / 2;
    if (table[half].first_block <= block) table += half;
    count -= half;
  }
  return *table;
}

/// Calls `use` with `data` as floats if `type` says so, else as `Other`s.
template <class Other, class Use>
REGROUP_ELEMENTWISE void as_float_or(const void* data, DataType type, Use use) {
  void* const writable = const_cast<void*>(data);
  if (type == DataType::float32) {
    use(static_cast<float*>(writable));
  } else {
    use(static_cast<Other*>(writable));
  }
}

/// Calls `use` with `data` as one of the types in which gradients are summed.
template <class Use>
REGROUP_ELEMENTWISE void as_sums(const void* data, DataType type, Use use) {
  if (type == DataType::int64) {
    use(static_cast<const std::int64_t*>(data));
  } else {
    as_float_or<BFloat16>(data, type, use);
  }
}

/// The four elements that one thread works on. A device reaches its bandwidth only with wide
/// accesses, so all four move in one access if they all exist and are aligned.
template <class T>
struct alignas(4 * sizeof(T)) Quad {
  static constexpr std::size_t size = 4;

  static REGROUP_ELEMENTWISE bool is_wide(const T* at, std::size_t left) {
    return left >= size && reinterpret_cast<std::uintptr_t>(at) % sizeof(Quad) == 0;
  }

  /// Reads four elements or, if the array has only `left` more, that many followed by zeros.
  static REGROUP_ELEMENTWISE Quad load(const T* from, std::size_t left) {
    if (is_wide(from, left)) return *reinterpret_cast<const Quad*>(from);
    Quad quad = {};
    for (std::size_t i = 0; i < size; ++i) {
      if (i < left) quad.at[i] = from[i];
    }
    return quad;
  }

  REGROUP_ELEMENTWISE void store(T* to, std::size_t left) const {
    if (is_wide(to, left)) {
      *reinterpret_cast<Quad*>(to) = *this;
      return;
    }
    for (std::size_t i = 0; i < size; ++i) {
      if (i < left) to[i] = at[i];
    }
  }

  T at[size];
};

using Floats = Quad<float>;

template <class Other>
REGROUP_ELEMENTWISE Floats load_floats(const void* data, DataType type, std::size_t first,
                                       std::size_t left) {
  Floats floats;
  as_float_or<Other>(data, type, [&]<class T>(T* from) {
    const auto quad = Quad<T>::load(from + first, left);
    for (std::size_t i = 0; i < Floats::size; ++i) floats.at[i] = kernels::to_float(quad.at[i]);
  });
  return floats;
}

REGROUP_ELEMENTWISE void store_floats(const Floats& floats, void* data, DataType type,
                                      std::size_t first, std::size_t left) {
  as_float_or<BFloat16>(data, type, [&]<class T>(T* to) {
    Quad<T> quad;
    for (std::size_t i = 0; i < Floats::size; ++i) kernels::assign(quad.at[i], floats.at[i]);
    quad.store(to + first, left);
  });
}

}  // namespace regroup::device
