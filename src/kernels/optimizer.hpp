#pragma once

// The optimizer's passes over memory. Each gives the bits of "kernels/elements.hpp" on every
// processor. Arrays have as many elements as the buffer that is read, and may not overlap.

#include <cstddef>
#include <cstdint>

#include "regroup/buffer.hpp"
#include "src/kernels/elements.hpp"
#include "src/kernels/exact_sum.hpp"

namespace regroup::kernels {

/// Copies between float32 and bfloat16, in any pairing.
void convert(ConstBuffer from, Buffer to) noexcept;

/// Between float32 `values` and their split form, without loss. Other carries in the first and last
/// byte stay as they are.
void split(ConstBuffer values, SplitFloats parts) noexcept;
void join(SplitFloats parts, Buffer values) noexcept;

/// The first term of a sum overwrites what is there, which saves zeroing it.
enum class Term : bool { first, further };

/// Adds float32 or bfloat16 terms.
void accumulate(ConstBuffer terms, float* sums, Term term) noexcept;

/// Adds them as fixed point; sums wrap. Returns false if one did not fit, and counts that one as 0.
[[nodiscard]] bool accumulate(ConstBuffer terms, std::int64_t* sums, Term term,
                              FixedPoint format) noexcept;

/// Squares are summed in a fixed order within blocks of this many elements, and exactly beyond.
inline constexpr std::size_t norm_block = 1024;

/// Adds the squares of float32, bfloat16 or int64 `values`, which begin at `offset` in some larger
/// array. Cutting them into several calls at multiples of norm_block in that array changes no bit.
/// The sum stays finite exactly if all values are.
void add_squares(ConstBuffer values, std::size_t offset, ExactSum& sum) noexcept;

struct AdamWArrays {
  float* master = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
};

/// Updates `state` from float32, bfloat16 or int64 gradients. Unless `parameters` is empty, also
/// writes the new master weights there, as float32 or bfloat16.
void adamw(const AdamWFactors& factors, ConstBuffer gradients, AdamWArrays state,
           Buffer parameters) noexcept;

}  // namespace regroup::kernels
