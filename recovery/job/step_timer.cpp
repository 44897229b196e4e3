#include "recovery/job/step_timer.hpp"

#include <algorithm>

namespace regroup {
namespace {

using namespace std::chrono_literals;

/// The least time from the start of one timed step to the next. It also keeps a short disturbance
/// from spanning so many timed steps that a rank is taken for a straggler.
constexpr Duration least_rest = 100ms;

/// The extra rest for each of the stopwatch's system calls, about 500 times what such a call takes.
constexpr Duration rest_per_call = 500us;

}  // namespace

void StepTimer::begin_attempt(const protocol::StepTiming& timing) {
  end_attempt();
  timing_ = timing;
  phase_ = 0;
  phase_began_ = {};
  is_agreed_ = std::exchange(is_next_agreed_, false);
  is_running_ = is_agreed_ || hook_;
  if (is_agreed_) rests_until_ = std::chrono::steady_clock::now() + least_rest;
  if (is_running_) stopwatch_->start();
}

void StepTimer::record_phase() {
  if (hook_) hook_(phase_, stopwatch_->read().own - phase_began_);
  const Stopwatch::Reading now = stopwatch_->read();
  timing_.own.at(phase_) = std::max(now.own - std::exchange(phase_began_, now.own), Duration());
  // The rest is extended after the compute phase, which has most of the operations and so most of
  // the system calls. That is in time for the vote, which asks is_resting().
  if (++phase_ == 1 && is_agreed_) rests_until_ += now.system_calls * rest_per_call;
  if (phase_ < timing_.own.size() || !is_agreed_) return;
  timing_.waited = std::max(now.waited, Duration());
  const std::lock_guard lock(mutex_);
  timings_.push_back(timing_);
}

std::vector<protocol::StepTiming> StepTimer::take_timings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(timings_, {});
}

}  // namespace regroup
