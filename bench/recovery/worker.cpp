// regroup-recovery-worker PARAMETERS STEPS: holds AdamW's state for that many parameters, computes
// nothing, and prints what `bench/compare repair` measures, as lines of JSON.

#include <fmt/core.h>
#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <thread>

#include "regroup/regroup.hpp"

namespace regroup::bench {
namespace {

using Clock = std::chrono::steady_clock;

double seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

void print(const std::string& fields) {
  fmt::print("{{{}}}\n", fields);
  std::fflush(stdout);
}

/// A line of /proc/self/status, in bytes.
std::int64_t memory(const std::string& key) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != key;) continue;
  std::int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

/// Holds the sharded state, and times recoveries, checkpoint pauses and plain copies of that state.
class Worker {
 public:
  Worker(Job& job, std::size_t parameters) : job_(job) {
    const auto fill = [](std::size_t offset, Buffer values) {
      const std::span floats(static_cast<float*>(values.data()), values.count());
      for (float& value : floats) value = static_cast<float>(offset++);
    };
    for (const char* name : {"master", "exp_avg", "exp_avg_sq"}) {
      states_.push_back(
          job.shard(name, {.count = parameters, .granule = 1024, .initialize = fill}, job.world()));
    }
    hook_ = job.after_recovery([this](const Recovery& recovery) { report(recovery); });
  }

  void run(std::int64_t steps) {
    job_.run(steps, [this](Step& step) {
      if (step.number() > 1 && job_.generation() == 0) {
        print(fmt::format(R"("after_step": {}, "pause": {})", step.number() - 1,
                          seconds(Clock::now() - committed_at_)));
      }
      await_checkpoint(step.number() - 1);
      held_ = bytes_held();
      step.on_commit([this] { committed_at_ = Clock::now(); });
    });
    job_.once([this] { time_copies(); });
  }

 private:
  std::size_t bytes_held() const {
    std::size_t bytes = 0;
    for (const Copy& copy : states_.front().copies()) bytes += copy.values.bytes();
    return bytes * states_.size();
  }

  void report(const Recovery& recovery) {
    is_newcomer_ = held_ == 0;
    print(fmt::format(R"("received": {}, "seconds": {}, "old": {}, "new": {}, "peak": {})",
                      recovery.bytes_received, seconds(recovery.duration), held_, bytes_held(),
                      memory("VmHWM:") - resident_at_start_));
  }

  /// Waits until the checkpoint of `step` is finalized, if one is due. In a real job the steps
  /// between two checkpoints take longer than writing one, and these empty steps must not overtake
  /// the writer.
  void await_checkpoint(std::int64_t step) const {
    const Options& options = job_.options();
    if (step == 0 || options.checkpoint_every == 0 || step % options.checkpoint_every != 0) return;
    const auto deadline = Clock::now() + options.op_timeout;
    for (std::int64_t saved = 0; saved != step;) {
      if (Clock::now() > deadline) throw std::runtime_error("the checkpoint was never published");
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      std::ifstream(options.checkpoint_dir / "latest_checkpointed_iteration.txt") >> saved;
    }
  }

  /// Copies this member's first `copies` replica ranges of each state to `target`. Returns the
  /// seconds taken.
  double time_copy(std::size_t copies, std::byte* target) const {
    const auto began = Clock::now();
    for (const ShardedState& state : states_) {
      for (const Copy& copy : state.copies().first(copies)) {
        std::memcpy(target, copy.values.data(), copy.values.bytes());
        target += copy.values.bytes();
      }
    }
    return seconds(Clock::now() - began);
  }

  /// Times plain memory copies, as a baseline. A newcomer copies alone, because it received its
  /// state alone. In a job that saves checkpoints all ranks copy at once, because they all pause at
  /// once.
  void time_copies() const {
    const std::size_t bytes = bytes_held();
    for (const bool huge : {false, true}) {
      void* pages =
          ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (pages == MAP_FAILED) throw std::bad_alloc();
      ::madvise(pages, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
      auto* target = static_cast<std::byte*>(pages);
      if (is_newcomer_) {
        print(fmt::format(R"("{}": {})", huge ? "fresh_huge_pages" : "fresh_pages",
                          bytes / time_copy(states_.front().copies().size(), target)));
      } else if (huge && job_.options().checkpoint_every > 0) {
        job_.world().barrier();
        const double fresh = time_copy(1, target);
        job_.world().barrier();
        print(fmt::format(R"("first_copy": {}, "copy": {})", fresh, time_copy(1, target)));
      }
      job_.world().barrier();
      ::munmap(pages, bytes);
    }
  }

  Job& job_;
  const std::int64_t resident_at_start_ = memory("VmRSS:");
  std::vector<ShardedState> states_;
  Registration hook_;
  Clock::time_point committed_at_;
  std::size_t held_ = 0;
  bool is_newcomer_ = false;
};

}  // namespace
}  // namespace regroup::bench

int main(int argc, char** argv) {
  return regroup::guarded_main([&] {
    if (argc != 3) throw regroup::UsageError("usage: regroup-recovery-worker PARAMETERS STEPS");
    auto job = regroup::Job::join();
    regroup::bench::Worker(job, std::stoull(argv[1])).run(std::stoll(argv[2]));
  });
}
