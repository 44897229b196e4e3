#pragma once

#include "regroup/buffer.hpp"

// The CUDA kernels for code that is specific to CUDA, such as the NCCL back end. Other code uses
// "src/device/device.hpp". Each function puts work on the stream of its first buffer and does not
// wait. They throw as the functions of "src/device/memory.hpp" do.
namespace regroup::device {

void zero(Buffer values);

/// Copies within the device. If the types differ, they must be float32 and bfloat16.
void convert(ConstBuffer from, Buffer to);

/// Combines two or more floating-point arrays, which lie back to back in `terms` and are each as
/// long as `output`. The bits are those of kernels::reduce(), except in the payload of a NaN.
void reduce(ConstBuffer terms, Buffer output, ReduceOp op);

constexpr DataType order_key_type(DataType values) noexcept {
  return values == DataType::float64 ? DataType::int64 : DataType::int32;
}

/// These map floating-point values to integers of the same order, and back. -0 is less than +0, and
/// a NaN wins `op`, which is min or max.
void to_order_keys(ConstBuffer values, Buffer keys, ReduceOp op);
void from_order_keys(ConstBuffer keys, Buffer values, ReduceOp op);

}  // namespace regroup::device
