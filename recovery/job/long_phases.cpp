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

void check_phase(const std::string& name, Duration limit) {
  require(!name.empty() && name.size() <= max_name_bytes,
          "a long phase needs a name of 1 to {} bytes", max_name_bytes);
  require(limit > Duration::zero() && limit <= longest_limit,
          "the limit of long phase {} is {}, not above 0 and up to {}", quote(name),
          format_duration(limit), format_duration(longest_limit));
}

}  // namespace

struct LongPhases::State {
  struct Phase {
    std::string name;
    Clock::time_point began;
    Clock::time_point due;
    bool is_aside = false;
  };

  /// Marks of other threads, with no pause between them in which a hang would be found.
  struct Series {
    std::int64_t step = -1;
    Clock::time_point began;
    Clock::time_point last_ended;
  };

  std::mutex mutex;
  trace::Journal* journal = nullptr;  // Null once the job is gone.
  Duration aftermath{};
  std::list<Phase> open;
  Series series;
  Clock::time_point extended_deadline;  // By those that have ended.
};

class LongPhases::Mark {
 public:
  Mark(std::shared_ptr<State> state, State::Phase phase) : state_(std::move(state)) {
    const std::lock_guard lock(state_->mutex);
    phase_ = state_->open.insert(state_->open.end(), std::move(phase));
  }
  Mark(const Mark&) = delete;
  Mark& operator=(const Mark&) = delete;

  ~Mark() {
    const std::lock_guard lock(state_->mutex);
    const Clock::time_point now = Clock::now();
    const Clock::time_point ended = phase_->is_aside ? std::min(now, phase_->due) : now;
    state_->extended_deadline = std::max(state_->extended_deadline, ended + state_->aftermath);
    if (phase_->is_aside) state_->series.last_ended = now;
    if (state_->journal != nullptr) {
      state_->journal->record(trace::Marked{std::move(phase_->name), now - phase_->began});
    }
    state_->open.erase(phase_);
  }

 private:
  const std::shared_ptr<State> state_;
  std::list<State::Phase>::iterator phase_;
};

LongPhases::LongPhases(trace::Journal& journal, Duration aftermath)
    : state_(std::make_shared<State>()) {
  state_->journal = &journal;
  state_->aftermath = aftermath;
}

LongPhases::~LongPhases() {
  const std::lock_guard lock(state_->mutex);
  state_->journal = nullptr;
}

Registration LongPhases::begin(std::string name, Duration limit) {
  check_phase(name, limit);
  const Clock::time_point now = Clock::now();
  return Registration(
      std::make_shared<Mark>(state_, State::Phase{std::move(name), now, now + limit}));
}

Registration LongPhases::begin_aside(std::string name, Duration limit, std::int64_t step) {
  check_phase(name, limit);
  const Clock::time_point now = Clock::now();
  std::unique_lock lock(state_->mutex);
  State::Series& series = state_->series;
  const bool has_paused = std::ranges::none_of(state_->open, &State::Phase::is_aside) &&
                          now > series.last_ended + 2 * state_->aftermath;
  if (step != series.step || has_paused) series = {step, now, now};
  State::Phase phase{std::move(name), now, series.began + limit, true};
  lock.unlock();
  return Registration(std::make_shared<Mark>(state_, std::move(phase)));
}

LongPhases::Extension LongPhases::excuse() const {
  const std::lock_guard lock(state_->mutex);
  Extension excuse{state_->open.empty() ? "" : state_->open.back().name, state_->extended_deadline};
  for (const State::Phase& phase : state_->open) {
    excuse.until = std::max(excuse.until, phase.due);
  }
  return excuse;
}

}  // namespace regroup
