#include "tools/chaos/driver.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>

#include "recovery/control/client.hpp"
#include "recovery/control/service.hpp"
#include "src/base/foreign_launchers.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/names.hpp"
#include "tools/chaos/fault_budget.hpp"
#include "tools/chaos/footprint.hpp"

namespace regroup::tools::chaos {
namespace {

using namespace std::chrono_literals;

/// The steps after which the job must have noticed a fault. A lost rank may have voted for one more
/// step, but not for two. A rank that asks to leave during a vote is noticed only in the next vote.
constexpr int steps_to_lose = 2;
constexpr int steps_to_leave = 3;

/// Damaged memory is found in the next update, but a step whose gradients overflow has no update.
constexpr int steps_to_notice = 20;

/// The delays of a burst's later signals spread over orders of magnitude, because the stages of a
/// recovery do too.
constexpr Duration least_lag = 100us;
constexpr Duration usual_lag = 30ms;

/// A job may wait for the disk to mend, so a fault of the disk also ends when no steps are taken.
constexpr Duration longest_disk_fault = 3s;

/// What wrong arithmetic does to a gradient. Only an audit finds an error that is finite.
Injection::Error error_of(const PlannedFault& fault) {
  using enum Injection::Error;
  if (!spoils_gradients(fault.kind)) return {};
  if (read_variable("REGROUP_AUDIT_EVERY") != "1") return nan;
  return fault.delay_fraction < 0.5 ? small : bits;
}

bool follows_operations(const FaultMix& mix) {
  return mix.allows(Point::collective) || mix.allows(Point::voted) || mix.allows(Point::donate) ||
         mix.allows(Point::receive);
}

/// Whether every rank reaches the point if any rank does. Only then can a fault name its rank.
bool is_reached_by_all(Point point) {
  return point != Point::join && point != Point::donate && point != Point::receive;
}

std::int64_t damages_in(const trace::Status& status) {
  const auto found = status.faults.find(std::string(regroup::to_string(Cause::memory)));
  return found == status.faults.end() ? 0 : found->second;
}

Duration scaled(Duration duration, double factor) {
  return std::chrono::duration_cast<Duration>(duration * factor);
}

}  // namespace

ChaosDriver::ChaosDriver(const Settings& settings, int restarts, std::filesystem::path run_dir,
                         Disk* disk, Summary& summary)
    : settings_(settings),
      run_dir_(std::move(run_dir)),
      disk_(disk),
      summary_(summary),
      board_(FaultBoard::create(follows_operations(settings.mix), summary.step)),
      restarts_left_(restarts) {
  if (!summary.lags_on_disk) redone_before_ = 0;
  draw_next_burst();
}

Duration ChaosDriver::observe(Workers workers, Service& coordinator) {
  if (settings_.keeps_survivor && survivor_ == 0 && !workers.empty()) {
    board_.shield(survivor_ = workers.front()->pid());
  }
  track_progress();
  collect_fired();
  const Service::Status status = coordinator.status();
  if (status.policy) summary_.checkpoint_dir = status.policy->checkpoint_dir;
  if (!failure_.empty() || status.outcome) return Duration::max();
  if (preemption_) inject_job_wide(*std::exchange(preemption_, std::nullopt), workers, coordinator);
  if (paused_until_ && now_ >= *paused_until_) {
    for (const Process* worker : workers) worker->signal(SIGCONT);
    paused_until_.reset();
  }
  if (is_stopping_ || paused_until_) return 10ms;
  if (disk_fault_ && (progress_.furthest >= disk_fault_->due_step + steps_to_lose ||
                      now_ >= disk_fault_->ends_by)) {
    end_disk_fault();
  }
  if (in_burst_) try_finish_burst(workers, coordinator);
  if (!in_burst_ && faults_left() > 0 && has_advanced(burst_.quiet_steps)) start_burst(coordinator);
  send_signals(workers, coordinator);
  if (!in_burst_ && faults_left() == 0) return Duration::max();
  return time_to_next_check();
}

/// The driver looks at the job a few times a step. It looks more often while a signal waits for the
/// burst's first fault, and less often the longer the job has made no progress.
Duration ChaosDriver::time_to_next_check() const {
  const auto is_signal = [](const Pending& pending) { return !pending.fault.moment; };
  Duration time = std::max<Duration>(1ms, (now_ - std::max(advanced_at_, baseline_at_)) / 8);
  time = std::ranges::any_of(pending_, is_signal) ? 1ms : std::max(time, step_time_ / 4);
  for (const Pending& each : pending_) {
    if (each.due) time = std::clamp<Duration>(*each.due - Clock::now(), 0s, time);
  }
  return time;
}

void ChaosDriver::track_progress() {
  now_ = Clock::now();
  const FaultBoard::Progress last = std::exchange(progress_, board_.progress());
  summary_.step = std::max(summary_.step, progress_.furthest);
  const bool advanced = progress_.commits != last.commits ||
                        (progress_.commits == 0 && progress_.operations != last.operations);
  if (advanced && !lacks_ranks_) advanced_at_ = now_;
  if (early_exit_ && progress_.furthest >= early_exit_->step + steps_to_lose) {
    fail({"death",
          fmt::format("process {} (rank {}) exited with 0 before the job's end", early_exit_->pid,
                      early_exit_->rank),
          early_exit_->pid});
  }
  if (now_ - advanced_at_ < settings_.hang_timeout) return;
  fail({"hang", fmt::format("the job has {} for {}, after step {}",
                            lacks_ranks_ ? "not become whole again" : "made no progress",
                            format_duration(settings_.hang_timeout), progress_.furthest)});
}

/// Records the first finding, which makes the launcher kill the job. Later findings are dropped.
void ChaosDriver::fail(Finding finding) {
  if (!failure_.empty()) return;
  failure_ = finding.text;
  summary_.findings.push_back(std::move(finding));
}

/// Whether the job has advanced that far beyond the baseline. A program that has no steps is
/// measured by its operations. So is the start-up of a resumed one, until a fault has ended a rank.
bool ChaosDriver::has_advanced(int steps) const {
  const bool counts_steps = progress_.transacts || (earlier_step_ > 0 && has_early_victim_);
  return counts_steps ? progress_.furthest >= baseline_.furthest + steps
                      : progress_.operations >= baseline_.operations + steps;
}

void ChaosDriver::draw_next_burst() {
  in_burst_ = false;
  baseline_ = progress_;
  baseline_at_ = now_;
  if (faults_left() == 0) return;
  burst_ = draw_burst(settings_.mix, summary_.seed, summary_.drawn++, faults_left() == 1);
  burst_.faults.resize(std::min<std::size_t>(burst_.faults.size(), faults_left()));
}

/// Injects those faults of the drawn burst that the job can survive: posts them on the board, or
/// sets the time of the first signal.
void ChaosDriver::start_burst(Service& coordinator) {
  const std::optional<protocol::Policy> policy = coordinator.status().policy;
  const std::optional<trace::Status> status = policy ? coordinator.inspect() : std::nullopt;
  if (!status) return;
  const auto tracker = std::filesystem::path(policy->checkpoint_dir) / checkpoint::tracker_name;
  std::error_code unreadable;
  const bool has_checkpoint = policy->can_save() && exists(tracker, unreadable);
  track_progress();  // Asking for the status has taken a while.
  if (settings_.keeps_survivor) {
    std::erase_if(burst_.faults, [](const auto& fault) { return fault.kind > Kind::pause; });
  }
  const bool is_on_own_disk = disk_ != nullptr && disk_->holds(policy->checkpoint_dir);
  const JobSnapshot job{*policy,
                        *status,
                        progress_,
                        has_checkpoint,
                        is_on_own_disk,
                        restarts_left_,
                        settings_.hang_timeout};
  const FaultBudget budget = settings_.reckless
                                 ? FaultBudget{.faults = burst_.faults, .may_stop = true}
                                 : survivable_faults(burst_.faults, job);
  for (const PlannedFault& fault : burst_.faults) {
    if (std::ranges::count(budget.faults, fault) == 0) ++summary_.kinds[fault.kind].withheld;
  }
  if (budget.faults.empty()) return draw_next_burst();

  // The first interval includes the job's start-up, so it does not show how long a step takes.
  const std::int64_t steps = baseline_.commits == 0 ? 0 : progress_.furthest - baseline_.furthest;
  if (steps > 0) step_time_ = (now_ - baseline_at_) / steps;
  damages_before_ = damages_in(*status);
  may_stop_ = budget.may_stop;
  had_only_first_state_ = status->checkpoint_step == 0;
  losses_ = {.spare_copies = spare_copies(job)};
  if (!redone_before_ && progress_.furthest > earlier_step_) redone_before_ = progress_.redone;
  needs_no_state_ = !settings_.reckless && !progress_.transacts;
  has_damaged_ = false;
  in_burst_ = true;
  fired_ = 0;
  steps_to_settle_ = steps_to_lose;
  baseline_ = progress_;
  baseline_at_ = now_;
  for (const PlannedFault& fault : budget.faults) {
    Pending& pending = pending_.emplace_back(Pending{fault, pending_.size()});
    if (fault.moment) {
      const bool is_aimed = is_reached_by_all(*fault.moment) && status->world > 0;
      const Kind kind = fault.kind == Kind::preempt ? Kind::slow : fault.kind;
      board_.post(pending.slot, kind, *fault.moment,
                  is_aimed ? std::optional<Rank>(fault.victim % status->world) : std::nullopt,
                  error_of(fault));
    } else if (pending.slot == 0) {
      pending.due = now_ + scaled(step_time_, fault.delay_fraction);
    }
  }
}

/// Counts the faults that members have taken from the board since the last look.
void ChaosDriver::collect_fired() {
  std::erase_if(pending_, [&](const Pending& pending) {
    const Moment moment = pending.fault.moment;
    const auto victim = moment ? board_.taker(pending.slot) : std::nullopt;
    // The point `join` does not imply a recovery: a newcomer may join a shrunken job that trains.
    if (victim) note_fired(pending.fault, *victim, is_in_recovery(moment) && moment != Point::join);
    if (victim && pending.fault.kind == Kind::preempt) preemption_ = pending.fault;
    return victim.has_value();
  });
}

void ChaosDriver::send_signals(Workers workers, Service& coordinator) {
  std::erase_if(pending_, [&](const Pending& pending) {
    if (!pending.due || Clock::now() < *pending.due) return false;
    if (affects_disk(pending.fault.kind)) {
      begin_disk_fault(pending.fault, coordinator);
      return true;
    }
    const auto status = fired_ > 0 ? coordinator.inspect() : std::nullopt;
    const bool in_recovery = status && status->state != "training";
    if (affects_whole_job(pending.fault.kind)) {
      note_fired(pending.fault, ::getpid(), in_recovery);
      inject_job_wide(pending.fault, workers, coordinator);
      return true;
    }
    // The victim may have a rank, be a spare, or not have joined yet.
    std::vector<const Process*> living(workers.begin(), workers.end());
    std::erase_if(living, [&](const Process* worker) {
      return worker->pid() == survivor_ || victims_.contains(worker->pid()) || worker->status().end;
    });
    if (living.empty()) {
      ++summary_.kinds[pending.fault.kind].missed;
      return true;
    }
    const Process& victim = *living[pending.fault.victim % living.size()];
    if (would_lose_start_up_state(victim)) {
      ++summary_.kinds[pending.fault.kind].withheld;
      return true;
    }
    const Kind kind = pending.fault.kind;
    victim.signal(kind == Kind::kill ? SIGKILL : kind == Kind::term ? SIGTERM : SIGSTOP);
    note_fired(pending.fault, victim.pid(), in_recovery);
    return true;
  });
}

void ChaosDriver::inject_job_wide(const PlannedFault& fault, Workers workers,
                                  Service& coordinator) {
  const auto handles_signals = [](const Process* worker) {
    return worker->status().handles_signals;
  };
  if (fault.kind == Kind::pause) {
    paused_.clear();
    for (const Process* worker : workers) {
      worker->signal(SIGSTOP);
      paused_.insert(worker->pid());
    }
    paused_until_ = Clock::now() + coordinator.status().policy.value().heartbeat_timeout * 3 / 2;
  } else if (fault.kind == Kind::orphan) {
    wants_launcher_dead_ = true;
  } else if (fault.kind == Kind::wipe) {
    for (const Process* worker : workers) {
      worker->signal(SIGKILL);
      victims_.insert(worker->pid());
    }
    losses_.sudden += losses_.spare_copies + 1;
  } else if (fault.delay_fraction < 0.5 && std::ranges::all_of(workers, handles_signals)) {
    for (const Process* worker : workers) worker->signal(SIGTERM);
    if (fired_ > 1) coordinator.stop_job();  // Or replacements, which got no signal, would go on.
    is_stopping_ = true;
  } else {
    coordinator.stop_job();  // As SIGTERM to the launcher does.
    is_stopping_ = true;
  }
}

void ChaosDriver::begin_disk_fault(const PlannedFault& fault, Service& coordinator) {
  const std::int64_t every = coordinator.status().policy.value().checkpoint_every;
  if (every > 0 && !disk_fault_ && disk_->fail(fault.kind, static_cast<int>(fault.victim % 4))) {
    const std::int64_t due_step = (board_.progress().furthest / every + 1) * every;
    disk_fault_ = {fault, due_step, Clock::now() + longest_disk_fault};
    log::info("the disk is {} from now on", regroup::to_string(fault.kind));
    start_delays();
  } else {
    ++summary_.kinds[fault.kind].missed;
  }
}

void ChaosDriver::end_disk_fault() {
  const DiskFault ended = std::exchange(disk_fault_, std::nullopt).value();
  const bool has_cost_a_write =
      board_.progress().furthest > ended.due_step && saved_step(disk_->folder()) < ended.due_step;
  disk_->mend();
  if (has_cost_a_write) return count_fired(ended.fault, ::getpid(), false);
  ++summary_.kinds[ended.fault.kind].missed;
}

/// The workers must first show that they train on with no launcher. Then the job is stopped, so
/// that it can be resumed under a new launcher.
void ChaosDriver::observe_orphans(const Options& job) {
  track_progress();
  if (is_stopping_ || !has_advanced(steps_to_leave + 2)) return;
  try {
    is_stopping_ = send_command(job, {.verb = protocol::Command::Verb::stop}).granted;
  } catch (const std::runtime_error& error) {
    log::debug("{}", error.what());  // No worker has become the coordinator yet.
  }
}

/// Whether a start-up section has begun since the burst was found survivable. That section may have
/// left the victim with the only copy of some state. The victim is stopped first, so that a false
/// answer stays true until the caller signals the victim.
bool ChaosDriver::would_lose_start_up_state(const Process& victim) const {
  if (!needs_no_state_) return false;
  victim.signal(SIGSTOP);
  if (!board_.progress().transacts) return false;
  victim.signal(SIGCONT);
  return true;
}

void ChaosDriver::count_fired(const PlannedFault& fault, int victim, bool in_recovery) {
  Count& tally = summary_.kinds[fault.kind];
  ++tally.fired;
  tally.in_recovery += in_recovery ? 1 : 0;
  ++summary_.moments[fault.moment];
  if (++fired_ > 1) summary_.in_bursts += fired_ == 2 ? 2 : 1;
  if (summary_.launches == 1) ++summary_.in_first_launch;
  log::info("fault {}: {} in process {}", summary_.total().fired, to_string(fault), victim);
}

/// Counts a fault that has fired, and notes what the job may do about it.
void ChaosDriver::note_fired(const PlannedFault& fault, int victim, bool in_recovery) {
  count_fired(fault, victim, in_recovery);
  const bool leaves = fault.kind == Kind::leave || fault.kind == Kind::term;
  if (ends_member(fault.kind) && !leaves) victims_.insert(victim);
  if (!board_.progress().transacts) {
    has_early_victim_ = has_early_victim_ || ends_member(fault.kind);
    has_early_abort_ = has_early_abort_ || fault.kind == Kind::abort;
    if (leaves) early_leavers_.insert(victim);
  } else if (needs_no_state_) {
    losses_.spare_copies = 0;  // The state was declared after the burst was assessed.
  }
  if (fault.kind == Kind::term) terminated_.insert(victim);
  if (leaves) steps_to_settle_ = steps_to_leave;
  if (damages_state(fault.kind)) has_damaged_ = true;
  if (leaves || fault.kind == Kind::exception) {
    ++losses_.orderly;
  } else if (ends_member(fault.kind) || damages_state(fault.kind)) {
    ++losses_.sudden;
  }
  start_delays();
}

/// A fault has just begun, so the delays of the burst's remaining signals start.
void ChaosDriver::start_delays() {
  baseline_ = board_.progress();
  advanced_at_ = baseline_at_ = Clock::now();
  lacks_ranks_ = false;
  const double range = 1.0 * std::max(usual_lag, step_time_) / least_lag;
  for (Pending& later : pending_) {
    if (later.fault.moment || later.due) continue;
    later.due = baseline_at_ + scaled(least_lag, std::pow(range, later.fault.delay_fraction));
  }
}

/// Draws the next burst, once the job has recovered from this one and is back at its full size.
void ChaosDriver::try_finish_burst(Workers workers, Service& coordinator) {
  const auto is_timed = [](const Pending& pending) { return pending.due.has_value(); };
  if (disk_fault_ || !has_advanced(steps_to_settle_) || (burst_.waits_for_end && fired_ == 0) ||
      std::ranges::any_of(pending_, is_timed) || !early_leavers_.empty()) {
    return;
  }
  const std::optional<trace::Status> status = coordinator.inspect();
  if (!status || status->state != "training") return;
  const bool is_latent = has_damaged_ && damages_in(*status) == damages_before_;
  if (is_latent && !has_advanced(steps_to_notice)) return;
  lacks_ranks_ = progress_.commits > 0 && status->world < status->wanted_world &&
                 std::ssize(workers) >= status->wanted_world;
  if (lacks_ranks_ || !withdraw()) return;

  if (survivor_ != 0)
    record_footprints(run_dir_ / "footprints.jsonl", status->recoveries, survivor_);
  judge_burst();
  draw_next_burst();
}

/// The job may have gone back to a checkpoint only if the burst can have taken a last copy.
void ChaosDriver::judge_burst() {
  if (losses_.may_have_taken_last_copy()) {
    ++summary_.overwhelming;
    redone_before_.reset();
  } else if (redone_before_ && board_.progress().redone != *redone_before_) {
    fail({"redo", fmt::format("the job has redone steps before step {}, though a copy of all "
                              "state was left",
                              summary_.step)});
  }
}

std::int64_t ChaosDriver::steps_at_risk() const {
  if (losses_.may_have_taken_last_copy()) return INT64_MAX;
  // A rank that is killed may be the only one that has committed the latest step.
  return losses_.sudden > 0 ? 1 : 0;
}

/// Takes back the faults that have not fired, and counts them as missed. Returns false if a member
/// has taken one at the last moment; the others are withdrawn even then.
bool ChaosDriver::withdraw() {
  std::erase_if(pending_, [&](const Pending& pending) {
    const bool is_missed = !pending.fault.moment || board_.withdraw(pending.slot);
    if (is_missed) ++summary_.kinds[pending.fault.kind].missed;
    return is_missed;
  });
  return pending_.empty();
}

bool ChaosDriver::on_exit(const Process& worker, const Exit& exit, bool job_is_over) {
  collect_fired();
  early_leavers_.erase(worker.pid());
  const WorkerStatus& last = worker.status();
  const bool has_left = last.end == Terminated::Reason::drained;
  if (restarts_left_ == 0 && victims_.contains(worker.pid())) lacks_restart_ = true;
  restarts_left_ = std::max(restarts_left_ - 1, 0);
  furthest_call_ = std::max(furthest_call_, last.reached);
  has_finished_ = has_finished_ || (last.end == Terminated::Reason::finished && last.rank >= 0);
  if (terminated_.erase(worker.pid()) != 0 && exit.signal == SIGTERM) {
    victims_.insert(worker.pid());
    if (last.rank >= 0) losses_ = {losses_.spare_copies, losses_.sudden + 1, losses_.orderly - 1};
  }
  if (victims_.erase(worker.pid()) != 0) {
    if (last.rank >= 0) killed_at_ = std::max(killed_at_.value_or(last.reached), last.reached);
    return has_left;
  }
  if (is_stopping_ || (exit.status == 1 && has_struck_too_early())) return false;
  if (exit.status == 0 && !last.end && last.rank >= 0 && !early_exit_) {
    early_exit_ = {worker.pid(), last.rank, board_.progress().furthest};
  }
  if (exit.status == 0 || exit.status == 75) return has_left;
  // A pause can stop a leaver on its way out. The launcher kills it, as the job no longer needs it.
  if (has_left && exit.signal == SIGKILL && paused_.contains(worker.pid())) return true;
  // The job's own exit status covers these exits: wrong usage, a worker that fails because the job
  // has ended badly, and a spare that is killed because the job is over.
  const bool is_leftover = exit.signal == SIGKILL && (!last.joined || last.rank < 0);
  const bool ends_with_job = exit.status && last.end && last.end != Terminated::Reason::finished &&
                             last.end != Terminated::Reason::evicted;
  if (exit.status == 2 || (job_is_over && (is_leftover || ends_with_job))) return false;

  const std::string text = fmt::format(
      "process {}{} {}{}, which no fault explains", worker.pid(),
      last.rank >= 0 ? fmt::format(" (rank {})", last.rank) : "",
      last.end == Terminated::Reason::evicted ? "was evicted and " : "", tools::to_string(exit));
  summary_.findings.push_back({"death", text, worker.pid()});
  if (failure_.empty() && !job_is_over) failure_ = text;
  return false;
}

void ChaosDriver::on_interruption() {
  withdraw();
  summary_.findings.push_back({"interrupted", "the command was interrupted"});
}

bool ChaosDriver::finish() {
  withdraw();
  collect_fired();
  summary_.step = std::max(summary_.step, board_.progress().furthest);
  if (disk_fault_) end_disk_fault();
  if (in_burst_) judge_burst();
  return in_burst_ && fired_ > 0 && may_stop_;
}

}  // namespace regroup::tools::chaos
