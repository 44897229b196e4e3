#include "src/trace/journal.hpp"

#include <mutex>
#include <optional>

#include "src/base/log.hpp"
#include "src/trace/clock.hpp"
#include "src/trace/journal_writer.hpp"
#include "src/trace/nvtx.hpp"
#include "src/trace/step_tally.hpp"

namespace regroup::trace {
namespace {

/// A program may mark a phase in every step, which would flood the journal. After this many marks,
/// a mark is kept only if it lasted at least 1/marks_kept of the journal's age. That is about one
/// pixel in a report.
constexpr int marks_kept = 2000;

/// How long a member's start, and any journal's end, wait for a run folder that has stalled.
constexpr Duration disk_timeout = std::chrono::seconds(5);

/// Ends `range`, and starts a new one unless `name` is empty.
void restart(nvtx::Range& range, const std::string& name) {
  nvtx::end(std::exchange(range, nvtx::Range::none));
  if (!name.empty() && nvtx::attached()) range = nvtx::start(name.c_str());
}

}  // namespace

class Journal::Impl {
 public:
  void append(std::optional<Stamped> stamped, bool urgent) {
    if (stamped && writer) writer->append(std::move(*stamped), urgent);
  }

  void follow(const Event& event) {
    if (const auto* assigned = std::get_if<RankAssigned>(&event)) {
      tally.set_generation(assigned->generation);
    } else if (const auto* entered = std::get_if<Entered>(&event)) {
      restart(phase_range, fmt::format("recovery: {}", to_string(entered->phase)));
    } else if (std::holds_alternative<Recovered>(event) || std::holds_alternative<Ended>(event)) {
      restart(phase_range, {});
    }
  }

  const Duration opened = now();
  std::shared_ptr<JournalWriter> writer;
  std::shared_ptr<FlightRecorder> flight;

  // Guards the fields below. It is taken before the writer's mutex. It is never held during a store
  // to the flight ring, because a store to a mapped file can wait for the disk.
  std::mutex mutex;
  StepTally tally;
  std::int64_t marks = 0;
  nvtx::Range step_range = nvtx::Range::none;
  nvtx::Range phase_range = nvtx::Range::none;
};

Journal::Journal(const std::filesystem::path& run_dir, Role role)
    : impl_(std::make_unique<Impl>()) {
  try {
    if (!run_dir.empty()) {
      auto writer = std::make_shared<JournalWriter>(run_dir, role == Role::member);
      writer->start();
      impl_->writer = std::move(writer);
      if (role == Role::member) impl_->flight = impl_->writer->await_flight(disk_timeout);
    }
  } catch (const std::system_error& error) {
    log::warning("this process keeps no record in the run folder: {}", error.what());
  }
  if (!impl_->flight) impl_->flight = std::make_shared<FlightRecorder>();
}

Journal::~Journal() {
  impl_->append(impl_->tally.close(), false);
  nvtx::end(impl_->step_range);
  nvtx::end(impl_->phase_range);
  if (impl_->writer) impl_->writer->close(disk_timeout);
}

void Journal::record(Event event) {
  if (const auto* assigned = std::get_if<RankAssigned>(&event)) {
    impl_->flight->set_generation(assigned->generation);
  }
  const std::lock_guard lock(impl_->mutex);
  const Duration time = now();
  const auto* marked = std::get_if<Marked>(&event);
  if (marked == nullptr) {
    impl_->append(impl_->tally.close(), false);
  } else if (++impl_->marks > marks_kept &&
             marked->duration < (time - impl_->opened) / marks_kept) {
    return;
  }
  impl_->follow(event);
  // An Entered event is not urgent, because waking the writer at each phase would slow a recovery
  // down.
  const bool urgent = marked == nullptr && !std::holds_alternative<Entered>(event);
  impl_->append(Stamped{time, std::move(event)}, urgent);
}

void Journal::flush(Duration timeout) {
  {
    const std::lock_guard lock(impl_->mutex);
    impl_->append(impl_->tally.close(), false);
  }
  if (impl_->writer) impl_->writer->flush(timeout);
}

std::shared_ptr<FlightRecorder> Journal::flight() const { return impl_->flight; }

void Journal::begin_step(std::int64_t step) {
  impl_->flight->set_step(step);
  impl_->flight->mark_time();
  const std::lock_guard lock(impl_->mutex);
  impl_->append(impl_->tally.begin(step, now()), false);
  if (nvtx::attached()) restart(impl_->step_range, fmt::format("step {}", step));
}

void Journal::commit_step() {
  const std::lock_guard lock(impl_->mutex);
  impl_->tally.commit(now());
  restart(impl_->step_range, {});
}

void Journal::discard_step() {
  const std::lock_guard lock(impl_->mutex);
  const Duration time = now();
  if (const auto discarded = impl_->tally.discard(time)) {
    impl_->append(Stamped{time, *discarded}, false);
  }
  restart(impl_->step_range, {});
}

void Journal::scalar(std::string_view name, double value) {
  const std::lock_guard lock(impl_->mutex);
  impl_->tally.add(name, value, now());
}

}  // namespace regroup::trace
