// Tests that need real processes, or that look at this process as a whole.

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <set>
#include <thread>

#include "src/base/check.hpp"
#include "src/base/posix.hpp"
#include "tests/unit/collective/cluster.hpp"
#include "tests/unit/collective/trial.hpp"

namespace regroup::test {
namespace {

/// Runs victim.cpp.
class Victim {
 public:
  Victim(Wiring wiring, int signal) {
    std::array<int, 2> ends{};
    REGROUP_CHECK(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
    socket_ = Fd(ends[0]);
    const Fd theirs(ends[1]);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDOUT_FILENO);
    std::string program = COLLECTIVE_VICTIM;
    const std::array<char*, 2> arguments{program.data(), nullptr};
    REGROUP_CHECK(
        posix_spawn(&pid_, program.c_str(), &actions, nullptr, arguments.data(), environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    send_text(fmt::format("{} {}\n", static_cast<int>(wiring), signal));
  }

  ~Victim() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  std::string read_address() const {
    std::string line;
    for (char c = 0; ::read(socket_.get(), &c, 1) == 1 && c != '\n';) line += c;
    return line;
  }

  void start(const Trial& trial, const Roster& roster) const {
    send_text(fmt::format("{} {} {} {}\n", static_cast<int>(trial.pattern), trial.count, trial.root,
                          roster.generation));
    for (const auto& [member, address] : roster.entries) {
      send_text(fmt::format("{} {}\n", static_cast<std::uint32_t>(member), address));
    }
  }

  /// Blocks until it has stopped or died, and returns the signal; 0 if it exited.
  int await_signal() const {
    siginfo_t info{};
    ::waitid(P_PID, pid_, &info, WEXITED | WSTOPPED | WNOWAIT);
    return info.si_code == CLD_EXITED ? 0 : info.si_status;
  }

  void resume() const { ::kill(pid_, SIGCONT); }

 private:
  void send_text(const std::string& text) const {
    EXPECT_EQ(::send(socket_.get(), text.data(), text.size(), MSG_NOSIGNAL), std::ssize(text));
  }

  pid_t pid_ = -1;
  Fd socket_;
};

/// Checks that nothing touches `memory` while this object lives. Any access to a whole page of it
/// crashes, and the destructor detects writes to the partial pages at its ends.
class OffLimits {
 public:
  explicit OffLimits(std::span<unsigned char> memory) : memory_(memory) {
    std::memset(memory.data(), fill, memory.size());
    protect(PROT_NONE);
  }

  ~OffLimits() {
    protect(PROT_READ | PROT_WRITE);
    EXPECT_EQ(memory_[0], fill);
    EXPECT_EQ(std::memcmp(memory_.data(), memory_.data() + 1, memory_.size() - 1), 0);
  }

 private:
  static constexpr unsigned char fill = 0x5a;

  void protect(int access) const {
    const std::size_t page = ::getpagesize();
    void* start = memory_.data();
    std::size_t bytes = memory_.size();
    if (std::align(page, page, start, bytes) == nullptr) return;
    EXPECT_EQ(::mprotect(start, bytes / page * page, access), 0);
  }

  std::span<unsigned char> memory_;
};

bool loaded_ucx_is_old() {
  using GetVersion = void (*)(unsigned*, unsigned*, unsigned*);
  void* library = ::dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD);
  std::array<unsigned, 3> version{};
  reinterpret_cast<GetVersion>(::dlsym(library, "ucp_get_version"))(&version[0], &version[1],
                                                                    &version[2]);
  return version < std::array<unsigned, 3>{1, 22, 0};
}

/// Two survivors lose a third rank inside each operation in turn, and recover each time.
void lose_a_rank_in_every_operation(Wiring wiring, int signal) {
  Cluster cluster(wiring, 2);
  if (wiring == Wiring::ucx && loaded_ucx_is_old()) {
    GTEST_SKIP() << "UCX before 1.22 can abort when a peer is lost while connecting";
  }
  for (int i = 0; i < pattern_count; ++i) {
    // The count is large, so that the operation has more rounds than the victim takes part in.
    const Trial trial{
        .pattern = static_cast<Pattern>(i), .size = 3, .count = 250'000, .root = i % 3};
    SCOPED_TRACE(to_string(trial));
    const Victim victim(wiring, signal);
    const MemberId victim_id{static_cast<std::uint32_t>(100 + i)};
    Roster roster = cluster.next_roster();
    roster.mesh = Mesh(3);
    roster.entries.push_back({victim_id, victim.read_address()});
    cluster.install(roster);
    victim.start(trial, roster);

    std::jthread detector([&] {
      EXPECT_EQ(victim.await_signal(), signal);
      if (signal == SIGSTOP) {
        for (const Rank rank : {0, 1}) {
          EXPECT_TRUE(eventually([&] {
            const std::vector<MemberId> awaited = cluster[rank].comm.awaited({});
            return !awaited.empty() && awaited.back() == victim_id;
          }));
        }
      }
      // UCX notices a death by itself.
      if (signal == SIGSTOP || wiring != Wiring::ucx) cluster.raise(Cause::frozen, "silent");
    });
    std::array parts{Part(trial, 0), Part(trial, 1)};
    std::array<std::optional<OffLimits>, 2> off_limits;
    cluster.run([&](Member& member, Rank rank) {
      const Fault fault = fault_of([&] {
        parts.at(rank).run(member.world);
        // The operation may succeed on a survivor: a barrier needs no more from the victim, and nor
        // does a message between survivors or, over the network, a rank that gets no chunk from the
        // victim. So follow it with a barrier, as a step's vote would.
        if (wiring == Wiring::ucx || trial.pattern == Pattern::barrier ||
            trial.pattern == Pattern::messages) {
          member.world.barrier();
        }
      });
      off_limits.at(rank).emplace(parts.at(rank).memory());
      EXPECT_EQ(fault.generation, roster.generation);
      EXPECT_EQ(fault.group, "world");
      if (signal == SIGSTOP || wiring != Wiring::ucx) return;
      // The first survivor to notice trips the other's latch, as a coordinator would. The other may
      // be waiting only for this survivor, and so never notice the death itself.
      if (fault.cause == Cause::died) return;
      EXPECT_EQ(fault.cause, Cause::link);
      EXPECT_EQ(fault.member, victim_id);
      cluster.raise(Cause::died, "reported");
    });

    detector.join();
    if (signal == SIGSTOP) victim.resume();
    cluster.recover();
    cluster.run([&](Member& member, Rank rank) {
      Part part({.size = 2, .count = 100'000}, rank);
      part.run(member.world);
      EXPECT_TRUE(part.correct());
    });
  }
}

TEST(LostPeer, KilledOnSharedMemory) {
  lose_a_rank_in_every_operation(Wiring::shared_memory, SIGKILL);
}
TEST(LostPeer, FrozenOnSharedMemory) {
  lose_a_rank_in_every_operation(Wiring::shared_memory, SIGSTOP);
}
TEST(LostPeer, KilledOnUcx) { lose_a_rank_in_every_operation(Wiring::ucx, SIGKILL); }
TEST(LostPeer, FrozenOnUcx) { lose_a_rank_in_every_operation(Wiring::ucx, SIGSTOP); }

/// Runs `body` in a fresh process, in which UCX has not been loaded.
void in_fresh_process(const std::function<void()>& body) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT((body(), std::_Exit(testing::Test::HasFailure() ? 1 : 0)), testing::ExitedWithCode(0),
              "");
}

void run_barrier(Cluster& cluster) {
  cluster.run([](Member& member, Rank) { member.world.barrier(); });
}

bool ucx_is_loaded() { return ::dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD) != nullptr; }

std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (int signal = 1; signal < 32; ++signal) {
    struct sigaction action {};
    ::sigaction(signal, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

std::set<int> descriptors(bool (*wanted)(int fd)) {
  std::set<int> open;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    if (wanted(fd)) open.insert(fd);
  }
  return open;
}

bool anything(int /*fd*/) { return true; }

bool is_inheritable_socket(int fd) {
  struct stat status {};
  return ::fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) && ::fcntl(fd, F_GETFD) == 0;
}

bool is_connected(int fd) {
  sockaddr_storage peer{};
  socklen_t size = sizeof peer;
  return ::getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) == 0;
}

TEST(BrokenLink, IsAFaultAndIsReconnectedInTheNextGeneration) {
  const std::set<int> not_ours = descriptors(is_connected);
  Cluster cluster(Wiring::ucx, 2);
  for (int i = 0; i < 5; ++i) {
    run_barrier(cluster);
    for (const int fd : descriptors(is_connected)) {
      if (!not_ours.contains(fd)) ::shutdown(fd, SHUT_RDWR);
    }
    cluster.run([&](Member& member, Rank rank) {
      const Fault fault = fault_of([&] { member.world.barrier(); });
      EXPECT_EQ(fault.cause, Cause::link);
      EXPECT_EQ(fault.rank, 1 - rank);
    });
    cluster.recover();
  }
  run_barrier(cluster);
}

TEST(HostProcess, UcxIsLoadedOnlyOnNeedAndLeavesSignalsAndTheEnvironmentAlone) {
  in_fresh_process([] {
    ::setenv("UCX_TCP_CONN_NB", "yes", 1);
    ::unsetenv("UCX_HANDLE_ERRORS");
    const auto handlers = signal_handlers();
    Cluster local(Wiring::shared_memory, 2);
    run_barrier(local);
    EXPECT_FALSE(ucx_is_loaded());
    Cluster remote(Wiring::ucx, 2);
    run_barrier(remote);
    EXPECT_TRUE(ucx_is_loaded());
    EXPECT_EQ(signal_handlers(), handlers);
    EXPECT_STREQ(std::getenv("UCX_TCP_CONN_NB"), "yes");
    EXPECT_EQ(std::getenv("UCX_HANDLE_ERRORS"), nullptr);
  });
}

TEST(HostProcess, AMissingUcxIsNamed) {
  in_fresh_process([] {
    ::setenv("REGROUP_UCX_LIBRARY", "/nowhere/libucp.so", 1);
    const std::string message =
        ending_of(Terminated::Reason::failed, [] { Cluster(Wiring::ucx, 1); });
    EXPECT_TRUE(message.starts_with("cannot load UCX: /nowhere/libucp.so")) << message;
  });
}

TEST(HostProcess, NoSocketIsLeftToAChild) {
  const std::set<int> before = descriptors(is_inheritable_socket);
  Cluster cluster(Wiring::mixed, 4);
  run_barrier(cluster);
  EXPECT_TRUE(eventually([&] { return descriptors(is_inheritable_socket) == before; }));
}

TEST(HostProcess, WarmingUpConnectsWithoutAnOperation) {
  Cluster cluster(Wiring::ucx, 1);
  cluster.add();
  const auto before = descriptors(is_connected).size();
  cluster[0].comm.warm_up({{cluster[1].id, cluster[1].comm.address()}, {MemberId{9}, "garbage"}});
  EXPECT_TRUE(eventually([&] { return descriptors(is_connected).size() >= before + 2; }));
  cluster.recover();
  run_barrier(cluster);
}

TEST(HostProcess, RecoveriesLeakNoDescriptors) {
  Cluster cluster(Wiring::shared_memory, 3);
  run_barrier(cluster);
  const std::size_t before = descriptors(anything).size();
  for (int i = 0; i < 20; ++i) {
    cluster.remove(i % 3);
    cluster.add();
    cluster.recover();
    run_barrier(cluster);
  }
  EXPECT_EQ(descriptors(anything).size(), before);
}

TEST(HostProcess, RunningOutOfDescriptorsEndsTheMemberWithTheCause) {
  in_fresh_process([] {
    Cluster cluster(Wiring::shared_memory, 2);
    const rlimit none{0, 0};
    ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &none), 0);
    const std::string message =
        ending_of(Terminated::Reason::failed, [&] { cluster[0].world.barrier(); });
    EXPECT_TRUE(message.ends_with("Too many open files")) << message;
    EXPECT_TRUE(cluster[0].latch.ending());
  });
}

}  // namespace
}  // namespace regroup::test
