#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "regroup/state.hpp"

namespace regroup {

/// Says where the training thread of a hung member is. Any thread.
class StackDumper {
 public:
  using Hook = std::function<std::string()>;

  /// The caller is the training thread from now on.
  void follow_this_thread() noexcept;
  bool follows_this_thread() const noexcept;

  Registration add(Hook hook);

  /// What the hooks return, then the stack. It takes little over a second at most.
  std::string dump();

 private:
  std::string ask_hooks();

  std::atomic<int> thread_id_ = 0;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Hook>> hooks_;
};

}  // namespace regroup
