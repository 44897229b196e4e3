// Closing a UCX connection makes a blocking send, which must not hang on a peer that has stopped
// reading. If it does hang, so does the test.

#include "src/transport/network.hpp"

#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <cstring>
#include <filesystem>

#include "src/transport/ucx/descriptors.hpp"
#include "src/transport/ucx/ucx_library.hpp"

namespace regroup::transport {
namespace {

using Clock = std::chrono::steady_clock;

TEST(UcxChoice, OnlyARequestForRdmaPassesOverTheWheelsLibrary) {
  EXPECT_FALSE(needs_more_than_tcp("tcp", "eth0"));
  EXPECT_FALSE(needs_more_than_tcp("^sm", "eth0,lo"));
  EXPECT_FALSE(needs_more_than_tcp("rc,tcp", "eth0"));
  EXPECT_TRUE(needs_more_than_tcp("^sm", "mlx5_0:1"));
  EXPECT_TRUE(needs_more_than_tcp("rc,ud", "ib0"));
  EXPECT_TRUE(needs_more_than_tcp("^tcp,sm", "ib0"));
}

TEST(InheritedTransports, LoseSharedMemoryAndKeepTheRest) {
  EXPECT_EQ(without_shared_memory("rc,sm,cuda_copy"), "rc,cuda_copy");
  EXPECT_EQ(without_shared_memory(" TCP, posix,sysv,cma"), "tcp");
  EXPECT_EQ(without_shared_memory("^ud"), "^ud,sm");
  for (const char* list : {"all", "sm,self", ""}) EXPECT_EQ(without_shared_memory(list), "^sm");
}

class SilentPeer : public testing::Test {
 protected:
  static constexpr std::uint64_t job = 7;
  static constexpr MemberId peer_id{2};

  void SetUp() override {
    ours_->begin(0, std::array{peer_id});
    ours_->send(ours_->connect(peer_id, peer_->address()), {.job = job, .sender = 0}, {}, nullptr);
    const auto deadline = Clock::now() + std::chrono::minutes(1);
    while (!peer_->inbox({}, 0)[0].present) {
      ASSERT_LT(Clock::now(), deadline);
      ours_->progress();
      peer_->progress();
    }
    fill_socket();
  }

  /// Fills the socket to the peer behind UCX's back. That imitates a last message that has just
  /// fitted, so that the socket is full while UCX has no send under way.
  void fill_socket() {
    Port port = 0;
    std::memcpy(&port, peer_->address().data(), sizeof port);
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int fd = std::stoi(entry.path().filename());
      sockaddr_in to{};
      socklen_t size = sizeof to;
      if (::getpeername(fd, reinterpret_cast<sockaddr*>(&to), &size) != 0 ||
          ntohs(to.sin_port) != port) {
        continue;
      }
      const std::vector<char> bytes(1 << 16);
      while (::send(fd, bytes.data(), bytes.size(), MSG_DONTWAIT) > 0) continue;
      const int least = 1;  // Keeps the socket full even if the peer's kernel takes more.
      ::setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &least, sizeof least);
      while (::send(fd, bytes.data(), 1, MSG_DONTWAIT) > 0) continue;
      ++filled_;
    }
  }

  std::unique_ptr<Network> peer_ = Network::start_ucx(job, NetworkInterface::loopback());
  std::unique_ptr<Network> ours_ = Network::start_ucx(job, NetworkInterface::loopback());
  int filled_ = 0;
};

TEST_F(SilentPeer, DoesNotBlockTheGenerationThatExcludesIt) {
  if (filled_ == 0) GTEST_SKIP() << "UCX does not use TCP here";
  ours_->begin(1, {});
  for (int turn = 0; turn < 100; ++turn) ours_->progress();
  EXPECT_FALSE(ours_->progress());
}

TEST_F(SilentPeer, DoesNotBlockTheNetworksDestructor) {
  if (filled_ == 0) GTEST_SKIP() << "UCX does not use TCP here";
  EXPECT_NO_THROW(ours_.reset());
}

}  // namespace
}  // namespace regroup::transport
