#include "recovery/job/long_phases.hpp"

#include <algorithm>
#include <list>
#include <mutex>

#include "src/base/check.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

constexpr std::size_t max_name_bytes = 200;
constexpr Duration longest_limit = std::chrono::hours(365 * 24);

}  // namespace

/// Shared with every OpenPhase, since those may outlive the job.
struct LongPhases::State {
  struct Phase {
    std::string name;
    Clock::time_point began;
    Clock::time_point due;
    bool is_background = false;  ///< Another thread than the training thread has begun it.
  };

  /// Consecutive background phases, with no gap between them that is long enough to detect a hang.
  struct Series {
    std::int64_t step = -1;
    Clock::time_point began;
    Clock::time_point last_ended;
  };

  std::mutex mutex;                   // Guards all the fields below.
  trace::Journal* journal = nullptr;  // Null once the job is gone.
  Duration op_timeout{};
  std::list<Phase> open;
  Series series;
  Clock::time_point extended_deadline;  // The extension that ended phases have left.
};

/// Keeps a phase in State::open while it lives.
class LongPhases::OpenPhase {
 public:
  OpenPhase(std::shared_ptr<State> state, State::Phase phase) : state_(std::move(state)) {
    const std::lock_guard lock(state_->mutex);
    phase_ = state_->open.insert(state_->open.end(), std::move(phase));
  }
  OpenPhase(const OpenPhase&) = delete;
  OpenPhase& operator=(const OpenPhase&) = delete;

  ~OpenPhase() {
    const std::lock_guard lock(state_->mutex);
    const Clock::time_point now = Clock::now();
    const Clock::time_point ended = phase_->is_background ? std::min(now, phase_->due) : now;
    state_->extended_deadline = std::max(state_->extended_deadline, ended + state_->op_timeout);
    if (phase_->is_background) state_->series.last_ended = now;
    if (state_->journal != nullptr) {
      state_->journal->record(trace::Marked{std::move(phase_->name), now - phase_->began});
    }
    state_->open.erase(phase_);
  }

 private:
  const std::shared_ptr<State> state_;
  std::list<State::Phase>::iterator phase_;
};

LongPhases::LongPhases(trace::Journal& journal, Duration op_timeout)
    : state_(std::make_shared<State>()) {
  state_->journal = &journal;
  state_->op_timeout = op_timeout;
}

LongPhases::~LongPhases() {
  const std::lock_guard lock(state_->mutex);
  state_->journal = nullptr;
}

Registration LongPhases::begin(std::string name, Duration limit, bool is_training_thread,
                               std::int64_t step) {
  require(!name.empty() && name.size() <= max_name_bytes,
          "a long phase needs a name of 1 to {} bytes", max_name_bytes);
  require(limit > Duration::zero() && limit <= longest_limit,
          "the limit of long phase {} is {}, not above 0 and up to {}", quote(name),
          format_duration(limit), format_duration(longest_limit));
  const Clock::time_point now = Clock::now();
  State::Phase phase{std::move(name), now, now + limit, !is_training_thread};
  if (phase.is_background) {
    const std::lock_guard lock(state_->mutex);
    State::Series& series = state_->series;
    const bool has_paused = std::ranges::none_of(state_->open, &State::Phase::is_background) &&
                            now > series.last_ended + 2 * state_->op_timeout;
    if (step != series.step || has_paused) series = {step, now, now};
    phase.due = series.began + limit;
  }
  return Registration(std::make_shared<OpenPhase>(state_, std::move(phase)));
}

LongPhases::Extension LongPhases::extension() const {
  const std::lock_guard lock(state_->mutex);
  Extension extension{state_->open.empty() ? "" : state_->open.back().name,
                      state_->extended_deadline};
  for (const State::Phase& phase : state_->open) {
    extension.until = std::max(extension.until, phase.due);
  }
  return extension;
}

}  // namespace regroup
