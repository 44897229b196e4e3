// regroup-bench-footprint memory GROUPS BYTES: prints how much memory Regroup has taken in the
// worst rank, once it has run all_reduces of that size on each of that many groups.
//
// regroup-bench-footprint computing|waiting SECONDS: for that long, every rank sleeps outside
// Regroup, or all but rank 0 wait for it in a barrier.

#include <fmt/core.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "regroup/regroup.hpp"

namespace regroup::bench {
namespace {

/// Private memory, and this process's share of shared memory. Code does not count.
std::int64_t own_bytes() {
  std::ifstream totals("/proc/self/smaps_rollup");
  std::int64_t bytes = 0;
  for (std::string word; totals >> word;) {
    std::int64_t kibibytes = 0;
    if (word == "Pss_Anon:" || word == "Pss_Shmem:") totals >> kibibytes;
    bytes += kibibytes * 1024;
  }
  return bytes;
}

void memory(int groups, std::size_t bytes) {
  // With this many calls, even small messages touch every slot of a channel.
  constexpr int calls = 4;
  std::vector<float> values(bytes / sizeof(float));
  const std::int64_t before = own_bytes();

  Job job = Job::join();
  std::vector<Rank> everyone(job.world_size());
  std::iota(everyone.begin(), everyone.end(), 0);
  for (int i = 0; i < groups; ++i) {
    const Group group = job.group(everyone);
    for (int call = 0; call < calls; ++call) group.all_reduce(values);
  }
  job.world().barrier();
  std::array taken{own_bytes() - before};
  job.world().all_reduce(taken, ReduceOp::max);
  if (job.rank() == 0) fmt::print("{{\"bytes\": {}}}\n", taken[0]);
}

void idle(bool others_wait, std::chrono::seconds duration) {
  Job job = Job::join();
  job.world().barrier();
  fmt::print("{{\"rank\": {}}}\n", job.rank());
  std::fflush(stdout);
  if (job.rank() == 0 || !others_wait) std::this_thread::sleep_for(duration);
  job.world().barrier();
}

}  // namespace
}  // namespace regroup::bench

int main(int argc, char** argv) {
  return regroup::guarded_main([&] {
    const std::string_view mode = argc > 1 ? argv[1] : "";
    if (mode == "memory" && argc == 4) {
      regroup::bench::memory(std::stoi(argv[2]), std::stoull(argv[3]));
    } else if ((mode == "computing" || mode == "waiting") && argc == 3) {
      regroup::bench::idle(mode == "waiting", std::chrono::seconds(std::stoi(argv[2])));
    } else {
      throw regroup::UsageError(
          "usage: regroup-bench-footprint memory GROUPS BYTES, or computing|waiting SECONDS");
    }
  });
}
