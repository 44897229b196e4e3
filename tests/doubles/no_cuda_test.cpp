// What a build without CUDA does.

#include <gtest/gtest.h>

#include "regroup/cuda.hpp"
#include "src/collective/comm_context.hpp"

namespace regroup {
namespace {

void expect_refusal(const std::function<void()>& call) {
  try {
    call();
    ADD_FAILURE() << "nothing was thrown";
  } catch (const UsageError& error) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "has no CUDA support", error.what());
  }
}

TEST(NoCuda, DeviceCallsThrowAndHostOperationsStillWork) {
  FaultLatch latch;
  CommContext context(latch, {});
  context.install({.mesh = Mesh(1, {}), .entries = {{MemberId{1}, context.address()}}});
  const Group world = context.group(GroupRule());
  std::array values{1.0F};
  expect_refusal([] { cuda::choose_device(0); });
  expect_refusal([] { const cuda::Array array(1, DataType::float32); });
  expect_refusal([&] { world.all_reduce(Buffer(values).on({})); });
  world.all_reduce(values);
  context.drain();
  EXPECT_FALSE(latch.tripped());
}

}  // namespace
}  // namespace regroup
