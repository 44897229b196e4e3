#include "recovery/job/stack_dumper.hpp"

#include <unistd.h>

#include <future>

#include "src/base/check.hpp"
#include "src/base/posix.hpp"
#include "src/health/stack.hpp"

namespace regroup {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_hook_bytes = std::size_t{32} << 10;

}  // namespace

void StackDumper::follow_this_thread() noexcept { thread_id_ = kernel_thread_id(); }

bool StackDumper::follows_this_thread() const noexcept { return thread_id_ == kernel_thread_id(); }

Registration StackDumper::add(Hook hook) {
  require(hook != nullptr, "a hook cannot be empty");
  auto entry = std::make_shared<Hook>(std::move(hook));
  const std::lock_guard lock(mutex_);
  std::erase_if(hooks_, [](const auto& known) { return known.expired(); });
  hooks_.push_back(entry);
  return Registration(std::move(entry));
}

std::string StackDumper::dump() {
  std::string text;
  try {
    text = run_hooks().substr(0, max_hook_bytes);
  } catch (const std::exception& error) {
    text = fmt::format("a hang hook has failed: {}", error.what());
  } catch (...) {
    text = "a hang hook has failed";
  }
  if (!text.empty() && !text.ends_with('\n')) text += '\n';
  return text + stack_of(thread_id_, 1s);
}

/// A hook may block for ever on a lock that the stuck thread holds. So the hooks run on a detached
/// thread, which is abandoned if they do not return in time.
std::string StackDumper::run_hooks() {
  const std::lock_guard lock(mutex_);
  if (hooks_.empty()) return {};
  const auto task = std::make_shared<std::packaged_task<std::string()>>([hooks = hooks_] {
    std::string text;
    for (const std::weak_ptr<Hook>& entry : hooks) {
      if (const std::shared_ptr<Hook> hook = entry.lock()) text += (*hook)();
      if (!text.empty() && !text.ends_with('\n')) text += '\n';
    }
    return text;
  });
  std::future<std::string> answer = task->get_future();
  start_thread("regroup-hook", [task] { (*task)(); }).detach();
  return answer.wait_for(500ms) == std::future_status::ready ? answer.get()
                                                             : "a hang hook has not returned";
}

}  // namespace regroup
