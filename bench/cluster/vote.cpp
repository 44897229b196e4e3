// regroup-bench-vote STEPS: runs steps that contain nothing but the vote. Rank 0 prints "begun"
// before the steps and "ended" after them. Each time it waits for a file of that name, so that
// scale.py can read its counters.

#include <cstdio>
#include <filesystem>
#include <string>
#include <thread>

#include "regroup/regroup.hpp"

int main(int argc, char** argv) {
  return regroup::guarded_main([&] {
    if (argc != 2) throw regroup::UsageError("usage: regroup-bench-vote STEPS");
    const std::int64_t steps = std::stoll(argv[1]);
    regroup::Job job = regroup::Job::join();
    job.run(steps + 2, [&](regroup::Step& step) {
      if (job.rank() != 0 || (step.number() != 2 && step.number() != steps + 2)) return;
      const std::string mark = step.number() == 2 ? "begun" : "ended";
      std::printf("%s\n", mark.c_str());
      std::fflush(stdout);
      while (!std::filesystem::exists(mark)) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    });
  });
}
