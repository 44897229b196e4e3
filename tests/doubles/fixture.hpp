#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <mutex>
#include <vector>

#include "regroup/cuda.hpp"
#include "src/base/shared_library.hpp"
#include "src/device/cuda_library.hpp"
#include "src/device/runtime.hpp"
#include "tests/doubles/counts.hpp"
#include "tests/unit/collective/cluster.hpp"

namespace regroup::test {

using Floats = std::vector<float>;

/// For tests whose members are threads of this process, on the doubles.
class DeviceOperations : public testing::Test {
 protected:
  DeviceOperations() {
    ::setenv("REGROUP_CUDA_LIBRARY", DOUBLES, 1);
    ::setenv("REGROUP_NCCL_LIBRARY", DOUBLES, 1);
    ::setenv("REGROUP_NVML_LIBRARY", DOUBLES, 1);
  }

  static CudaStream new_stream() { return device::runtime::create_stream(); }

  /// A function that the doubles export but that Regroup does not load.
  template <class Function>
  static Function* entry_point(const char* name) {
    Function* function = nullptr;
    SharedLibrary("the doubles", "REGROUP_CUDA_LIBRARY", {}).resolve(name, function);
    return function;
  }

  static doubles::Counts counts() {
    return *entry_point<const doubles::Counts*()>("doubles_counts")();
  }

  /// Puts `work` on `stream`, as a program would its own kernel.
  static void enqueue(CudaStream stream, const std::function<void()>& work) {
    entry_point<void(void*, const std::function<void()>&)>("doubles_enqueue")(stream.handle, work);
  }

  /// Copies `values` to the device. The memory is freed only after the test, since freeing waits
  /// for every member's streams.
  Buffer upload(const Floats& values, CudaStream stream = new_stream()) {
    const cuda::Array array(values.size(), DataType::float32, stream);
    cuda::copy(values, array.buffer());
    const std::lock_guard lock(mutex_);
    return arrays_.emplace_back(array).buffer();
  }

  /// Trips only this member's latch. If a peer aborted too, its abort would end this member's
  /// kernels, and the test would not show that this member's own abort does.
  static void raise_alone(Member& member) {
    member.latch.raise({.cause = Cause::died, .evidence = "a test"});
  }

  static Floats download(ConstBuffer values) {
    Floats result(values.count());
    cuda::copy(values, result);
    return result;
  }

  void expect_working(Cluster& cluster) {
    cluster.run([&](Member& member, Rank /*rank*/) {
      const Buffer values = upload({1, 2});
      member.world.all_reduce(values);
      member.comm.drain();
      const auto size = static_cast<float>(cluster.size());
      EXPECT_EQ(download(values), (Floats{size, 2 * size}));
    });
  }

 private:
  std::mutex mutex_;
  std::vector<cuda::Array> arrays_;
};

}  // namespace regroup::test
