#pragma once

// The CUDA kernels. Each is a struct of arguments: threads() says how many threads it needs, and
// operator() is the work of one thread, which does nothing if its index is past that number.
// Threads interact only in sum_over_lanes() and add_atomically(). So a host loop over the indices
// gives the same result as a device, and that is how the tests run this code without a GPU.

#include <cstddef>
#include <cstdint>

#include "regroup/buffer.hpp"
#include "src/kernels/elements.hpp"
#include "src/kernels/exact_digits.hpp"

#define REGROUP_KERNELS(X) \
  X(Convert)               \
  X(Split)                 \
  X(Join) X(Accumulate) X(AccumulateFixed) X(Squares) X(AdamW) X(Reduce) X(OrderKeys) X(Checksum)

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

/// Sixteen threads sum the squares of one block, in the same order as the host's kernel, and add
/// the result to an exact sum.
struct Squares {
  static constexpr unsigned lanes = 16;
  /// Blocks take turns among this many exact sums, so that their atomic additions seldom collide.
  static constexpr std::size_t rows = 32;

  struct Array {
    const void* values;
    DataType type;
    std::size_t count;
    std::size_t skipped;  ///< How many elements into their first block the values begin.
    std::size_t first_block;
    std::int64_t* words;  ///< Those of `rows` exact sums, back to back.
  };

  const Array* arrays;
  std::size_t array_count;
  std::size_t blocks;
  std::size_t block_length;

  REGROUP_ELEMENTWISE std::size_t threads() const { return blocks * lanes; }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    const std::size_t block = thread / lanes;
    const Array array = array_of(arrays, array_count, block);
    const std::size_t index = block - array.first_block;
    const std::size_t begin = index == 0 ? 0 : index * block_length - array.skipped;
    const std::size_t end = smaller((index + 1) * block_length - array.skipped, array.count);
    const double sum = sum_over_lanes<lanes>(thread % lanes, [&](unsigned lane) {
      double partial = 0;
      as_sums(array.values, array.type,
              [&](const auto* data) { partial = share_of(data + begin, end - begin, lane); });
      return partial;
    });
    if (thread % lanes != 0) return;
    std::int64_t* const words = array.words + block % rows * kernels::exact::word_count;
    kernels::exact::add_term(sum, [&](std::size_t word, std::int64_t amount) {
      if (amount != 0) add_atomically(words[word], amount);
    });
  }

  /// The squares of one lane's elements. The sum must keep its order, so a lane gets no wide load.
  /// Instead it starts several narrow ones before it waits for the first.
  template <class T>
  static REGROUP_ELEMENTWISE double share_of(const T* block, std::size_t count, unsigned lane) {
    constexpr std::size_t at_once = 8;
    const auto square = [](T element) {
      const double value = kernels::to_double(element);
      return value * value;
    };
    double sum = 0;
    std::size_t at = lane;
    for (; at + (at_once - 1) * lanes < count; at += at_once * lanes) {
      T loaded[at_once];
      for (std::size_t i = 0; i < at_once; ++i) loaded[i] = block[at + i * lanes];
      for (const T element : loaded) sum += square(element);
    }
    for (; at < count; at += lanes) sum += square(block[at]);
    return sum;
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

/// Maps floating-point values to integer keys of the same order, or back. A NaN gets the key that
/// wins `op`, which is min or max. Keys are int64 for float64, and otherwise int32.
struct OrderKeys {
  void* values;
  DataType type;
  void* keys;
  std::size_t count;
  ReduceOp op;
  bool writes_keys;

  REGROUP_ELEMENTWISE std::size_t threads() const { return count; }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    switch (type) {
      case DataType::float64: return map<std::int64_t, std::int64_t>(thread, 0x7ff0000000000000);
      case DataType::float16: return map<std::int16_t, std::int32_t>(thread, 0x7c00);
      case DataType::bfloat16: return map<std::int16_t, std::int32_t>(thread, 0x7f80);
      default: return map<std::int32_t, std::int32_t>(thread, 0x7f800000);
    }
  }

  template <class Bits, class Key>
  REGROUP_ELEMENTWISE void map(std::size_t i, Key infinity) const {
    const auto magnitude = static_cast<Key>(~std::uint64_t{0} >> (65 - 8 * sizeof(Bits)));
    const Key nan_key = op == ReduceOp::max ? magnitude : ~magnitude;
    const auto flip = [&](Key word) { return word < 0 ? word ^ magnitude : word; };
    Bits& bits = static_cast<Bits*>(values)[i];
    Key& key = static_cast<Key*>(keys)[i];
    if (writes_keys) {
      key = (bits & magnitude) > infinity ? nan_key : flip(bits);
    } else {
      bits = static_cast<Bits>(key == nan_key ? infinity | infinity >> 1 : flip(key));
    }
  }
};

/// An array whose blocks get a checksum each. The first block has `first_bytes`, the last has what
/// is left, and the others have `block_bytes`.
struct ChecksumArray {
  const unsigned char* data = nullptr;
  std::size_t bytes = 0;
  std::size_t first_bytes = 0;
  std::size_t block_bytes = 0;
  std::uint64_t* sums = nullptr;  ///< One for each block.
  /// Null, or one word for each block. A comparison sets the word of a block that differs, and such
  /// a block is then given a wrong checksum. So rewriting a damaged block does not hide the damage.
  std::uint64_t* marks = nullptr;
  std::size_t first_block = 0;

  REGROUP_ELEMENTWISE std::size_t blocks() const {
    return bytes == 0 ? 0 : 1 + divide_up(bytes - smaller(first_bytes, bytes), block_bytes);
  }

  bool operator==(const ChecksumArray&) const = default;
};

/// A block's checksum is the sum of its 8-byte words, each mixed with its position by a bijection.
/// So a change within one word always shows, and the order of the additions does not matter. One
/// warp does one block.
struct Checksum {
  static constexpr unsigned lanes = 32;
  static constexpr std::size_t word_bytes = 8;

  struct alignas(2 * word_bytes) TwoWords {
    std::uint64_t low;
    std::uint64_t high;
  };

  const ChecksumArray* arrays;
  std::size_t array_count;
  std::size_t blocks;
  /// If null, the checksums are stored. Otherwise they are compared, and a difference sets this.
  std::int32_t* differs;

  REGROUP_ELEMENTWISE std::size_t threads() const { return blocks * lanes; }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    const ChecksumArray array = array_of(arrays, array_count, thread / lanes);
    const std::size_t index = thread / lanes - array.first_block;
    const std::size_t begin = index == 0 ? 0 : array.first_bytes + (index - 1) * array.block_bytes;
    const std::size_t end = smaller(array.first_bytes + index * array.block_bytes, array.bytes);
    const std::uint64_t sum = sum_over_lanes<lanes>(thread % lanes, [&](unsigned lane) {
      return share_of(lane, array.data + begin, end - begin);
    });
    if (thread % lanes != 0) return;
    if (differs == nullptr) {
      array.sums[index] = array.marks != nullptr && array.marks[index] != 0 ? ~sum : sum;
    } else if (array.sums[index] != sum) {
      raise_flag(differs);
      if (array.marks != nullptr) array.marks[index] = 1;
    }
  }

  static REGROUP_ELEMENTWISE std::uint64_t share_of(unsigned lane, const unsigned char* block,
                                                    std::size_t size) {
    const auto term = [](std::uint64_t word, std::size_t at) {
      return mix(word + (at + 1) * 0x9e3779b97f4a7c15);
    };
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(block) % sizeof(TwoWords) == 0;
    const std::size_t wide = is_aligned ? size - size % sizeof(TwoWords) : 0;
    std::uint64_t sum = 0;
    REGROUP_UNROLL
    for (std::size_t at = lane * sizeof(TwoWords); at < wide; at += lanes * sizeof(TwoWords)) {
      const TwoWords words = *reinterpret_cast<const TwoWords*>(block + at);
      sum += term(words.low, at) + term(words.high, at + word_bytes);
    }
    for (std::size_t at = wide + lane * word_bytes; at < size; at += lanes * word_bytes) {
      sum += term(load(block + at, size - at), at);
    }
    return sum;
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
