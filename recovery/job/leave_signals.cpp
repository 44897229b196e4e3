#include "recovery/job/leave_signals.hpp"

#include <unistd.h>

#include <array>
#include <csignal>

namespace regroup {
namespace {

constexpr std::array signals{SIGTERM, SIGUSR1};
std::array<struct sigaction, signals.size()> program_actions;
std::atomic<bool> signalled = false;
std::atomic<pid_t> owner = 0;  // The process that installed the handlers, and not a forked child.

bool is_function(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void on_leave_signal(int number, siginfo_t* info, void* context) {
  const struct sigaction& own = program_actions[number == signals[0] ? 0 : 1];
  if (::getpid() != owner) {
    ::sigaction(number, &own, nullptr);
    std::raise(number);
    return;
  }
  // The program's handler may chain to the handler that it once replaced, which is this function.
  // The flag stops that recursion.
  static std::atomic<bool> is_inside = false;
  signalled = true;
  if (!is_function(own) || is_inside.exchange(true)) return;
  (own.sa_flags & SA_SIGINFO) != 0 ? own.sa_sigaction(number, info, context)
                                   : own.sa_handler(number);
  is_inside = false;
}

struct sigaction action_for(int number) {
  struct sigaction action {};
  ::sigaction(number, nullptr, &action);
  return action;
}

}  // namespace

void LeaveSignals::install() {
  if (!is_installed_) signalled = false;
  owner = ::getpid();
  for (std::size_t i = 0; i < signals.size(); ++i) {
    const struct sigaction present = action_for(signals[i]);
    if (present.sa_sigaction == on_leave_signal) continue;
    program_actions[i] = present;
    struct sigaction action {};
    action.sa_sigaction = on_leave_signal;
    action.sa_flags =
        SA_SIGINFO | (is_function(present) ? present.sa_flags & SA_RESTART : SA_RESTART);
    ::sigaction(signals[i], &action, nullptr);
  }
  is_installed_ = true;
}

LeaveSignals::~LeaveSignals() {
  for (std::size_t i = 0; is_installed_ && i < signals.size(); ++i) {
    if (action_for(signals[i]).sa_sigaction == on_leave_signal) {
      ::sigaction(signals[i], &program_actions[i], nullptr);
    }
  }
}

bool LeaveSignals::received() const noexcept { return is_installed_ && signalled; }

}  // namespace regroup
