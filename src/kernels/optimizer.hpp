#pragma once

// The optimizer's kernels for host memory. On every processor they give the same bits as the scalar
// functions of "src/kernels/elements.hpp". An array that is passed as a pointer has as many
// elements as the buffer beside it. Arrays may not overlap.

#include <cstddef>
#include <cstdint>

#include "regroup/buffer.hpp"
#include "src/kernels/elements.hpp"
#include "src/kernels/exact_sum.hpp"

namespace regroup::kernels {

/// Copies `from` to `to`. If their types differ, they must be float32 and bfloat16.
void convert(ConstBuffer from, Buffer to) noexcept;

/// Convert between float32 `values` and their split form, without loss. split() keeps the bits that
/// neighbouring elements have in the first and last byte of carries.
void split(ConstBuffer values, SplitFloats parts) noexcept;
void join(SplitFloats parts, Buffer values) noexcept;

/// The first term of a sum overwrites what is there, which saves zeroing it.
enum class Term : bool { first, further };

/// Adds float32 or bfloat16 terms.
void accumulate(ConstBuffer terms, float* sums, Term term) noexcept;

/// Adds float32 or bfloat16 terms as fixed point. The sums wrap around. A term that does not fit
/// `format` counts as 0, and makes the result false.
[[nodiscard]] bool accumulate(ConstBuffer terms, std::int64_t* sums, Term term,
                              FixedPoint format) noexcept;

/// Squares are summed in a fixed order within each block of this many elements. The blocks' sums
/// are then added exactly.
inline constexpr std::size_t norm_block = 1024;

/// Adds the squares of float32, bfloat16 or int64 `values`, which begin at `offset` in some larger
/// array. Cutting them into several calls at multiples of norm_block in that array changes no bit.
/// The sum stays finite if and only if all values are finite.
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
