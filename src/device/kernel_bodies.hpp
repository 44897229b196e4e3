#pragma once

// The CUDA kernels. Each is a struct of arguments: threads() says how many threads it needs, and
// operator() is the work of one thread, which does nothing if its index is past that number.
// Threads interact only in sum_over_lanes() and add_atomically(). So a host loop over the indices
// gives the same result as a device, and that is how the tests run this code without a GPU.

#include <cstddef>
#include <cstdint>

#include "src/device/checksum_kernel.hpp"
#include "src/device/kernel_support.hpp"
#include "src/kernels/exact_digits.hpp"

#define REGROUP_KERNELS(X) \
  X(Convert)               \
  X(Split)                 \
  X(Join) X(Accumulate) X(AccumulateFixed) X(Squares) X(AdamW) X(Reduce) X(OrderKeys) X(Checksum)

namespace regroup::device {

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

}  // namespace regroup::device
