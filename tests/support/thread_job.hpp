#pragma once

#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "recovery/control/service.hpp"
#include "regroup/job.hpp"

namespace regroup::test {

/// Runs a job whose ranks are threads of this process, and rethrows the lowest rank's exception.
inline void run_ranks(int ranks, Options options, const std::function<void(Job&)>& program) {
  options.job_key = "the key of this test";
  Service service({"127.0.0.1"}, options.job_key);
  service.expect_newcomers(false);
  options.coordinator = to_string(service.address());
  options.world_size = ranks;

  std::vector<std::exception_ptr> failures(ranks);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (Rank rank = 0; rank < ranks; ++rank) {
    options.rank = rank;
    threads.emplace_back([options, &program, &failure = failures[rank]] {
      try {
        Job job = Job::join(options);
        program(job);
      } catch (...) {
        failure = std::current_exception();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace regroup::test
