#include "src/trace/events.hpp"

#include <algorithm>
#include <cmath>

namespace regroup::trace {
namespace {

const char* name_of(Terminated::Reason reason) {
  using enum Terminated::Reason;
  switch (reason) {
    case finished: return "finished";
    case drained: return "drained";
    case stopped: return "stopped";
    case evicted: return "evicted";
    case refused: return "refused";
    case mismatch: return "mismatch";
    case state_lost: return "state lost";
    case failed: break;
  }
  return "failed";
}

}  // namespace

Ended Ended::of(Terminated::Reason reason, std::string message) {
  return {name_of(reason), std::move(message)};
}

std::string_view to_string(Phase phase) noexcept {
  switch (phase) {
    case Phase::stop: return "stop";
    case Phase::agree: return "agree";
    case Phase::rebuild: return "rebuild";
    case Phase::repair: return "repair";
    case Phase::resume: return "resume";
    case Phase::save: return "save";
    case Phase::standby: break;
  }
  return "standby";
}

void Summary::add(double value) noexcept {
  add(std::isfinite(value) ? Summary{1, value, value, value} : Summary{.non_finite = 1});
}

void Summary::add(const Summary& other) noexcept {
  non_finite += other.non_finite;
  if (other.count == 0) return;
  min = count == 0 ? other.min : std::min(min, other.min);
  max = count == 0 ? other.max : std::max(max, other.max);
  count += other.count;
  mean = std::lerp(mean, other.mean, static_cast<double>(other.count) / static_cast<double>(count));
}

}  // namespace regroup::trace
