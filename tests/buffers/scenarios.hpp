#pragma once

#include <gmock/gmock.h>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {

/// A job of buffers_worker. The reference run does not get `variant`, so the job is compared with a
/// fault-free run on the host that adopts no buffers.
inline Config adopting(int workers, const Words& variant, const std::string& inject,
                       const Words& mesh = {}) {
  return {.workers = workers,
          .inject = inject,
          .program = Words{program("buffers_worker"), "--steps", "10"} + mesh,
          .extra_args = variant};
}

inline void expect_success(Scenario& job, const std::vector<int>& worlds) {
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), worlds);
}

/// Expects that at least that many memory faults were found, and repaired with no roll-back and no
/// new process.
inline void expect_repaired_in_place(const Scenario& job, int faults) {
  EXPECT_EQ(job.pids_at(10), job.pids_at(1));
  EXPECT_GE(std::ssize(job.journals().faults(Cause::memory)), faults);
  EXPECT_THAT(job.journals().decisions(strategy::roll_back), testing::IsEmpty());
}

}  // namespace regroup::chaos
