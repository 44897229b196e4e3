#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "regroup/state.hpp"
#include "src/base/check.hpp"

namespace regroup {

/// A list of the program's hooks. Each stays in the list while its Registration lives, and counts
/// as dropped after that. For the training thread.
template <class... Args>
class HookList {
 public:
  using Hook = std::function<void(Args...)>;

  Registration add(Hook hook) {
    require(hook != nullptr, "a hook cannot be empty");
    forget_dropped();
    auto entry = std::make_shared<Hook>(std::move(hook));
    hooks_.push_back(entry);
    return Registration(std::move(entry));
  }

  void run(Args... args) const {
    // This loops by index, because a hook may add another.
    for (std::size_t i = 0; i < hooks_.size(); ++i) {
      if (const std::shared_ptr<Hook> hook = hooks_[i].lock()) (*hook)(args...);
    }
  }

  bool any_dropped() const { return std::any_of(hooks_.begin(), hooks_.end(), is_dropped); }
  void forget_dropped() { std::erase_if(hooks_, is_dropped); }

 private:
  static bool is_dropped(const std::weak_ptr<Hook>& hook) { return hook.expired(); }

  std::vector<std::weak_ptr<Hook>> hooks_;
};

}  // namespace regroup
