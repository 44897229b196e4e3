// blame_worker: a program whose ranks keep each other waiting, in the way that its argument names.

#include <unistd.h>

#include <array>
#include <future>
#include <random>
#include <string>
#include <thread>

#include "regroup/regroup.hpp"

namespace regroup::blame {
namespace {

using namespace std::chrono_literals;
using std::this_thread::sleep_for;

void reduce(const Group& group) {
  std::array<float, 4> values{};
  group.all_reduce(values);
}

[[gnu::noinline]] void load_a_batch_for_ever() {
  while (::pause() != 0) continue;
}

/// In step 3, ranks 1 and 2 take their two groups in the other order.
void cycle(Job& job) {
  job.set_mesh({.tp = 2});
  job.run(5, [&](Step& step) {
    const bool swaps = step.number() == 3 && (job.rank() == 1 || job.rank() == 2);
    reduce(job.group(swaps ? "dp" : "tp"));
    reduce(job.group(swaps ? "tp" : "dp"));
  });
}

/// Rank 1 is stuck outside the library, with a barrier under way that waits for rank 0. Rank 0
/// waits for rank 1 in another group. That looks like a cycle, but only rank 1 is to blame.
void stuck_with_work(Job& job) {
  const Group first = job.group({0, 1});
  const Registration hook = job.on_hang([] { return "reading shard 17"; });
  job.run(5, [&](Step& step) {
    if (step.number() != 3 || job.generation() != 0) return;
    if (job.rank() == 1) {
      const Work work = job.world().batch().barrier().start();
      load_a_batch_for_ever();
    }
    if (job.rank() == 0) reduce(first);
    job.world().barrier();
  });
}

/// Rank 0 is late for a send, while another of its threads waits for the answer to that send. If it
/// `deadlocks`, the timeout of that other thread reaches the training thread, which never gets to
/// the send. Otherwise the training thread goes on to the send after the timeout, which shows that
/// it was only late.
void exchange(Job& job, bool deadlocks) {
  const Group world = job.world();
  job.run(3, [&](Step& step) {
    std::array<float, 1> question{};
    std::array<float, 1> answer{};
    if (job.rank() == 1) {
      world.recv(question, 0);
      world.send(answer, 0);
      return;
    }
    auto answered = std::async(std::launch::async, [&] { world.recv(answer, 1); });
    const bool is_late = step.number() == 2 && job.generation() == 0;
    if (is_late) deadlocks ? answered.get() : answered.wait();  // Until the timeout.
    world.send(question, 1);
    answered.get();
  });
}

/// Rank 0 hangs, while another of its threads marks one short phase after another.
void hang_behind_marks(Job& job) {
  job.run(3, [&](Step& step) {
    if (step.number() != 2 || job.rank() != 0 || job.generation() != 0) return;
    const std::jthread uploader([&] {
      while (true) {
        const Registration phase = job.long_phase("upload", 500ms);
        sleep_for(20ms);
      }
    });
    load_a_batch_for_ever();
  });
}

/// Rank 0 evaluates for two operation timeouts, within its limit, while the others wait.
void evaluate(Job& job) {
  job.run(3, [&](Step& step) {
    if (step.number() != 2 || job.rank() != 0) return;
    const Registration phase = job.long_phase("evaluation", 1min);
    sleep_for(2 * job.options().op_timeout);
  });
}

void overstay(Job& job) {
  job.run(3, [&](Step& step) {
    if (step.number() != 2 || job.rank() != 0 || job.generation() != 0) return;
    const Registration phase = job.long_phase("evaluation", 2 * job.options().op_timeout);
    load_a_batch_for_ever();
  });
}

/// Steps until the file "finish" exists. Shares are uneven, the last stage has twice the work, and
/// now and then a rank is held up. The work is mostly sleep, so that the machine's load does not
/// affect the timings.
void uneven_steps(Job& job) {
  job.set_mesh({.pp = 2});
  job.set_batching({.microbatches = 7});
  std::array<std::int64_t, 1> last_step{};
  const Registration kept = job.protect("last", last_step, Protection::rewound, job.world());
  std::mt19937 random(static_cast<std::uint32_t>(job.member()));
  const auto body = [&](Step& step) {
    const int stage = job.mesh().coordinates(job.rank()).pp;
    sleep_for(std::ssize(step.microbatches()) * (stage + 1) * 5ms);
    if (random() % 16 == 0) sleep_for(random() % 20 * 1ms);
    std::array<int, 1> finishes{::access("finish", F_OK) == 0 ? 1 : 0};
    job.world().all_reduce(finishes);
    if (finishes[0] > 0) last_step[0] = step.number();
    step.on_update([] { sleep_for(1ms); });
  };
  for (std::int64_t last = 5; last_step[0] == 0; last += 5) job.run(last, body);
}

}  // namespace
}  // namespace regroup::blame

int main(int argc, char** argv) {
  using namespace regroup::blame;
  return regroup::guarded_main([&] {
    const std::string name = argc == 2 ? argv[1] : "";
    regroup::Job job = regroup::Job::join();
    if (name == "cycle") return cycle(job);
    if (name == "stuck-with-work") return stuck_with_work(job);
    if (name == "late-with-thread") return exchange(job, false);
    if (name == "cycle-with-thread") return exchange(job, true);
    if (name == "hang-behind-marks") return hang_behind_marks(job);
    if (name == "evaluate") return evaluate(job);
    if (name == "overstay") return overstay(job);
    if (name == "uneven-steps") return uneven_steps(job);
    throw regroup::UsageError("blame_worker does not know '" + name + "'");
  });
}
