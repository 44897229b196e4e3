// Fits a straight line on any number of workers, and gets the same answer if some are killed:
//
//   REGROUP_INJECT=kill@rank=1,step=150 regroup run -n 3 -- regroup-first

#include <array>
#include <cstdio>
#include <random>
#include <regroup/regroup.hpp>

void fit() {
  auto job = regroup::Job::join();  // A spare waits here for a rank.
  job.set_batching({.microbatches = 12});

  std::array<float, 2> line{};  // Slope and intercept, which the optimizer rewrites in each step.
  regroup::ReplicaOptimizer optimizer(job, job.group("dp"), {{"line", line}},
                                      {.lr = 0.03, .weight_decay = 0}, {.exact = true});

  // After a fault, run() recovers and calls the body again, with this rank's new share of the work.
  job.run(500, [&](regroup::Step& step) {
    for (const regroup::MicrobatchId id : step.microbatches()) {
      std::mt19937_64 random(step.seed(id));  // Data depends on the microbatch, never on the rank.
      const float x = std::normal_distribution<float>()(random);
      const float error = line[0] * x + line[1] - (3 * x - 2);
      optimizer.add_loss(step, error * error);
      optimizer.accumulate(step, std::array{2 * error * x, 2 * error});
    }
    const double loss = optimizer.step(step).loss;
    step.commit();  // The ranks vote. The rest runs once on every survivor, or on none.

    if (job.rank() == 0 && step.number() % 100 == 0) {
      std::printf("step %d on %d ranks: loss %.3e\n", static_cast<int>(step.number()),
                  job.world_size(), loss);
      std::fflush(stdout);
    }
  });
  if (job.rank() == 0) std::printf("y = %.6f x %+.6f\n", line[0], line[1]);
}

int main() { return regroup::guarded_main(fit); }
