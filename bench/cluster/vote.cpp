// regroup-bench-vote STEPS: steps with nothing in them but the vote. Before them rank 0 prints
// "begun", and after them "ended". Each time it waits for a file of that name.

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
