#pragma once

// The CUDA kernels. Each is a struct of arguments: threads() says how many threads it needs, and
// operator() is the work of one thread, which does nothing if its index is past that number.
// Threads interact only in add_from_warp(). So a host loop over the indices gives the same result
// as a device, and that is how the tests run this code without a GPU.

#include <cstddef>
#include <cstdint>

#include "regroup/buffer.hpp"
#include "src/kernels/elements.hpp"

#define REGROUP_KERNELS(X) \
  X(Convert)               \
  X(Split) X(Join) X(Accumulate) X(AccumulateFixed) X(Squares) X(AdamW) X(Reduce) X(Checksum)

namespace regroup::device {

inline constexpr unsigned block_threads = 256;

REGROUP_ELEMENTWISE std::size_t divide_up(std::size_t count, std::size_t unit) {
  return (count + unit - 1) / unit;
}

REGROUP_ELEMENTWISE std::size_t smaller(std::size_t a, std::size_t b) { return a < b ? a : b; }

/// Adds each thread's `term` to `sum`. All 32 threads of a warp must call it together, with the
/// same `sum`.
REGROUP_ELEMENTWISE void add_from_warp(std::uint64_t& sum, std::uint64_t term) {
#ifdef __CUDA_ARCH__
  for (int distance = 16; distance > 0; distance /= 2) {
    term += __shfl_down_sync(0xffffffff, term, distance);
  }
  if (threadIdx.x % 32 == 0) atomicAdd(reinterpret_cast<unsigned long long*>(&sum), term);
#else
  sum += term;
#endif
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

struct Convert {
  const void* from;
  DataType from_type;
  void* to;
  DataType to_type;
  std::size_t count;

  REGROUP_ELEMENTWISE std::size_t threads() const { return divide_up(count, Floats::size); }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    const std::size_t first = thread * Floats::size;
    const std::size_t left = count - first;
    store_floats(load_floats<BFloat16>(from, from_type, first, left), to, to_type, first, left);
  }
};

/// Each thread splits the up to eight values whose carries share a byte.
struct Split {
  const float* values;
  kernels::SplitFloats parts;
  std::size_t count;

  REGROUP_ELEMENTWISE std::size_t threads() const {
    return count == 0 ? 0 : divide_up(parts.first_bit + count, 8);
  }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    const std::size_t begin = thread == 0 ? 0 : thread * 8 - parts.first_bit;
    const std::size_t end = smaller((thread + 1) * 8 - parts.first_bit, count);
    unsigned carries = end - begin == 8 ? 0 : parts.carries[thread];
    for (std::size_t first = begin; first < end; first += Floats::size) {
      const std::size_t left = end - first;
      const kernels::SplitFloats at = parts.from(first);
      const Floats floats = Floats::load(values + first, left);
      Quad<BFloat16> rounded;
      Quad<std::uint16_t> low;
      for (std::size_t i = 0; i < Floats::size; ++i) {
        const bool carry = kernels::split_element(floats.at[i], rounded.at[i], low.at[i]);
        const unsigned bit = i < left ? 1U << (at.first_bit + i) : 0;
        carries = carry ? carries | bit : carries & ~bit;
      }
      rounded.store(at.rounded, left);
      low.store(at.low, left);
    }
    parts.carries[thread] = static_cast<std::uint8_t>(carries);
  }
};

struct Join {
  kernels::SplitFloats parts;
  float* values;
  std::size_t count;

  REGROUP_ELEMENTWISE std::size_t threads() const { return divide_up(count, Floats::size); }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    const std::size_t first = thread * Floats::size;
    const std::size_t left = count - first;
    const kernels::SplitFloats at = parts.from(first);
    const auto rounded = Quad<BFloat16>::load(at.rounded, left);
    const auto low = Quad<std::uint16_t>::load(at.low, left);
    unsigned carries = at.carries[0];
    if (at.first_bit + smaller(left, Floats::size) > 8) carries |= unsigned{at.carries[1]} << 8;
    Floats floats;
    for (std::size_t i = 0; i < Floats::size; ++i) {
      const bool carry = (carries >> (at.first_bit + i) & 1) != 0;
      floats.at[i] = kernels::join_element(rounded.at[i], low.at[i], carry);
    }
    floats.store(values + first, left);
  }
};

struct Accumulate {
  const void* terms;
  DataType type;
  float* sums;
  std::size_t count;

  REGROUP_ELEMENTWISE std::size_t threads() const { return divide_up(count, Floats::size); }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    const std::size_t first = thread * Floats::size;
    const std::size_t left = count - first;
    const Floats added = load_floats<BFloat16>(terms, type, first, left);
    Floats quad = Floats::load(sums + first, left);
    for (std::size_t i = 0; i < Floats::size; ++i) quad.at[i] += added.at[i];
    quad.store(sums + first, left);
  }
};

struct AccumulateFixed {
  const void* terms;
  DataType type;
  std::int64_t* sums;
  std::size_t count;
  bool overwrite;
  kernels::FixedPoint format;
  std::int32_t* overflow;  ///< Set to 1 if a term does not fit, and otherwise left alone.

  REGROUP_ELEMENTWISE std::size_t threads() const { return divide_up(count, Floats::size); }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    const std::size_t first = thread * Floats::size;
    const std::size_t left = count - first;
    const Floats added = load_floats<BFloat16>(terms, type, first, left);
    auto quad = Quad<std::int64_t>::load(sums + first, overwrite ? 0 : left);
    for (std::size_t i = 0; i < Floats::size; ++i) {
      std::int64_t fixed = 0;
      if (!kernels::to_fixed(added.at[i], format, fixed) && i < left) *overflow = 1;
      quad.at[i] = kernels::combine_terms<ReduceOp::sum>(quad.at[i], fixed);
    }
    quad.store(sums + first, left);
  }
};

/// Each thread sums the squares of one block, in the same order as the host's kernel.
struct Squares {
  const void* values;
  DataType type;
  std::size_t count;
  std::size_t skipped;  ///< How many elements into their first block the values begin.
  std::size_t block;
  double* sums;

  REGROUP_ELEMENTWISE std::size_t threads() const {
    return count == 0 ? 0 : divide_up(skipped + count, block);
  }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    constexpr std::size_t ways = 16;
    const std::size_t begin = thread == 0 ? 0 : thread * block - skipped;
    const std::size_t end = smaller((thread + 1) * block - skipped, count);
    double partial[ways] = {};
    as_sums(values, type, [&](const auto* data) {
      for (std::size_t i = begin; i < end; i += ways) {
        for (std::size_t k = 0; k < ways; ++k) {
          const double value = i + k < end ? kernels::to_double(data[i + k]) : 0;
          partial[k] += value * value;
        }
      }
    });
    for (std::size_t half = ways / 2; half > 0; half /= 2) {
      for (std::size_t k = 0; k < half; ++k) partial[k] += partial[k + half];
    }
    sums[thread] = partial[0];
  }
};

struct AdamW {
  kernels::AdamWFactors factors;
  const void* gradients;
  DataType gradient_type;
  float* master;
  float* exp_avg;
  float* exp_avg_sq;
  void* parameters;  ///< May be null.
  DataType parameter_type;
  std::size_t count;

  REGROUP_ELEMENTWISE std::size_t threads() const { return divide_up(count, Floats::size); }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    const std::size_t first = thread * Floats::size;
    const std::size_t left = count - first;
    const Floats g = gradient_type == DataType::int64
                         ? load_floats<std::int64_t>(gradients, gradient_type, first, left)
                         : load_floats<BFloat16>(gradients, gradient_type, first, left);
    Floats w = Floats::load(master + first, left);
    Floats m = Floats::load(exp_avg + first, left);
    Floats v = Floats::load(exp_avg_sq + first, left);
    for (std::size_t i = 0; i < Floats::size; ++i) {
      kernels::adamw_element(factors, g.at[i], w.at[i], m.at[i], v.at[i]);
    }
    w.store(master + first, left);
    m.store(exp_avg + first, left);
    v.store(exp_avg_sq + first, left);
    if (parameters != nullptr) store_floats(w, parameters, parameter_type, first, left);
  }
};

/// Combines two or more arrays of a floating-point type, which lie back to back, in their order.
struct Reduce {
  const void* terms;
  std::size_t arrays;
  void* output;
  std::size_t count;
  DataType type;
  ReduceOp op;

  REGROUP_ELEMENTWISE std::size_t threads() const { return count; }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    switch (type) {
      case DataType::float64: return reduce<double>(thread);
      case DataType::float16: return reduce<Float16>(thread);
      case DataType::bfloat16: return reduce<BFloat16>(thread);
      default: return reduce<float>(thread);
    }
  }

  template <class T>
  REGROUP_ELEMENTWISE void reduce(std::size_t i) const {
    switch (op) {
      case ReduceOp::sum: return reduce<T, ReduceOp::sum>(i);
      case ReduceOp::prod: return reduce<T, ReduceOp::prod>(i);
      case ReduceOp::min: return reduce<T, ReduceOp::min>(i);
      case ReduceOp::max: return reduce<T, ReduceOp::max>(i);
      case ReduceOp::avg: return reduce<T, ReduceOp::avg>(i);
    }
  }

  template <class T, ReduceOp Op>
  REGROUP_ELEMENTWISE void reduce(std::size_t i) const {
    const auto term = [&](std::size_t array) {
      const T value = static_cast<const T*>(terms)[array * count + i];
      if constexpr (sizeof(T) == sizeof(double)) {
        return value;
      } else {
        return kernels::to_float(value);
      }
    };
    auto value = term(0);
    for (std::size_t k = 1; k < arrays; ++k) value = kernels::combine_terms<Op>(value, term(k));
    kernels::assign(static_cast<T*>(output)[i], kernels::finish_terms<Op>(value, arrays));
  }
};

/// A block's checksum is the sum of its 8-byte words, each mixed with its position by a bijection.
/// So a change within one word always shows, and the order of the additions does not matter.
struct Checksum {
  static constexpr std::size_t word_bytes = 8;
  static constexpr std::size_t tile_bytes = 8 * word_bytes * block_threads;

  const unsigned char* data;
  std::size_t bytes;
  std::size_t first_bytes;
  std::size_t block_bytes;
  std::size_t blocks;
  std::uint64_t* sums;  ///< One for each block. The caller zeroes them.

  REGROUP_ELEMENTWISE std::size_t tiles_per_block() const {
    return divide_up(smaller(first_bytes > block_bytes ? first_bytes : block_bytes, bytes),
                     tile_bytes);
  }

  REGROUP_ELEMENTWISE std::size_t threads() const {
    return blocks * tiles_per_block() * block_threads;
  }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    const std::size_t tile = thread / block_threads;
    const std::size_t block = tile / tiles_per_block();
    const std::size_t begin = block == 0 ? 0 : first_bytes + (block - 1) * block_bytes;
    const std::size_t size = smaller(first_bytes + block * block_bytes, bytes) - begin;
    const std::size_t start = (tile - block * tiles_per_block()) * tile_bytes;
    const std::size_t end = smaller(start + tile_bytes, size);
    std::uint64_t sum = 0;
    for (std::size_t at = start + thread % block_threads * word_bytes; at < end;
         at += block_threads * word_bytes) {
      sum += mix(load(data + begin + at, size - at) + (at + 1) * 0x9e3779b97f4a7c15);
    }
    add_from_warp(sums[block], sum);
  }

  static REGROUP_ELEMENTWISE std::uint64_t load(const unsigned char* from, std::size_t left) {
    if (left >= word_bytes && reinterpret_cast<std::uintptr_t>(from) % 4 == 0) {
      const auto* halves = reinterpret_cast<const std::uint32_t*>(from);
      return std::uint64_t{halves[1]} << 32 | halves[0];
    }
    std::uint64_t word = 0;
    for (std::size_t i = 0; i < smaller(left, word_bytes); ++i) {
      word |= std::uint64_t{from[i]} << 8 * i;
    }
    return word;
  }

  /// SplitMix64's finalizer.
  static REGROUP_ELEMENTWISE std::uint64_t mix(std::uint64_t word) {
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
  }
};

}  // namespace regroup::device
