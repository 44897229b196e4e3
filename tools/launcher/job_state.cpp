#include "tools/launcher/job_state.hpp"

#include <algorithm>

namespace regroup::tools {
namespace {

using Reason = Terminated::Reason;

/// Whether the worker's end is also the job's. A spare "finishes" whenever it is not needed.
bool ends_the_job(const WorkerStatus& worker) {
  using enum Terminated::Reason;
  return worker.end == stopped || worker.end == mismatch || worker.end == state_lost ||
         (worker.end == finished && worker.rank >= 0);
}

/// How far the worker has come. A worker that stayed until the job finished is behind nobody, even
/// if other ranks went through a later recovery.
Reached progress_of(const WorkerStatus& worker) {
  return worker.end == Reason::finished ? Reached{INT64_MAX} : worker.reached;
}

}  // namespace

bool holds_rank(const WorkerStatus& worker) {
  return worker.joined && worker.rank >= 0 && (!worker.end || worker.end == Reason::finished);
}

bool was_dismissed(const WorkerStatus& worker) {
  return worker.end == Reason::refused || worker.end == Reason::drained;
}

void JobState::note(const WorkerStatus& worker) {
  if (worker.joined) latest = worker;
  furthest = std::max(furthest, worker.reached);
  any_stepped = any_stepped || worker.has_stepped;
  any_saved = any_saved || worker.has_saved;
  if (ends_the_job(worker) && !outcome) outcome = worker.end;
}

void JobState::note(const Service::Status& status) {
  if (!status.outcome) return;
  outcome = status.outcome->reason;
  furthest = std::max(furthest, Reached{status.ended_at.step, status.ended_at.section});
}

bool JobState::note_exit(const WorkerStatus& worker, const Exit& exit) {
  // Status 75 means "saved". A member's program may also exit with 75 by its own choice, so a
  // member must have reported the checkpoint too.
  const bool has_saved = exit.status == 75 && (!worker.joined || worker.has_saved);
  const bool died = exit.status != 0 && !has_saved;
  any_saved = any_saved || has_saved;
  any_quit_early = any_quit_early || (exit.status == 0 && worker.is_in_call && !worker.end);
  any_failed = any_failed || died;
  any_misused = any_misused || exit.status == 2;
  if (died && worker.joined && worker.rank >= 0 && !was_dismissed(worker)) {
    failed_at = std::max(failed_at.value_or(Reached{}), progress_of(worker));
  }
  return died;
}

bool JobState::is_finishing(const WorkerStatus& worker) const {
  return outcome == Reason::finished && holds_rank(worker) && progress_of(worker) >= furthest;
}

int JobState::exit_status() const {
  if (forced_status) return *forced_status;
  // If a rank died at the furthest point that the job reached, nobody has redone its work.
  if (outcome == Reason::finished) return failed_at >= furthest ? 1 : 0;
  if (any_saved) return 75;
  if (any_misused && !latest.joined) return 2;  // The job may be going on without this node.
  // With no outcome the status can still be 0: a program may exit without destroying its Job, or
  // never join a job.
  return any_failed || any_quit_early || is_stopping || outcome == Reason::stopped ? 1 : 0;
}

}  // namespace regroup::tools
