#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "regroup/types.hpp"

namespace regroup::device {

/// The pauses of one polling loop, on one thread. Regroup polls CUDA and NCCL because their own
/// waits can be neither interrupted nor given a timeout.
class Backoff {
 public:
  Duration elapsed() const { return std::chrono::steady_clock::now() - start_; }

  /// Yields at first. Later it sleeps for a sixteenth of the time waited so far, up to 1 ms, so the
  /// loop ends at most that much too late.
  void pause() const {
    using namespace std::chrono_literals;
    const Duration waited = elapsed();
    if (waited < 200us) return std::this_thread::yield();
    std::this_thread::sleep_for(std::min<Duration>(waited / 16, 1ms));
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace regroup::device
