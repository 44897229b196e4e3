#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "regroup/buffer.hpp"
#include "src/kernels/optimizer.hpp"

// The passes of "kernels/optimizer.hpp" and "kernels/reduce.hpp" over device memory, with the same
// bits but for a NaN's payload. Each goes on the stream of its first buffer, and does not wait
// unless it says so. They throw as those of "device/memory.hpp" do.
namespace regroup::device {

void zero(Buffer values);

/// Copies within the device. Types may differ only as float32 and bfloat16.
void convert(ConstBuffer from, Buffer to);

void split(ConstBuffer values, kernels::SplitFloats parts);
void join(kernels::SplitFloats parts, Buffer values);

void accumulate(ConstBuffer terms, float* sums, kernels::Term term);

/// Sets `*misfit`, which is on the device, to 1 if a term did not fit.
void accumulate(ConstBuffer terms, std::int64_t* sums, kernels::Term term,
                kernels::FixedPoint format, std::int32_t* misfit);

/// The arguments of one kernels::add_squares().
struct Squared {
  ConstBuffer values;
  std::size_t offset = 0;
  kernels::ExactSum* sum = nullptr;
};

/// Complete on return. The parts share a stream, and one wait for it.
void add_squares(std::span<const Squared> parts);

void adamw(const kernels::AdamWFactors& factors, ConstBuffer gradients, kernels::AdamWArrays state,
           Buffer parameters);

/// Combines the two or more floating-point arrays, each as long as `output`, that make up `terms`.
void reduce(ConstBuffer terms, Buffer output, ReduceOp op);

}  // namespace regroup::device
