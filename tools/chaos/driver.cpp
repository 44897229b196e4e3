#include "tools/chaos/driver.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>

#include "recovery/control/client.hpp"
#include "recovery/control/service.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/names.hpp"
#include "tools/chaos/fault_budget.hpp"
#include "tools/chaos/footprint.hpp"

namespace regroup::tools::chaos {
namespace {

using namespace std::chrono_literals;

/// A rank that is lost may have voted for one step more, but not for two. One that asks to leave
/// in a vote is heard only in the next.
constexpr int steps_to_lose = 2;
constexpr int steps_to_leave = 3;

/// Damage is found in the next update, but a step that overflows has none.
constexpr int steps_to_notice = 20;

/// The later signals of a burst spread over orders of magnitude, as the stages of a recovery do.
constexpr Duration least_lag = 100us;
constexpr Duration usual_lag = 30ms;

bool follows_operations(const Menu& menu) {
  return menu.allows(Point::collective) || menu.allows(Point::voted) ||
         menu.allows(Point::donate) || menu.allows(Point::receive);
}

/// Whether all ranks come there, if any does.
bool is_common(Point point) {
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

ChaosDriver::ChaosDriver(const Rules& rules, int restarts, std::filesystem::path run_dir,
                         Summary& summary)
    : rules_(rules),
      run_dir_(std::move(run_dir)),
      summary_(summary),
      board_(FaultBoard::create(follows_operations(rules.menu), summary.step)),
      restarts_left_(restarts) {
  rest();
}

Duration ChaosDriver::observe(Workers workers, Service& coordinator) {
  if (rules_.keeps_survivor && survivor_ == 0 && !workers.empty()) {
    board_.shield(survivor_ = workers.front()->pid());
  }
  watch();
  collect();
  const Service::Status status = coordinator.status();
  if (status.policy) summary_.checkpoint_dir = status.policy->checkpoint_dir;
  if (!objection_.empty() || status.outcome) return Duration::max();
  if (preemption_) strike_job(*std::exchange(preemption_, std::nullopt), workers, coordinator);
  if (paused_until_ && now_ >= *paused_until_) {
    for (const Process* worker : workers) worker->signal(SIGCONT);
    paused_until_.reset();
  }
  if (is_stopping_ || paused_until_) return 10ms;
  if (striking_) settle(workers, coordinator);
  if (!striking_ && faults_left() > 0 && has_advanced(burst_.calm_steps)) strike(coordinator);
  send_signals(workers, coordinator);
  if (!striking_ && faults_left() == 0) return Duration::max();
  return pause();
}

/// A few times a step, more often while signals wait for a point, and seldom in a long timeout.
Duration ChaosDriver::pause() const {
  const auto is_signal = [](const Pending& pending) { return !pending.blow.moment; };
  Duration time = std::max<Duration>(1ms, (now_ - std::max(advanced_at_, marked_at_)) / 8);
  time = std::ranges::any_of(pending_, is_signal) ? 1ms : std::max(time, step_time_ / 4);
  for (const Pending& each : pending_) {
    if (each.due) time = std::clamp<Duration>(*each.due - Clock::now(), 0s, time);
  }
  return time;
}

void ChaosDriver::watch() {
  now_ = Clock::now();
  const FaultBoard::Progress last = std::exchange(progress_, board_.progress());
  summary_.step = std::max(summary_.step, progress_.furthest);
  const bool advanced = progress_.commits != last.commits ||
                        (progress_.commits == 0 && progress_.operations != last.operations);
  if (advanced && !is_short_) advanced_at_ = now_;
  if (deserter_ && progress_.furthest >= deserter_->step + steps_to_lose) {
    object({"death",
            fmt::format("process {} (rank {}) exited with 0 before the job's end", deserter_->pid,
                        deserter_->rank),
            deserter_->pid});
  }
  if (now_ - advanced_at_ < rules_.patience) return;
  object({"hang", fmt::format("the job has {} for {}, after step {}",
                              is_short_ ? "not become whole again" : "made no progress",
                              format_duration(rules_.patience), progress_.furthest)});
}

/// The first one ends the job.
void ChaosDriver::object(Finding finding) {
  if (!objection_.empty()) return;
  objection_ = finding.text;
  summary_.findings.push_back(std::move(finding));
}

/// A program that has no steps is followed by its operations.
bool ChaosDriver::has_advanced(int steps) const {
  return progress_.transacts ? progress_.furthest >= mark_.furthest + steps
                             : progress_.operations >= mark_.operations + steps;
}

void ChaosDriver::rest() {
  striking_ = false;
  mark_ = progress_;
  marked_at_ = now_;
  if (faults_left() == 0) return;
  burst_ = draw_burst(rules_.menu, summary_.seed, summary_.drawn++, faults_left() == 1);
  burst_.blows.resize(std::min<std::size_t>(burst_.blows.size(), faults_left()));
}

void ChaosDriver::strike(Service& coordinator) {
  const std::optional<protocol::Policy> policy = coordinator.status().policy;
  const std::optional<trace::Status> status = policy ? coordinator.inspect() : std::nullopt;
  if (!status) return;
  const auto tracker = std::filesystem::path(policy->checkpoint_dir) / checkpoint::tracker_name;
  std::error_code unreadable;
  const bool has_checkpoint = policy->can_save() && exists(tracker, unreadable);
  watch();  // Asking for the status has taken a while.
  if (rules_.keeps_survivor) {
    std::erase_if(burst_.blows, [](const Blow& blow) { return blow.kind > Kind::pause; });
  }
  const FaultBudget budget = rules_.reckless
                                 ? FaultBudget{.blows = burst_.blows, .may_stop = true}
                                 : allow(burst_.blows, {*policy, *status, progress_, has_checkpoint,
                                                        restarts_left_, rules_.patience});
  for (const Blow& blow : burst_.blows) {
    if (std::ranges::count(budget.blows, blow) == 0) ++summary_.kinds[blow.kind].withheld;
  }
  if (budget.blows.empty()) return rest();

  summary_.overwhelming += budget.overwhelms ? 1 : 0;
  // The first calm takes in the job's start.
  const std::int64_t steps = mark_.commits == 0 ? 0 : progress_.furthest - mark_.furthest;
  if (steps > 0) step_time_ = (now_ - marked_at_) / steps;
  damages_before_ = damages_in(*status);
  may_stop_ = budget.may_stop;
  // A rank may die with a step that it alone has committed.
  const auto kills = [](const Blow& blow) {
    return costs_the_member(blow.kind) && blow.kind != Kind::exception;
  };
  steps_at_risk_ = budget.overwhelms || rules_.reckless       ? INT64_MAX
                   : std::ranges::any_of(budget.blows, kills) ? 1
                                                              : 0;
  needs_no_state_ = !rules_.reckless && !progress_.transacts;
  has_damaged_ = false;
  striking_ = true;
  fired_ = 0;
  steps_to_settle_ = steps_to_lose;
  mark_ = progress_;
  marked_at_ = now_;
  for (const Blow& blow : budget.blows) {
    Pending& pending = pending_.emplace_back(Pending{blow, pending_.size()});
    if (blow.moment) {
      const bool is_aimed = is_common(*blow.moment) && status->world > 0;
      board_.post(pending.slot, blow.kind == Kind::preempt ? Kind::slow : blow.kind, *blow.moment,
                  is_aimed ? std::optional<Rank>(blow.victim % status->world) : std::nullopt);
    } else if (pending.slot == 0) {
      pending.due = now_ + scaled(step_time_, blow.lateness);
    }
  }
}

void ChaosDriver::collect() {
  std::erase_if(pending_, [&](const Pending& pending) {
    const Moment moment = pending.blow.moment;
    const auto taker = moment ? board_.taker(pending.slot) : std::nullopt;
    // A newcomer may join a job that has shrunk, and is training again.
    if (taker) count(pending.blow, *taker, is_in_recovery(moment) && moment != Point::join);
    if (taker && pending.blow.kind == Kind::preempt) preemption_ = pending.blow;
    return taker.has_value();
  });
}

void ChaosDriver::send_signals(Workers workers, Service& coordinator) {
  std::erase_if(pending_, [&](const Pending& pending) {
    if (!pending.due || Clock::now() < *pending.due) return false;
    if (strikes_the_job(pending.blow.kind)) {
      count(pending.blow, ::getpid(), false);
      strike_job(pending.blow, workers, coordinator);
      return true;
    }
    // The victim may have a rank, be a spare, or not have joined yet.
    std::vector<const Process*> living(workers.begin(), workers.end());
    std::erase_if(living, [&](const Process* worker) {
      return worker->pid() == survivor_ || doomed_.contains(worker->pid()) ||
             worker->line.news().end;
    });
    if (living.empty()) {
      ++summary_.kinds[pending.blow.kind].missed;
      return true;
    }
    const Process& victim = *living[pending.blow.victim % living.size()];
    const auto status = fired_ > 0 ? coordinator.inspect() : std::nullopt;
    if (comes_too_late(victim)) {
      ++summary_.kinds[pending.blow.kind].withheld;
      return true;
    }
    victim.signal(pending.blow.kind == Kind::kill ? SIGKILL : SIGSTOP);
    count(pending.blow, victim.pid(), status && status->state != "training");
    return true;
  });
}

void ChaosDriver::strike_job(const Blow& blow, Workers workers, Service& coordinator) {
  const auto handles_signals = [](const Process* worker) {
    return worker->line.news().handles_signals;
  };
  if (blow.kind == Kind::pause) {
    for (const Process* worker : workers) worker->signal(SIGSTOP);
    paused_until_ = Clock::now() + coordinator.status().policy.value().heartbeat_timeout * 3 / 2;
  } else if (blow.kind == Kind::orphan) {
    is_orphaned_ = true;
  } else if (blow.lateness < 0.5 && std::ranges::all_of(workers, handles_signals)) {
    for (const Process* worker : workers) worker->signal(SIGTERM);
    is_stopping_ = true;
  } else {
    coordinator.stop_job();  // As SIGTERM to the launcher does.
    is_stopping_ = true;
  }
}

/// The workers must train on by themselves. Then they are stopped, to get a launcher again.
void ChaosDriver::observe_orphans(const Options& job) {
  watch();
  if (is_stopping_ || !has_advanced(steps_to_leave + 2)) return;
  try {
    is_stopping_ = send_command(job, {.verb = protocol::Command::Verb::stop}).granted;
  } catch (const std::runtime_error& error) {
    log::debug("{}", error.what());  // A worker has yet to take over.
  }
}

/// Whether a start-up section has begun since the burst was allowed, and may have left the victim
/// with the only copy of something. It is held still, so that the answer lasts until the signal.
bool ChaosDriver::comes_too_late(const Process& victim) const {
  if (!needs_no_state_) return false;
  victim.signal(SIGSTOP);
  if (!board_.progress().transacts) return false;
  victim.signal(SIGCONT);
  return true;
}

void ChaosDriver::count(const Blow& blow, int victim, bool in_recovery) {
  Count& tally = summary_.kinds[blow.kind];
  ++tally.fired;
  tally.in_recovery += in_recovery ? 1 : 0;
  ++summary_.moments[blow.moment];
  if (++fired_ > 1) summary_.in_bursts += fired_ == 2 ? 2 : 1;
  if (costs_the_member(blow.kind) && blow.kind != Kind::leave) doomed_.insert(victim);
  if (blow.kind == Kind::leave) steps_to_settle_ = steps_to_leave;
  if (damages_state(blow.kind)) has_damaged_ = true;
  mark_ = board_.progress();
  advanced_at_ = marked_at_ = Clock::now();
  is_short_ = false;
  log::info("fault {}: {} in process {}", summary_.total().fired, to_string(blow), victim);

  const double range = 1.0 * std::max(usual_lag, step_time_) / least_lag;
  for (Pending& later : pending_) {
    if (later.blow.moment || later.due) continue;
    later.due = marked_at_ + scaled(least_lag, std::pow(range, later.blow.lateness));
  }
}

void ChaosDriver::settle(Workers workers, Service& coordinator) {
  const auto is_timed = [](const Pending& pending) { return pending.due.has_value(); };
  if (!has_advanced(steps_to_settle_) || (burst_.closing && fired_ == 0) ||
      std::ranges::any_of(pending_, is_timed)) {
    return;
  }
  const std::optional<trace::Status> status = coordinator.inspect();
  if (!status || status->state != "training") return;
  const bool is_latent = has_damaged_ && damages_in(*status) == damages_before_;
  if (is_latent && !has_advanced(steps_to_notice)) return;
  is_short_ = progress_.commits > 0 && status->world < status->wanted_world &&
              std::ssize(workers) >= status->wanted_world;
  if (is_short_ || !withdraw()) return;

  if (survivor_ != 0)
    record_footprints(run_dir_ / "footprints.jsonl", status->recoveries, survivor_);
  rest();
}

/// False if a blow has fired at the last moment. Those that have not go all the same.
bool ChaosDriver::withdraw() {
  std::erase_if(pending_, [&](const Pending& pending) {
    const bool is_missed = !pending.blow.moment || board_.withdraw(pending.slot);
    if (is_missed) ++summary_.kinds[pending.blow.kind].missed;
    return is_missed;
  });
  return pending_.empty();
}

bool ChaosDriver::on_exit(const Process& worker, const Exit& exit, bool job_is_over) {
  collect();
  const WorkerStatus& news = worker.line.news();
  const bool has_left = news.end == Terminated::Reason::drained;
  restarts_left_ = std::max(restarts_left_ - 1, 0);
  furthest_call_ = std::max(furthest_call_, news.reached);
  has_finished_ = has_finished_ || (news.end == Terminated::Reason::finished && news.rank >= 0);
  if (doomed_.erase(worker.pid()) != 0) {
    if (news.rank >= 0) killed_at_ = std::max(killed_at_.value_or(news.reached), news.reached);
    return has_left;
  }
  if (is_stopping_) return false;
  if (exit.status == 0 && !news.end && news.rank >= 0 && !deserter_) {
    deserter_ = {worker.pid(), news.rank, board_.progress().furthest};
  }
  if (exit.status == 0 || exit.status == 75) return has_left;
  // The job's own status tells of these: it has ended badly, or has no use for a late spare.
  const bool is_leftover = exit.signal == SIGKILL && (!news.joined || news.rank < 0);
  const bool shares_the_end = exit.status && news.end && news.end != Terminated::Reason::finished &&
                              news.end != Terminated::Reason::evicted;
  if (exit.status == 2 || (job_is_over && (is_leftover || shares_the_end))) return false;

  const std::string text = fmt::format(
      "process {}{} {}{}, which no fault explains", worker.pid(),
      news.rank >= 0 ? fmt::format(" (rank {})", news.rank) : "",
      news.end == Terminated::Reason::evicted ? "was evicted and " : "", tools::to_string(exit));
  summary_.findings.push_back({"death", text, worker.pid()});
  if (objection_.empty() && !job_is_over) objection_ = text;
  return false;
}

void ChaosDriver::on_interruption() {
  withdraw();
  summary_.findings.push_back({"interrupted", "the command was interrupted"});
}

bool ChaosDriver::conclude() {
  withdraw();
  collect();
  summary_.step = std::max(summary_.step, board_.progress().furthest);
  return striking_ && fired_ > 0 && may_stop_;
}

}  // namespace regroup::tools::chaos
