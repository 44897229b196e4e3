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

}  // namespace regroup::device
