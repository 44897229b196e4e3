#include <fcntl.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cmath>
#include <csignal>
#include <vector>

#include "regroup/buffer.hpp"
#include "src/base/checksum.hpp"
#include "src/base/fault_latch.hpp"
#include "src/base/network_interface.hpp"
#include "src/base/pages.hpp"
#include "src/base/shared_region.hpp"
#include "src/base/stopwatch.hpp"

namespace regroup {
namespace {

/// A 16-bit floating-point format, from its definition.
template <class Stored, int fraction_bits>
struct Format {
  using Type = Stored;
  static constexpr int infinity = 0x7fff >> fraction_bits << fraction_bits;

  /// The pattern of infinity gives the power of two that would follow the largest finite value.
  static double value_of(int magnitude) {
    constexpr int bias = (infinity >> fraction_bits) / 2;
    const int exponent = magnitude >> fraction_bits;
    const int fraction = magnitude % (1 << fraction_bits);
    return std::ldexp(exponent == 0 ? fraction : fraction + (1 << fraction_bits),
                      std::max(exponent, 1) - bias - fraction_bits);
  }

  static float widen(int bits) {
    return static_cast<float>(std::bit_cast<Stored>(static_cast<std::uint16_t>(bits)));
  }
};

template <class Format>
class HalfPrecision : public testing::Test {};
using Formats = testing::Types<Format<Float16, 10>, Format<BFloat16, 7>>;
TYPED_TEST_SUITE(HalfPrecision, Formats);

TYPED_TEST(HalfPrecision, WidensEveryPatternExactly) {
  for (int bits = 0; bits <= 0xffff; ++bits) {
    const int magnitude = bits & 0x7fff;
    const float value = TypeParam::widen(bits);
    if (magnitude > TypeParam::infinity) {
      ASSERT_TRUE(std::isnan(value)) << bits;
      continue;
    }
    ASSERT_EQ(std::signbit(value), bits != magnitude) << bits;
    ASSERT_EQ(std::fabs(value),
              magnitude == TypeParam::infinity ? HUGE_VAL : TypeParam::value_of(magnitude))
        << bits;
  }
}

TYPED_TEST(HalfPrecision, RoundsToNearestEvenBetweenEveryTwoValues) {
  for (int below = 0; below < TypeParam::infinity; ++below) {
    const double low = TypeParam::value_of(below);
    const auto tie = static_cast<float>((low + TypeParam::value_of(below + 1)) / 2);
    for (const auto& [value, expected] : {std::pair{static_cast<float>(low), below},
                                          {std::nextafter(tie, 0.0F), below},
                                          {tie, below + below % 2},
                                          {std::nextafter(tie, HUGE_VALF), below + 1}}) {
      ASSERT_EQ(typename TypeParam::Type(value).bits, expected) << value;
      ASSERT_EQ(typename TypeParam::Type(-value).bits, expected | 0x8000) << -value;
    }
  }
}

TYPED_TEST(HalfPrecision, KeepsInfinityAndEveryKindOfNaN) {
  EXPECT_EQ(typename TypeParam::Type(HUGE_VALF).bits, TypeParam::infinity);
  for (const std::uint32_t nan : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_GT(typename TypeParam::Type(std::bit_cast<float>(nan)).bits & 0x7fff,
              TypeParam::infinity);
  }
}

TEST(Checksum, IsXxh3) { EXPECT_EQ(checksum("", 0), 0x2d06800538d394c2U); }

Fault fault_of(Generation generation, Rank rank) {
  return {.generation = generation, .rank = rank, .evidence = "it exited"};
}

TEST(FaultLatch, ThrowsTheFirstFaultUntilTheNextGenerationOpens) {
  FaultLatch latch;
  EXPECT_NO_THROW(latch.check());
  latch.raise(fault_of(0, 1));
  latch.raise(fault_of(0, 2));
  for (int again = 0; again < 2; ++again) {
    try {
      latch.check("dp", "all_reduce");
      FAIL() << "the latch is open";
    } catch (const StepAborted& aborted) {
      EXPECT_EQ(to_string(aborted.fault()),
                "rank 1 died: it exited (seen in all_reduce on group dp)");
    }
  }
  latch.open(1);
  EXPECT_FALSE(latch.tripped());
  EXPECT_NO_THROW(latch.check());
}

TEST(FaultLatch, DropsAPastFaultAndKeepsAnEarlyOne) {
  FaultLatch latch;
  latch.open(1);
  latch.raise(fault_of(0, 1));
  EXPECT_FALSE(latch.tripped());
  latch.raise(fault_of(2, 1));
  latch.open(2);
  EXPECT_THROW(latch.check(), StepAborted);
}

TEST(FaultLatch, TheFirstEndOutranksFaultsForGood) {
  FaultLatch latch;
  latch.raise(fault_of(0, 1));
  latch.end({Terminated::Reason::evicted, "evicted"});
  latch.end({Terminated::Reason::finished, "finished"});
  EXPECT_THROW(latch.check(), Terminated);
  latch.open(1);
  EXPECT_THROW(latch.check(), Terminated);
  EXPECT_STREQ(latch.ending().value().what(), "evicted");
}

TEST(FaultLatch, WakesOnceForRacingFaults) {
  FaultLatch latch;
  std::atomic<int> wakes = 0;
  latch.on_trip([&] { ++wakes; });
  std::vector<std::thread> threads(8);
  for (Rank rank = 0; rank < 8; ++rank) {
    threads[rank] = std::thread([&, rank] { latch.raise(fault_of(0, rank)); });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(wakes, 1);
}

TEST(SharedRegion, AReaderSeesWritesAndOutlivesTheOwner) {
  std::optional<SharedRegion> region(std::in_place, "test", 8192);
  const FdHandle handle = region->handle();
  const Mapping view = SharedRegion::map(handle, 8192).value();
  EXPECT_EQ(view.data()[5000], std::byte{0});
  region->data()[5000] = std::byte{42};
  EXPECT_FALSE(SharedRegion::map(handle, 8193));
  region.reset();
  EXPECT_EQ(view.data()[5000], std::byte{42});
  EXPECT_FALSE(SharedRegion::map(handle, 8192));
}

TEST(SharedRegion, AReaderCanNeitherWriteNorResizeIt) {
  const SharedRegion region("test", 8192);
  const Fd fd = region.handle().open(O_RDWR);
  ASSERT_TRUE(fd);
  EXPECT_EQ(::write(fd.get(), "x", 1), -1);
  EXPECT_EQ(::ftruncate(fd.get(), 0), -1);
  EXPECT_EQ(::ftruncate(fd.get(), 16384), -1);
  EXPECT_EQ(::mmap(nullptr, 8192, PROT_WRITE, MAP_SHARED, fd.get(), 0), MAP_FAILED);
  const Mapping view = SharedRegion::map(region.handle(), 8192).value();
  EXPECT_EQ(::mprotect(view.data(), 8192, PROT_READ | PROT_WRITE), -1);
}

TEST(SharedRegion, AStaleHandleMissesWhatNowHasItsNumber) {
  const FdHandle stale = SharedRegion("old", 4096).handle();
  const SharedRegion successor("new", 4096);
  ASSERT_EQ(successor.handle().fd, stale.fd);
  EXPECT_FALSE(SharedRegion::map(stale, 4096));
}

TEST(Pages, AreZeroedOrRefused) {
  EXPECT_EQ(allocate_pages(0).size(), 0U);
  EXPECT_EQ(allocate_pages(3 << 20).data()[(3 << 20) - 1], std::byte{0});
  EXPECT_THROW(allocate_pages(std::size_t{1} << 62), std::system_error);
}

TEST(Threads, LeaveSignalsToTheApplication) {
  const auto is_blocked = [](int signal) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    return sigismember(&blocked, signal) == 1;
  };
  start_thread("test", [&] {
    EXPECT_TRUE(is_blocked(SIGTERM));
    EXPECT_FALSE(is_blocked(SIGSEGV));
  }).join();
  EXPECT_FALSE(is_blocked(SIGTERM));
}

TEST(Stopwatch, CountsSleepAsOwnTimeUnlessSomeThreadWaitsForAPeer) {
  using namespace std::chrono_literals;
  Stopwatch watch;
  const auto wait = [&] {
    const Stopwatch::Pause pause(&watch);
    std::this_thread::sleep_for(20ms);
  };
  watch.start();
  std::this_thread::sleep_for(20ms);
  EXPECT_GT(watch.read().own, 10ms);
  EXPECT_EQ(watch.read().waited, 0ms);
  wait();
  EXPECT_GT(watch.read().waited, 10ms);

  std::atomic<bool> begun = false;
  std::atomic<bool> done = false;
  const std::jthread other([&] {
    const Stopwatch::Pause pause(&watch);
    begun = true;
    while (!done) std::this_thread::sleep_for(1ms);
  });
  while (!begun) std::this_thread::yield();
  const Duration before = watch.read().waited;
  std::this_thread::sleep_for(20ms);
  EXPECT_GT(watch.read().waited - before, 10ms);
  done = true;
}

TEST(ReservedPort, IsForAServerAlone) {
  const ReservedPort port;
  const auto can_listen = [&](int reuse) {
    const Fd socket(::socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in at{AF_INET, htons(port.number()), {htonl(INADDR_LOOPBACK)}};
    return ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) == 0 &&
           ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&at), sizeof at) == 0 &&
           ::listen(socket.get(), 1) == 0;
  };
  EXPECT_FALSE(can_listen(0));
  EXPECT_TRUE(can_listen(1));
}

TEST(GuardedMain, TurnsEachEndIntoItsExitStatus) {
  EXPECT_EQ(guarded_main([] {}), 0);
  EXPECT_EQ(guarded_main([] { return 3; }), 3);
  EXPECT_EQ(guarded_main([]() -> int { throw UsageError("wrong"); }), 2);
  EXPECT_EQ(guarded_main([] { throw UsageError("wrong"); }), 2);
  EXPECT_EQ(guarded_main([] { throw Terminated(Terminated::Reason::drained, "drained"); }), 0);
  EXPECT_EQ(guarded_main([] { throw Terminated(Terminated::Reason::stopped, "stopped"); }), 75);
  EXPECT_EQ(guarded_main([] { throw Terminated(Terminated::Reason::evicted, "evicted"); }), 1);
  EXPECT_EQ(guarded_main([] { throw std::runtime_error("other"); }), 1);
}

}  // namespace
}  // namespace regroup
