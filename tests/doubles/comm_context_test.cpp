// The NCCL back end, on the doubles of CUDA and NCCL. Members are threads, and the test does the
// coordinator's part.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <system_error>

#include "regroup/cuda.hpp"
#include "src/device/cuda_library.hpp"
#include "src/device/kernels.hpp"
#include "src/device/memory.hpp"
#include "src/device/nccl_library.hpp"
#include "src/device/runtime.hpp"
#include "src/device/verdicts.hpp"
#include "tests/doubles/fixture.hpp"
#include "tests/doubles/machine.hpp"
#include "tests/unit/collective/cluster.hpp"

namespace regroup::test {
namespace {

using Reason = Terminated::Reason;

TEST_F(DeviceOperations, ACallReturnsOnceEnqueuedAndWorkEndsWithItsEvent) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  const Buffer first = upload({1});
  const Buffer second = upload({2});
  cluster[0].world.all_reduce(first);
  Work work = cluster[0].world.batch().all_reduce(first).start();
  EXPECT_FALSE(work.done());
  EXPECT_FALSE(cluster[0].comm.idle());

  cluster[1].world.all_reduce(second);
  cluster[1].world.all_reduce(second);
  work.wait();
  EXPECT_EQ(download(first), Floats{6});
  cluster.run([](Member& member, Rank /*rank*/) { member.comm.drain(); });
  EXPECT_TRUE(cluster[0].comm.idle());
}

TEST_F(DeviceOperations, ABatchKeepsTheOrderOfOperationsThatFeedEachOther) {
  Cluster cluster(Wiring::shared_memory, 3);
  cluster.run([&](Member& member, Rank /*rank*/) {
    const Buffer all = upload({1, 0, 5});
    const Buffer a = all.slice(0, 1);
    const Buffer b = all.slice(1, 1);
    member.world.batch().all_reduce(a).all_reduce(all.slice(2, 1)).all_reduce(a, b).run();
    EXPECT_EQ(download(all), (Floats{3, 9, 15}));
  });
}

TEST_F(DeviceOperations, MessagesNeedOnlyTheirTwoRanks) {
  Cluster cluster(Wiring::shared_memory, 3);
  cluster.run([&](Member& member, Rank rank) {
    if (rank == 1) return;
    const Buffer values = upload({static_cast<float>(rank)});
    rank == 2 ? member.world.send(values, 0) : member.world.recv(values, 2);
    member.comm.drain();
    EXPECT_EQ(download(values), Floats{2});
  });
  expect_working(cluster);
}

TEST_F(DeviceOperations, MinAndMaxKeepNaNsThoughNcclDropsThem) {
  Cluster cluster(Wiring::shared_memory, 2);
  cluster.run([&](Member& member, Rank rank) {
    const Buffer values = upload({rank == 0 ? NAN : 1.0F, static_cast<float>(rank)});
    member.world.all_reduce(values, ReduceOp::max);
    EXPECT_TRUE(std::isnan(download(values)[0]));
    EXPECT_EQ(download(values)[1], 1);
  });
}

TEST_F(DeviceOperations, MinAndMaxSendNoMessageToEachPeer) {
  Cluster cluster(Wiring::shared_memory, 3);
  cluster.run([&](Member& member, Rank rank) {
    const auto own = static_cast<float>(rank);
    const Buffer values = upload({own - 1, -own, rank == 1 ? -NAN : -INFINITY, INFINITY});
    member.world.all_reduce(values, ReduceOp::min);
    const Floats least = download(values);
    EXPECT_EQ((Floats{least[0], least[1], least[3]}), (Floats{-1, -2, INFINITY}));
    EXPECT_TRUE(std::isnan(least[2]));
    EXPECT_EQ(counts().nccl_messages, 0);
  });
}

TEST_F(DeviceOperations, AnAllocationThatFailsAsksForTheCacheAndTriesAgain) {
  const auto fill_memory = entry_point<void(bool)>("doubles_fill_memory");
  fill_memory(true);
  EXPECT_THROW(cuda::Array(1 << 20, DataType::uint8), std::system_error);
  cuda::set_cache_release([&] { fill_memory(false); });
  EXPECT_NO_THROW(cuda::Array(1 << 20, DataType::uint8));
  fill_memory(true);
  EXPECT_NO_THROW(device::Scratch(1 << 20, {}));
  cuda::set_cache_release(nullptr);
}

TEST_F(DeviceOperations, AFaultFreesEveryStreamWhileTheApplicationWaitsInCuda) {
  Cluster cluster(Wiring::shared_memory, 2);
  const std::array other{cluster[0].comm.group({0, 1}), cluster[1].comm.group({0, 1})};
  const std::array values{upload({1}), upload({1})};
  cluster.run([&](Member& member, Rank rank) {
    member.world.all_reduce(values[rank]);
    other[rank].all_reduce(values[rank]);
    member.comm.drain();
  });

  // If the communicators were aborted one by one, the older would wait for the newer one's kernel.
  Work work = other[0].batch().all_reduce(upload({1}, values[0].stream())).start();
  cluster[0].world.all_reduce(values[0]);
  raise_alone(cluster[0]);
  cuda::synchronize(values[0].stream());
  EXPECT_EQ(fault_of([&] { work.wait(); }).operation, "all_reduce");
  EXPECT_EQ(fault_of([&] { cluster[0].comm.drain(); }).evidence, "a test");

  cluster.raise(Cause::died, "a test");
  cluster.recover();
  EXPECT_FALSE(cluster[0].comm.device_is_stuck());
  EXPECT_EQ(fault_of([&] { work.wait(); }).evidence, "a test");
  expect_working(cluster);
}

TEST_F(DeviceOperations, AnAbortFreesALaunchThatIsBlockedBehindAnotherGroupsKernel) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  const std::array other{cluster[0].comm.group({0, 1}), cluster[1].comm.group({0, 1})};
  const std::array values{upload({1}), upload({1})};
  cluster.run([&](Member& member, Rank rank) {
    other[rank].all_reduce(values[rank]);
    member.comm.drain();
  });

  other[0].all_reduce(values[0]);
  for (std::uint64_t i = 0; i < doubles::Stream::depth; ++i) device::zero(values[0]);
  const auto blocked_launches = entry_point<int()>("doubles_blocked_launches");
  cluster.run([&](Member& member, Rank rank) {
    if (rank == 0) {
      EXPECT_EQ(fault_of([&] { member.world.all_reduce(values[0]); }).cause, Cause::died);
      EXPECT_EQ(blocked_launches(), 0) << "the caller may now free what the kernel will touch";
    } else {
      EXPECT_TRUE(eventually([&] { return blocked_launches() == 1; }));
      raise_alone(cluster[0]);
    }
  });
  cluster.raise(Cause::died, "a test");
  cluster.recover();
  ASSERT_FALSE(cluster[0].comm.device_is_stuck());
  expect_working(cluster);
}

TEST_F(DeviceOperations, ALaunchThatSleepsThroughARecoveryStaysOutOfTheNextGeneration) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  const Buffer values = upload({1});
  const std::function<void()> recover = [&] {
    cluster.raise(Cause::died, "a test");
    cluster.recover();
  };
  entry_point<void(const std::function<void()>&)>("doubles_interrupt")(recover);
  EXPECT_EQ(fault_of([&] { cluster[0].world.all_reduce(values); }).evidence,
            "the group was rebuilt");
  expect_working(cluster);
}

TEST_F(DeviceOperations, WatchingSpoilsNoCaptureOfTheApplicationsOwnWork) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  const std::array values{upload({1}), upload({2})};
  const Buffer captured = upload({3});
  auto* const stream = static_cast<CUstream>(captured.stream().handle);
  cluster[0].world.all_reduce(values[0]);

  entry_point<decltype(cuStreamBeginCapture)>("cuStreamBeginCapture_v2")(
      stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_SAYS(misuse_of([&] { cluster[0].world.all_reduce(captured); }), "cannot be captured");
  cluster[1].world.all_reduce(values[1]);
  EXPECT_TRUE(eventually([&] { return cluster[0].comm.idle(); }));
  EXPECT_FALSE(device::runtime::probe());
  EXPECT_EQ(entry_point<decltype(cuStreamEndCapture)>("cuStreamEndCapture")(stream, nullptr),
            CUDA_SUCCESS);
  expect_working(cluster);
}

TEST_F(DeviceOperations, AFaultEndsTheBuildingOfACommunicator) {
  Cluster cluster(Wiring::shared_memory, 3);
  cluster.run([&](Member& member, Rank rank) {
    if (rank != 2) {
      EXPECT_EQ(fault_of([&] { member.world.all_reduce(upload({1})); }).cause, Cause::died);
    } else {
      EXPECT_TRUE(eventually([&] { return !cluster[0].comm.idle() && !cluster[1].comm.idle(); }));
      cluster.raise(Cause::died, "a test");
    }
  });
  cluster.remove(2);
  cluster.recover();
  expect_working(cluster);
}

TEST_F(DeviceOperations, ARankWhosePeerAbortedGetsGarbageAndNoError) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  const Buffer values = upload({1, 2});
  Work work = cluster[1].world.batch().all_reduce(values).start();
  cluster[0].latch.raise({Cause::application});
  work.wait();
  EXPECT_NE(download(values), (Floats{2, 4}));
  // That is why only the vote counts: the rank that aborted cannot enter it.
  EXPECT_EQ(fault_of([&] { cluster[0].comm.drain(); }).cause, Cause::application);
}

TEST_F(DeviceOperations, AKernelThatNeverEndsTimesOut) {
  Cluster cluster(Wiring::shared_memory, 2, [](CommContext::Settings& settings, int index) {
    if (index == 0) settings.op_timeout = std::chrono::seconds(2);
  });
  expect_working(cluster);
  const std::array values{upload({1}), upload({1})};
  // Both ranks issue it, but on rank 1 it lies behind a message that never comes.
  const std::array other{cluster[0].comm.group({0, 1}), cluster[1].comm.group({0, 1})};
  cluster.run([&](Member& /*member*/, Rank rank) {
    rank == 0 ? other[0].send(values[0], 1) : other[1].recv(values[1], 0);
  });
  other[1].recv(values[1], 0);
  for (const Rank rank : {0, 1}) cluster[rank].world.all_reduce(values[rank]);
  const Fault fault = fault_of([&] { cluster[0].comm.drain(); });
  EXPECT_EQ(fault.cause, Cause::timeout);
  EXPECT_SAYS(fault.evidence, "all_reduce on group world was unfinished on the device");
}

TEST_F(DeviceOperations, AStallShowsTheOldestLaunchAndADeadlineExtensionOutlastsTheTimeout) {
  const auto begun = [](const Stall& stall, const Stall::Wait& wait) {
    const auto count = std::ranges::find(stall.counts, wait.channel, &Stall::Count::channel);
    return count != stall.counts.end() && count->begun >= wait.sequence;
  };
  Cluster cluster(Wiring::shared_memory, 2, [](CommContext::Settings& settings, int /*index*/) {
    settings.op_timeout = std::chrono::milliseconds(1);
  });
  for (const Rank rank : {0, 1})
    cluster[rank].comm.extend_deadlines(std::chrono::steady_clock::time_point::max());
  expect_working(cluster);
  const std::array values{upload({1}), upload({1})};
  const std::array other{cluster[0].comm.group({0, 1}), cluster[1].comm.group({0, 1})};
  cluster.run([&](Member& member, Rank rank) {
    other[rank].all_reduce(values[rank]);
    member.comm.drain();
  });
  cluster[0].world.all_reduce(values[0]);
  other[0].all_reduce(values[0]);
  other[1].all_reduce(values[1]);
  cluster[1].world.all_reduce(values[1]);
  EXPECT_FALSE(cluster[0].latch.tripped());

  for (const Rank rank : {0, 1}) {
    const Stall stall = cluster[rank].comm.stall();
    const Stall::Wait& wait = stall.waits.at(stall.waits.size() - 1);
    EXPECT_EQ(wait.group, rank == 0 ? "world" : "[0,1]");
    EXPECT_EQ(wait.call, "all_reduce(sum) of 1 float32 on the device");
    EXPECT_TRUE(begun(stall, wait));
    EXPECT_FALSE(begun(cluster[1 - rank].comm.stall(), wait));
  }
  cluster[0].comm.extend_deadlines({});
  EXPECT_EQ(fault_of([&] { cluster[0].comm.drain(); }).cause, Cause::timeout);
}

/// Runs `body`, in which the ranks disagree. Returns the error message of the first rank to notice.
std::string mismatch_message(Cluster& cluster, const std::function<void(Member&, Rank)>& body) {
  std::once_flag first;
  std::string message;
  cluster.run([&](Member& member, Rank rank) {
    try {
      body(member, rank);
      member.comm.drain();
    } catch (const Terminated& end) {
      EXPECT_EQ(end.reason(), Reason::mismatch);
      std::call_once(first, [&] { message = end.what(); });
      cluster.raise(Cause::died, "a rank has ended");
    } catch (const StepAborted& aborted) {
      EXPECT_EQ(aborted.fault().evidence, "a rank has ended");
    }
  });
  return message;
}

TEST_F(DeviceOperations, AMismatchIsReportedThoughNcclHangs) {
  Cluster cluster(Wiring::shared_memory, 3);
  const std::string message = mismatch_message(cluster, [&](Member& member, Rank rank) {
    const Buffer values = upload(Floats(rank == 1 ? 5 : 4));
    member.world.all_reduce(values);
    cuda::synchronize(values.stream());
  });
  EXPECT_SAYS(message, "rank 1 has all_reduce(sum) of 5 float32");
}

TEST_F(DeviceOperations, AMismatchIsReportedThoughNcclSucceeds) {
  Cluster cluster(Wiring::shared_memory, 2);
  const std::string message = mismatch_message(cluster, [&](Member& member, Rank rank) {
    member.world.all_reduce(upload({1}), rank == 0 ? ReduceOp::sum : ReduceOp::prod);
  });
  EXPECT_SAYS(message, "rank 1 has all_reduce(prod)");
}

TEST_F(DeviceOperations, UnevenBlocksMustMatchPairByPair) {
  Cluster cluster(Wiring::shared_memory, 2);
  const std::string message = mismatch_message(cluster, [&](Member& member, Rank rank) {
    const std::array<std::size_t, 2> sent{1, 1};
    const std::array<std::size_t, 2> expected{rank == 0 ? 1U : 2U, 1};
    const Buffer input = upload({1, 2});
    member.world.all_to_all(input, upload(Floats(2 + rank), input.stream()), sent, expected);
  });
  EXPECT_SAYS(message, "rank 0 has send of 1 float32");
}

TEST_F(DeviceOperations, MisplacedBuffersAreRefusedAndCostNothing) {
  Cluster cluster(Wiring::shared_memory, 2);
  const Group& world = cluster[0].world;
  Floats host{1};
  const Buffer here = upload({1});
  const Buffer there = upload({1});
  EXPECT_SAYS(misuse_of([&] { world.all_reduce(host, here); }), "the other is on the host");
  EXPECT_SAYS(misuse_of([&] { world.all_reduce(here, there); }), "different streams");
  EXPECT_SAYS(misuse_of([&] { world.all_reduce(Buffer(host).on({})); }), "not memory of");
  EXPECT_SAYS(misuse_of([&] { world.batch().all_reduce(here).barrier().run(); }), "one stream");
  EXPECT_SAYS(misuse_of([&] { world.batch().all_reduce(here).all_reduce(there).run(); }),
              "one stream");
  EXPECT_SAYS(misuse_of([&] { world.all_reduce(here.on({CU_STREAM_PER_THREAD})); }), "PerThread");
  EXPECT_SAYS(misuse_of([&] { world.send(here, 0); }), "send to itself");
  EXPECT_SAYS(misuse_of([&] { cuda::copy(Floats(2), here); }), "cannot copy 8 bytes");
  EXPECT_THROW(cuda::Array(std::size_t{1} << 40, DataType::uint8), std::system_error);
  expect_working(cluster);
}

TEST_F(DeviceOperations, HandlesOutliveTheirContext) {
  auto cluster = std::make_unique<Cluster>(Wiring::shared_memory, 2);
  expect_working(*cluster);
  const Group world = (*cluster)[0].world;
  const Buffer values = upload({1});
  Work work = world.batch().all_reduce(values).start();
  cluster.reset();
  EXPECT_TRUE(work.done());
  EXPECT_SAYS(misuse_of([&] { work.wait(); }), "no longer exists");
  EXPECT_SAYS(misuse_of([&] { world.all_reduce(values); }), "no longer exists");
}

using DeviceOperationsDeathTest = DeviceOperations;

TEST_F(DeviceOperationsDeathTest, TheDeviceIsChosenAsMegatronDoes) {
  testing::FLAGS_gtest_death_test_style = "threadsafe";
  const auto choose = [](const char* local_rank) {
    ::setenv("LOCAL_RANK", local_rank, 1);
    int chosen = 0;
    const int status = guarded_main([&] { chosen = cuda::choose_device(11); });
    std::_Exit(status == 0 ? chosen : 100 + status);
  };
  EXPECT_EXIT(choose(""), testing::ExitedWithCode(3), "");
  EXPECT_EXIT(choose("5"), testing::ExitedWithCode(5), "");
  EXPECT_EXIT(choose("8"), testing::ExitedWithCode(102), "no CUDA device 8: this process sees 8");
  EXPECT_EXIT(choose("x"), testing::ExitedWithCode(102), "LOCAL_RANK");
}

TEST_F(DeviceOperationsDeathTest, HostCodeCannotTouchTheDoublesDeviceMemory) {
  testing::FLAGS_gtest_death_test_style = "threadsafe";
  EXPECT_DEATH(*static_cast<volatile float*>(upload({1}).data()) = 2, "");
}

TEST(DeviceVerdicts, NoStickyErrorIsContinuedFrom) {
  using device::judge_cuda_error;
  using enum device::Verdict;
  for (const CUresult sticky :
       {CUDA_ERROR_ECC_UNCORRECTABLE, CUDA_ERROR_NVLINK_UNCORRECTABLE, CUDA_ERROR_CONTAINED,
        CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_LAUNCH_TIMEOUT, CUDA_ERROR_ASSERT,
        CUDA_ERROR_HARDWARE_STACK_ERROR, CUDA_ERROR_ILLEGAL_INSTRUCTION,
        CUDA_ERROR_MISALIGNED_ADDRESS, CUDA_ERROR_INVALID_ADDRESS_SPACE, CUDA_ERROR_INVALID_PC,
        CUDA_ERROR_LAUNCH_FAILED, CUDA_ERROR_TENSOR_MEMORY_LEAK, CUDA_ERROR_MPS_CLIENT_TERMINATED,
        CUDA_ERROR_EXTERNAL_DEVICE, CUDA_ERROR_UNKNOWN}) {
    EXPECT_EQ(judge_cuda_error(sticky), restart) << sticky;
  }
  for (const CUresult gone :
       {CUDA_ERROR_DEVICE_UNAVAILABLE, CUDA_ERROR_NO_DEVICE, CUDA_ERROR_SYSTEM_NOT_READY}) {
    EXPECT_EQ(judge_cuda_error(gone), keep_out) << gone;
  }
  for (const CUresult harmless :
       {CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_INVALID_IMAGE,
        CUDA_ERROR_INVALID_DEVICE, CUDA_ERROR_NO_BINARY_FOR_GPU, CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION, CUDA_ERROR_INVALID_HANDLE, CUDA_ERROR_NOT_READY,
        CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT}) {
    EXPECT_EQ(judge_cuda_error(harmless), proceed) << harmless;
  }
}

TEST(DeviceVerdicts, XidsThatNeedAResetKeepTheDeviceOut) {
  const auto judge = [](int xid) { return device::judge_nvml_event(device::nvml_event::xid, xid); };
  for (const int xid :
       {46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158}) {
    EXPECT_EQ(judge(xid).verdict, device::Verdict::keep_out) << xid;
  }
  for (const int xid : {13, 31, 63, 92, 999})
    EXPECT_EQ(judge(xid).verdict, device::Verdict::proceed);
}

/// This loads the real NCCL and the toolkit's stub of the driver. It does so in a child process, so
/// that later tests still get the doubles.
TEST(InstalledLibrariesDeathTest, HaveEverySymbolThatWeUse) {
  testing::FLAGS_gtest_death_test_style = "threadsafe";
  const auto load = [] {
    ::setenv("REGROUP_CUDA_LIBRARY", DRIVER_STUB, 1);
    ::unsetenv("REGROUP_NCCL_LIBRARY");
    std::_Exit(guarded_main([] {
      Dl_info nccl = {};
      ::dladdr(reinterpret_cast<void*>(device::NcclLibrary::load().ncclSend), &nccl);
      device::CudaLibrary::load();
      std::fputs(nccl.dli_fname, stderr);
    }));
  };
  EXPECT_EXIT(load(), testing::ExitedWithCode(0), "libnccl");
}

}  // namespace
}  // namespace regroup::test
