#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "regroup/state.hpp"

namespace regroup {

/// Describes where the training thread of a hung member is, with the output of the program's
/// Job::on_hang() hooks and a native stack. Any thread.
class StackDumper {
 public:
  using Hook = std::function<std::string()>;

  /// Makes the calling thread the one whose stack dump() takes: the training thread.
  void follow_this_thread() noexcept;
  bool follows_this_thread() const noexcept;

  Registration add(Hook hook);

  /// Returns the text from the hooks, followed by the stack. It blocks for about 1.5 s at most.
  std::string dump();

 private:
  std::string run_hooks();

  std::atomic<int> thread_id_ = 0;
  std::mutex mutex_;  ///< Guards `hooks_`.
  std::vector<std::weak_ptr<Hook>> hooks_;
};

}  // namespace regroup
