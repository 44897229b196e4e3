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

/// Counts one kind of order as it reaches the members.
class Tally {
 public:
  explicit Tally(int expected) : left_(expected) {}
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

class Crowd {
 public:
  Crowd(int world, Address coordinator, const std::string& key)
      : started(world),
        decided(world - ranks_a_host),
        coordinator_(std::move(coordinator)),
        policy_(test::policy_for(world)),
        view_(test::view_of(world, shape, ranks_a_host)),
        reports_(test::reports_of(view_, 10, 2, 100'000'000, 3)),
        lines_(world),
        stages_(world),
        loop_(key) {
    for (Rank rank = 0; rank < world; ++rank) loop_.post([this, rank] { join(rank); });
    loop_.repeat([this] { return beat(); });
    loop_.start("crowd");
  }
  Crowd(const Crowd&) = delete;
  Crowd& operator=(const Crowd&) = delete;
  ~Crowd() {
    loop_.stop([this] {
      for (const auto& line : lines_) line->reset();
    });
  }

  void lose_a_host() {
    loop_.post([this] {
      for (Rank rank = 0; rank < ranks_a_host; ++rank) lines_[rank]->close();
    });
  }

  Tally started;
  Tally decided;

 private:
  enum class Stage : std::uint8_t { calling, welcomed, training };

  void join(Rank rank) {
    lines_[rank] = loop_.dial(coordinator_);
    lines_[rank]->start({[this, rank](std::string_view text) { hear(rank, text); },
                         [this, rank](Connection::Failure, const std::string&) {
                           if (stages_[rank] != Stage::calling) return;
                           loop_.after(policy_.heartbeat_interval(), [this, rank] { join(rank); });
                         }});
    say(rank, test::hello_from(rank, policy_, view_.peer(rank).host));
  }

  void say(Rank rank, const MemberMessage& request) { lines_[rank]->send(wire::encode(request)); }

  void hear(Rank rank, std::string_view text) {
    // Only the first view is this long. Decoding it is the members' work, each on its own core.
    if (stages_[rank] == Stage::welcomed && text.size() > 20 * lines_.size()) {
      stages_[rank] = Stage::training;
      say(rank, reports_[rank].declaration);
      return started.add();
    }
    const CoordinatorMessage order = wire::decode_coordinator_message(text);
    if (std::holds_alternative<Welcome>(order)) stages_[rank] = Stage::welcomed;
    if (std::holds_alternative<Stop>(order)) say(rank, reports_[rank]);
    if (std::holds_alternative<Decision>(order)) decided.add();
  }

  /// A twentieth of the members at a time, as real ones are not in step.
  Duration beat() {
    constexpr int shifts = 20;
    for (Rank rank = shift_++ % shifts; rank < std::ssize(lines_); rank += shifts) {
      if (stages_[rank] == Stage::calling) continue;
      say(rank, Heartbeat{stages_[rank] == Stage::training ? 10 : 0});
    }
    return policy_.heartbeat_interval() / shifts;
  }

  const Address coordinator_;
  const Policy policy_;
  const View view_;
  const std::vector<Report> reports_;
  std::vector<std::shared_ptr<Connection>> lines_;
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
  const Address address{"127.0.0.1", static_cast<std::uint16_t>(free_port())};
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
  Crowd crowd(world, address, key);
  const Duration forming = crowd.started.await() - began;
  std::this_thread::sleep_for(1s);
  const Duration used = processor_time(pid);
  std::this_thread::sleep_for(2s);
  const double load = std::chrono::duration<double>(processor_time(pid) - used) / 2s;
  const std::int64_t resident = mebibytes(pid, "VmRSS:");
  const Time struck = control_time();
  crowd.lose_a_host();
  const Duration recovery = crowd.decided.await() - struck;
  fmt::print("| {} | {} | {:.0f}% | {} | {} | {} |\n", world, in_ms(forming), 100 * load,
             in_ms(recovery), resident, mebibytes(pid, "VmHWM:"));
  ::kill(pid, SIGKILL);  // Or it would tell of every death.
}

}  // namespace
}  // namespace regroup::bench

int main(int argc, char** argv) {
  return regroup::guarded_main([&] {
    regroup::require(argc == 2, "usage: regroup-bench-coordinator RANKS");
    regroup::bench::run(std::stoi(argv[1]));
  });
}
