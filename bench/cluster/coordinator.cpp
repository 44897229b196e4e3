// regroup-bench-coordinator RANKS: one coordinator, in a process of its own, through the loss of a
// host. Its members are light clients on real TLS connections, which send heartbeats and reports as
// a job with tp 8 and pp 8 would, and hold no state.

#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>

#include "recovery/control/service.hpp"
#include "recovery/control/wire.hpp"
#include "regroup/regroup.hpp"
#include "src/base/check.hpp"
#include "src/base/network_interface.hpp"
#include "tests/support/protocol_samples.hpp"

namespace regroup::bench {
namespace {

using namespace protocol;
using namespace std::chrono_literals;

constexpr int ranks_a_host = 8;
const MeshShape shape{.tp = 8, .pp = 8};

/// Counts one kind of message as it reaches the members, and notes when the last has arrived.
class Countdown {
 public:
  explicit Countdown(int expected) : left_(expected) {}
  void add() {
    if (--left_ == 0) complete_.set_value(control_time());
  }
  Time await() {
    std::future<Time> time = complete_.get_future();
    if (time.wait_for(5min) != std::future_status::ready) throw std::runtime_error("the job hangs");
    return time.get();
  }

 private:
  int left_;
  std::promise<Time> complete_;
};

/// The job's members, all on one event loop.
class LightClients {
 public:
  LightClients(int world, Address coordinator, const std::string& key)
      : started(world),
        decided(world - ranks_a_host),
        coordinator_(std::move(coordinator)),
        policy_(test::policy_for(world)),
        view_(test::view_of(world, shape, ranks_a_host)),
        reports_(test::reports_of(view_, 10, 2, 100'000'000, 3)),
        connections_(world),
        stages_(world),
        loop_(key) {
    for (Rank rank = 0; rank < world; ++rank) loop_.post([this, rank] { join(rank); });
    loop_.repeat([this] { return beat(); });
    loop_.start("clients");
  }
  LightClients(const LightClients&) = delete;
  LightClients& operator=(const LightClients&) = delete;
  ~LightClients() {
    loop_.stop([this] {
      for (const auto& connection : connections_) connection->reset();
    });
  }

  void lose_a_host() {
    loop_.post([this] {
      for (Rank rank = 0; rank < ranks_a_host; ++rank) connections_[rank]->close();
    });
  }

  Countdown started;
  Countdown decided;

 private:
  enum class Stage : std::uint8_t { connecting, welcomed, training };

  void join(Rank rank) {
    connections_[rank] = loop_.dial(coordinator_);
    connections_[rank]->start({[this, rank](std::string_view text) { receive(rank, text); },
                               [this, rank](Connection::Failure, const std::string&) {
                                 if (stages_[rank] != Stage::connecting) return;
                                 loop_.after(policy_.heartbeat_interval(),
                                             [this, rank] { join(rank); });
                               }});
    send(rank, test::hello_from(rank, policy_, view_.peer(rank).host));
  }

  void send(Rank rank, const MemberMessage& message) {
    connections_[rank]->send(wire::encode(message));
  }

  void receive(Rank rank, std::string_view text) {
    // Only the first view is this long. It is not decoded, because real members would each do that
    // on a core of their own.
    if (stages_[rank] == Stage::welcomed && text.size() > 20 * connections_.size()) {
      stages_[rank] = Stage::training;
      send(rank, reports_[rank].declaration);
      return started.add();
    }
    const CoordinatorMessage message = wire::decode_coordinator_message(text);
    if (std::holds_alternative<Welcome>(message)) stages_[rank] = Stage::welcomed;
    if (std::holds_alternative<Stop>(message)) send(rank, reports_[rank]);
    if (std::holds_alternative<Decision>(message)) decided.add();
  }

  /// Sends the heartbeats of a twentieth of the members at a time, because real members are not
  /// synchronised.
  Duration beat() {
    constexpr int shifts = 20;
    for (Rank rank = shift_++ % shifts; rank < std::ssize(connections_); rank += shifts) {
      if (stages_[rank] == Stage::connecting) continue;
      send(rank, Heartbeat{stages_[rank] == Stage::training ? 10 : 0});
    }
    return policy_.heartbeat_interval() / shifts;
  }

  const Address coordinator_;
  const Policy policy_;
  const View view_;
  const std::vector<Report> reports_;
  std::vector<std::shared_ptr<Connection>> connections_;
  std::vector<Stage> stages_;
  int shift_ = 0;
  EventLoop loop_;
};

std::int64_t mebibytes(int pid, std::string_view field) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  std::int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kibibytes;
  }
  return kibibytes / 1024;
}

Duration processor_time(int pid) {
  clockid_t clock = 0;
  timespec time{};
  REGROUP_CHECK(::clock_getcpuclockid(pid, &clock) == 0 && ::clock_gettime(clock, &time) == 0);
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

void run(int world) {
  require(world >= 128 && world % 64 == 0, "the ranks must be a multiple of 64, from 128");
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
  const ReservedPort port;
  const Address address{"127.0.0.1", port.number()};
  const std::string key = random_key();
  const int pid = ::fork();
  if (pid == 0) {
    const Service service(address, key);
    while (true) ::pause();
  }
  const std::shared_ptr<void> reaper(
      nullptr, [pid](void*) { ::kill(pid, SIGKILL), ::waitpid(pid, nullptr, 0); });

  const auto in_ms = [](Duration time) { return time / 1ms; };
  const Time began = control_time();
  LightClients clients(world, address, key);
  const Duration forming = clients.started.await() - began;
  std::this_thread::sleep_for(1s);
  const Duration used = processor_time(pid);
  std::this_thread::sleep_for(2s);
  const double load = std::chrono::duration<double>(processor_time(pid) - used) / 2s;
  const std::int64_t resident = mebibytes(pid, "VmRSS:");
  const Time lost_at = control_time();
  clients.lose_a_host();
  const Duration recovery = clients.decided.await() - lost_at;
  fmt::print("| {} | {} | {:.0f}% | {} | {} | {} |\n", world, in_ms(forming), 100 * load,
             in_ms(recovery), resident, mebibytes(pid, "VmHWM:"));
  ::kill(pid, SIGKILL);  // Otherwise the coordinator would log the death of every client.
}

}  // namespace
}  // namespace regroup::bench

int main(int argc, char** argv) {
  return regroup::guarded_main([&] {
    regroup::require(argc == 2, "usage: regroup-bench-coordinator RANKS");
    regroup::bench::run(std::stoi(argv[1]));
  });
}
