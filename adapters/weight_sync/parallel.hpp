#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <system_error>
#include <thread>
#include <vector>

#include "src/base/posix.hpp"

namespace regroup::sync {

/// Calls `work` with each index below `buckets`. `work` must not throw. One core cannot copy as
/// fast as memory allows, so for a long pass a few short-lived threads, "regroup-copy", help the
/// caller.
template <class Work>
void in_parallel(std::size_t buckets, const Work& work) {
  constexpr std::size_t most_threads = 4;
  constexpr std::size_t batch = 16;
  std::atomic<std::size_t> next = 0;
  const auto share = [&]() noexcept {
    for (std::size_t first = 0; (first = next.fetch_add(batch)) < buckets;) {
      for (std::size_t i = first; i < std::min(first + batch, buckets); ++i) work(i);
    }
  };
  const std::size_t threads = std::min<std::size_t>(
      {most_threads, std::thread::hardware_concurrency(), buckets / (2 * batch)});
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (helpers.size() + 1 < threads) helpers.push_back(start_thread("regroup-copy", share));
  } catch (const std::system_error&) {
    share();  // Without more threads, the pass only takes longer.
  }
  share();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace regroup::sync
