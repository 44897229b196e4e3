#include "tools/launcher/launcher.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "recovery/control/leader_elector.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/health/resources.hpp"
#include "tools/job_selection.hpp"

namespace regroup::tools {
namespace {

using namespace std::chrono_literals;
using Verb = protocol::Command::Verb;

constexpr Duration first_back_off = 100ms;
constexpr Duration longest_back_off = 5s;

/// How long a spare gets to notice that the job is over.
constexpr Duration spare_exit_time = 2s;

/// How long an evicted worker that nobody else has killed gets to say so.
constexpr Duration eviction_exit_time = 200ms;

/// Deadlines are looked at this often; output, news, signals and exits at once.
constexpr int poll_ms = 50;
constexpr int restart_poll_ms = 10;

/// A worker's two pipes, its line and that line's listener, and its call to the coordinator.
constexpr int descriptors_per_worker = 5;
constexpr int own_descriptors = 32;

const RunArguments& check_descriptors(const RunArguments& arguments) {
  const int workers = arguments.workers + arguments.spares;
  require_descriptors(own_descriptors + descriptors_per_worker * workers,
                      fmt::format("to run {} workers", workers));
  return arguments;  // NOLINT(bugprone-return-const-ref-from-parameter): they outlive us.
}

Fd capture_signals() {
  // Workers inherit this, and so outlive a launcher that was their pipes' reader.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  sigset_t set;
  sigemptyset(&set);
  for (const int number : {SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGTSTP, SIGCHLD})
    sigaddset(&set, number);
  struct sigaction hang_up {};
  ::sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) sigaddset(&set, SIGHUP);  // It is ignored under nohup.
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
  Fd fd(::signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!fd) throw_errno("cannot watch for signals");
  return fd;
}

/// Whether a worker's end is the whole job's. A spare is only told that it is not needed.
bool ends_the_job(const WorkerStatus& reported) {
  using enum Terminated::Reason;
  return reported.end == stopped || reported.end == mismatch || reported.end == state_lost ||
         (reported.end == finished && reported.rank >= 0);
}

/// It has a rank, and the job has not ended its part in any other way than by finishing.
bool has_part(const WorkerStatus& reported) {
  using enum Terminated::Reason;
  return reported.joined && reported.rank >= 0 && reported.end.value_or(finished) == finished;
}

/// One that has stayed to the job's end is behind nobody, even if a recovery came without it.
decltype(WorkerStatus::reached) standing_of(const WorkerStatus& reported) {
  return reported.end == Terminated::Reason::finished ? decltype(reported.reached){INT64_MAX}
                                                      : reported.reached;
}

}  // namespace

Launcher::Launcher(const RunArguments& arguments, Options options,
                   const std::optional<Address>& listen)
    : arguments_(check_descriptors(arguments)),
      options_(std::move(options)),
      signals_(capture_signals()),
      coordinator_(options_, listen),
      latest_(WorkerStatus::of(options_)),
      restarts_left_(arguments.max_restarts) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  // Nodes may share a folder that the user has named, so only one keeps the contact.
  const bool is_named = !arguments.run_dir.empty();
  if (is_named ? arguments.node() == 0 : !options_.run_dir.empty()) try {
      run_folder_.emplace(options_.run_dir, Contact{coordinator_.address(), options_.job_key});
    } catch (const std::exception& error) {
      if (is_named) throw;
      log::warning("{}", error.what());
    }
  if (arguments.metrics) {
    metrics_.emplace(*arguments.metrics, [this] { return query_status(coordinator_.located()); });
  }
  for (int index = 0; index < arguments.workers + arguments.spares; ++index) {
    Slot& slot = slots_.emplace_back();
    slot.local_rank = index;
    // Scripts test RANK to learn whether they are distributed, so a spare needs one too. It is the
    // node's last, since rank 0 often has extra work, such as writing files.
    slot.rank = arguments.node() * arguments.workers + std::min(index, arguments.workers - 1);
    if (index < arguments.workers && arguments.node() < arguments.min_nodes) {
      slot.initial_member = slot.rank;
    }
    slot.start_at = Clock::now();
  }
}

int Launcher::run(LauncherObserver* observer) {
  observer_ = observer;
  while (true) {
    for (Slot& slot : slots_) supervise(slot);
    update_job();
    if (std::ranges::none_of(slots_, &Slot::in_use) && !serves_others()) return finish();
    wait(observe());
    if (observer_ != nullptr && observer_->wants_launcher_dead()) return simulate_death();
  }
}

Duration Launcher::observe() {
  if (observer_ == nullptr || forced_status_) return Duration::max();
  std::vector<const Process*> workers;
  for (const Slot& slot : slots_) {
    if (slot.process) workers.push_back(&*slot.process);
  }
  const Duration pause = observer_->observe(workers, *coordinator_.service());
  if (const std::string why = observer_->failure(); !why.empty()) kill_workers(1, why);
  return pause;
}

/// Workers know a launcher only by its sockets and pipes, so to them this is its death.
int Launcher::simulate_death() {
  coordinator_.service()->stop();
  for (Slot& slot : slots_) {
    if (!slot.process) continue;
    slot.process->ipc.hang_up();
    slot.process->out.close(prefix(slot));
    slot.process->err.close(prefix(slot));
  }
  const auto has_rank = [](const Slot& slot) {
    return slot.process && has_part(slot.process->ipc.news());
  };
  int status = 0;
  while (std::ranges::any_of(slots_, has_rank)) {
    observer_->observe_orphans(coordinator_.located());
    signalfd_siginfo info{};
    const bool is_signalled =
        ::read(signals_.get(), &info, sizeof info) > 0 && info.ssi_signo != SIGCHLD;
    if (is_signalled || !observer_->failure().empty()) return 1;
    for (Slot& slot : slots_) {
      const std::optional<Exit> exit = has_rank(slot) ? slot.process.value().poll() : std::nullopt;
      if (!exit) continue;
      if (status != 1 && exit->status != 0) status = exit->status == 75 ? 75 : 1;
      slot.process.reset();
    }
    std::this_thread::sleep_for(5ms);
  }
  return status;
}

void Launcher::start(Slot& slot) {
  const std::string rank = std::to_string(slot.rank);
  const Variables variables{
      {"REGROUP_COORDINATOR", coordinator_.address()},
      {"REGROUP_SPARE", slot.initial_member ? std::nullopt : std::optional("1")},
      {"RANK", rank},
      {"ROLE_RANK", rank},
      {"LOCAL_RANK", std::to_string(slot.local_rank)},
      {"TORCHELASTIC_RESTART_COUNT", std::to_string(slot.restarts)}};
  slot.start_at.reset();
  slot.kill_at.reset();
  try {
    slot.process.emplace(arguments_.command, variables, writer_);
  } catch (const std::exception& error) {
    if (slot.restarts == 0) throw;
    ++slot.early_deaths;  // It is no reason to end the workers that are training.
    replace(slot, error.what());
  }
}

void Launcher::wait(Duration longest) {
  std::vector<pollfd> watched{{signals_.get(), POLLIN, 0}};
  int limit_ms = poll_ms;
  for (const Slot& slot : slots_) {
    if (slot.petition) limit_ms = restart_poll_ms;
    if (!slot.process) continue;
    for (const int fd : {slot.process->ipc.fd(), slot.process->out.fd(), slot.process->err.fd()}) {
      watched.push_back({fd, POLLIN, 0});
    }
  }
  const timespec limit{0, std::min<Duration>(longest, limit_ms * 1ms).count()};
  ::ppoll(watched.data(), watched.size(), &limit, nullptr);

  const pollfd* next = watched.data() + 1;
  for (Slot& slot : slots_) {
    if (!slot.process) continue;
    const pollfd* own = std::exchange(next, next + 3);
    if ((own[0].revents | own[1].revents | own[2].revents) == 0) continue;
    read_status(slot);  // First, so that a line gets the rank that its writer had.
    if (own[1].revents != 0) slot.process->out.relay(prefix(slot));
    if (own[2].revents != 0) slot.process->err.relay(prefix(slot));
  }
  signalfd_siginfo info{};
  while (::read(signals_.get(), &info, sizeof info) == sizeof info) {
    handle_signal(static_cast<int>(info.ssi_signo));
  }
}

void Launcher::read_status(Slot& slot) {
  WorkerIpc& ipc = slot.process.value().ipc;
  const std::string known = ipc.news().coordinator;
  const std::uint64_t saved_bytes = ipc.news().saved_bytes;
  if (!ipc.listen()) return;
  const WorkerStatus& reported = ipc.news();
  if (reported.joined) latest_ = reported;
  furthest_ = std::max(furthest_, reported.reached);
  any_stepped_ = any_stepped_ || reported.has_stepped;
  any_saved_ = any_saved_ || reported.has_saved;
  if (reported.end == Reason::evicted && !slot.kill_at && !reported.has_last_copy) {
    slot.kill_at = Clock::now() + eviction_exit_time;
  }
  // A write that makes progress is waited for.
  if (kill_at_ && reported.saved_bytes != saved_bytes) {
    kill_at_ = std::max(*kill_at_, Clock::now() + latest_.grace_period);
  }
  if (ends_the_job(reported) && !outcome_) outcome_ = reported.end;
  if (reported.coordinator.empty() || reported.coordinator == known) return;
  if (reported.coordinator == coordinator_.address()) return;
  if (!known.empty()) log::info("the coordinator has moved to {}", reported.coordinator);
  coordinator_.follow(reported.coordinator);
  if (run_folder_) run_folder_->write({reported.coordinator, options_.job_key});
}

void Launcher::handle_signal(int number) {
  const bool has_steps_to_save = any_stepped_ && !stopping_ && !outcome_ && observer_ == nullptr;
  if (observer_ != nullptr && number != SIGCHLD && number != SIGTSTP) {
    std::exchange(observer_, nullptr)->on_interruption();
  }
  if (number == SIGINT && has_steps_to_save) {
    log::info("interrupted; press Ctrl-C again to kill the workers before they have saved");
    stopping_ = true;
    stop();
  } else if (number == SIGINT || number == SIGQUIT) {
    kill_workers(1, "interrupted");
  } else if (number == SIGTSTP) {
    signal_all(SIGSTOP);
    std::raise(SIGSTOP);
    signal_all(SIGCONT);
  } else if (number != SIGCHLD && !std::exchange(stopping_, true)) {
    stop();
  }
}

/// A job of one node saves and stops. In any other this node's workers leave, which stops the job
/// only if all do.
void Launcher::stop() {
  kill_at_ = Clock::now() + latest_.grace_period;
  Service* service = arguments_.is_only_node() ? coordinator_.service() : nullptr;
  if (service != nullptr) service->stop_job();
  for (Slot& slot : slots_) {
    if (!slot.process) continue;
    read_status(slot);
    if (!slot.has_member()) slot.process->signal(SIGTERM);
    if (service == nullptr) slot.process->ipc.ask_to_leave();
  }
}

void Launcher::supervise(Slot& slot) {
  if (slot.process) {
    if (const std::optional<Exit> exit = slot.process->poll()) on_exit(slot, *exit);
  }
  if (slot.petition) pursue(slot, *slot.petition);
  if (slot.start_at && Clock::now() >= *slot.start_at) start(slot);
  if (slot.process && slot.kill_at && Clock::now() >= *slot.kill_at) slot.process->signal(SIGKILL);
  if (!slot.process || !slot.process->stopped()) return slot.stopped_since.reset();

  if (!slot.stopped_since) slot.stopped_since = Clock::now();
  if (Clock::now() < *slot.stopped_since + latest_.heartbeat_timeout + 500ms) return;
  if (outcome_ && outcome_ != Reason::finished && has_part(slot.process->ipc.news())) {
    slot.process->signal(SIGCONT);  // It may have the last copy to save.
  } else if (may_kill_stopped(slot)) {
    slot.process->signal(SIGKILL);
  }
}

/// A rank may hold the only copy, so the job must have gone on without it. Heartbeats do not cover
/// a worker before it has joined, nor after the job has ended.
bool Launcher::may_kill_stopped(Slot& slot) {
  const Process& process = slot.process.value();
  if (outcome_ || process.ipc.news().end) return true;
  if (!slot.has_member()) {
    // It may have been suspended together with the whole job.
    const auto runs = [](const Slot& each) { return each.has_member() && !each.stopped_since; };
    return std::ranges::any_of(slots_, runs) || std::ranges::none_of(slots_, &Slot::has_member);
  }
  if (!slot.membership.valid()) {
    slot.membership = coordinator_.ask({.verb = Verb::status});
    slot.asked_about = process.ipc.news().member;
  }
  if (slot.membership.wait_for(0s) != std::future_status::ready) return false;
  const std::optional<protocol::Answer> answer = slot.membership.get();
  slot.stopped_since = Clock::now() - latest_.heartbeat_timeout;  // It asks again in a while.
  // An answer that was asked for an earlier worker in this slot would not list the present one.
  if (!answer || !answer->granted || slot.asked_about != process.ipc.news().member) return false;
  const trace::Status status = trace::parse_status(answer->text);
  const auto is_it = [&](const trace::Status::Member& each) {
    return each.member == process.ipc.news().member;
  };
  return status.state == "training" && std::ranges::none_of(status.members, is_it);
}

void Launcher::on_exit(Slot& slot, const Exit& exit) {
  Process& process = slot.process.value();
  const int pid = process.pid();
  read_status(slot);
  process.out.close(prefix(slot));
  process.err.close(prefix(slot));
  const WorkerStatus reported = process.ipc.news();
  // A member's 75 counts only if the job has stopped, and is not just its program's choice.
  const bool has_saved = exit.status == 75 && (!reported.joined || reported.has_saved);
  const bool died = exit.status != 0 && !has_saved;
  any_saved_ = any_saved_ || has_saved;
  any_deserted_ = any_deserted_ || (exit.status == 0 && reported.is_in_call && !reported.end);
  any_failed_ = any_failed_ || died;
  any_misused_ = any_misused_ || exit.status == 2;
  const bool is_wanted = observer_ != nullptr && !forced_status_ &&
                         observer_->on_exit(process, exit, outcome_.has_value());
  const bool was_dismissed = reported.end == Reason::refused || reported.end == Reason::drained;
  if (died && reported.joined && reported.rank >= 0 && !was_dismissed) {
    failed_at_ = std::max(failed_at_.value_or(Reached{}), standing_of(reported));
  }
  slot.process.reset();
  slot.stopped_since.reset();

  // Once there are steps to lose, and from any newcomer, that status is a death like any other.
  if (exit.status == 2 && slot.initial_member && !any_stepped_)
    kill_workers(2, fmt::format("process {} reports wrong usage", pid));
  if (forced_status_) return;
  if (reported.joined) slot.initial_member.reset();
  if (reported.initial_rank >= 0) slot.rank = reported.initial_rank;
  slot.early_deaths = reported.joined ? 0 : slot.early_deaths + 1;

  const std::string death = fmt::format("process {} {}", pid, to_string(exit));
  if ((died && !was_dismissed) || is_wanted)
    return replace(slot, death, reported.end == Reason::evicted);
  if (died && !outcome_) log::info("{}", death);
  give_up_on(slot);
}

/// Starts another worker in the slot, if the job allows it.
void Launcher::replace(Slot& slot, const std::string& death, bool was_evicted) {
  // A node that is cut off loses all of its workers at once, and that costs the job one restart.
  const bool is_left_behind = was_evicted && !arguments_.is_only_node();
  if (is_left_behind && left_behind_at_ &&
      (!may_return_ || Clock::now() < *left_behind_at_ + latest_.heartbeat_timeout)) {
    slot.petition = {death, Clock::now(), true, true};
  } else if (!may_restart()) {
    if (!outcome_) log::info("{}", death);
    give_up_on(slot);
  } else if (arguments_.is_only_node()) {
    --restarts_left_;
    restart(slot, death);
  } else {
    slot.petition = {death, Clock::now(), is_left_behind};
    if (!is_left_behind) return;
    left_behind_at_ = Clock::now();
    may_return_.reset();
  }
}

void Launcher::pursue(Slot& slot, Petition& petition) {
  const std::optional<bool> verdict = petition.is_joint ? may_return_ : await_answer(petition);
  if (!verdict) return;
  if (petition.is_left_behind) may_return_ = verdict;
  const bool granted = *verdict && can_use_workers();
  if (granted && !petition.is_joint) --restarts_left_;
  const std::string death = std::move(petition.death);
  slot.petition.reset();
  if (granted) return restart(slot, death);
  if (!outcome_) log::info("{}", death);
  give_up_on(slot);
}

/// Empty while it is too early to say.
std::optional<bool> Launcher::await_answer(Petition& petition) {
  if (!petition.reply.valid()) {
    if (Clock::now() < petition.ask_at) return std::nullopt;
    petition.reply = coordinator_.ask({.verb = Verb::restart, .rank = arguments_.max_restarts});
  }
  if (petition.reply.wait_for(0s) != std::future_status::ready) return std::nullopt;
  const std::optional<protocol::Answer> answer = petition.reply.get();
  if (answer && !answer->is_premature) return answer->granted && may_restart();
  // Until the job has been reached at all, the node keeps count by itself.
  if (!latest_.joined || !may_restart()) return may_restart();
  // The coordinator may be moving. A living worker will say where to, and so will an arbiter.
  const bool has_lease_store = !options_.rendezvous.empty() || may_meet_in_folder(options_);
  const bool has_workers = std::ranges::any_of(slots_, &Slot::has_member);
  Duration patience = has_lease_store || has_workers ? 3 * latest_.heartbeat_timeout + 5s : 0s;
  if (answer || (has_lease_store && petition.is_left_behind)) patience = options_.join_timeout;
  petition.ask_at = Clock::now() + first_back_off;
  return Clock::now() < petition.since + patience ? std::nullopt : std::optional(false);
}

void Launcher::restart(Slot& slot, const std::string& death) {
  const Duration pause =
      slot.early_deaths == 0
          ? Duration::zero()
          : std::min(longest_back_off, first_back_off * (1 << std::min(slot.early_deaths - 1, 8)));
  slot.start_at = Clock::now() + pause;
  ++slot.restarts;
  log::info("{}; starting another{}{}", death,
            slot.early_deaths == 0 ? "" : " in " + format_duration(pause),
            arguments_.is_only_node() ? fmt::format(" ({} restarts left)", restarts_left_) : "");
}

/// No worker will start in the slot, so nobody should wait for it.
void Launcher::give_up_on(Slot& slot) {
  slot.start_at.reset();
  if (!slot.initial_member) return;
  if (Service* service = coordinator_.service())
    return service->lose_initial_member(*slot.initial_member);
  coordinator_.send({.verb = Verb::absent, .rank = *slot.initial_member});
}

bool Launcher::can_use_workers() const {
  return latest_.restartable && !outcome_ && !stopping_ && !forced_status_;
}

/// It may take as long as it likes over the rest of its program. One that the job has left behind
/// is none, though it may still be exiting.
bool Launcher::is_finisher(const Slot& slot) const {
  if (outcome_ != Reason::finished || !slot.process) return false;
  const WorkerStatus& reported = slot.process->ipc.news();
  return has_part(reported) && standing_of(reported) >= furthest_;
}

void Launcher::read_status(const Service::Status& status) {
  if (!status.outcome) return;
  outcome_ = status.outcome->reason;
  furthest_ = std::max(furthest_, Reached{status.ended_at.step, status.ended_at.section});
}

/// A coordinator stays for workers that others have started, though all of this node's are gone.
bool Launcher::serves_others() {
  const Service* service = coordinator_.service();
  if (service == nullptr || stopping_ || forced_status_) return false;
  const Service::Status status = service->status();
  read_status(status);
  return !status.outcome && status.members > 0;
}

/// Keeps the coordinator informed, and sees that a job which is over ends.
void Launcher::update_job() {
  if (Service* service = coordinator_.service()) {
    read_status(service->status());
    const auto is_coming = [](const Slot& slot) { return slot.in_use() && !slot.has_member(); };
    // Another node can always come back.
    const bool expected =
        !arguments_.is_only_node() || may_restart() || std::ranges::any_of(slots_, is_coming);
    if (std::exchange(expects_newcomers_, expected) != expected)
      service->expect_newcomers(expected);
  }
  for (Slot& slot : slots_) {
    if (slot.start_at && (outcome_ || stopping_ || forced_status_)) give_up_on(slot);
  }
  const auto finishes = [&](const Slot& slot) { return is_finisher(slot); };
  if (std::ranges::any_of(slots_, finishes)) {
    if (!stopping_) kill_at_.reset();
  } else if (outcome_ && !kill_at_) {
    kill_at_ =
        Clock::now() + (outcome_ == Reason::finished ? spare_exit_time : latest_.grace_period);
  }
  if (kill_at_ && Clock::now() >= *kill_at_) signal_all(SIGKILL);
}

void Launcher::kill_workers(int status, const std::string& why) {
  if (forced_status_) return;
  forced_status_ = status;
  const bool ends_all = arguments_.is_only_node() || status == 2;
  log::error("{}; ending {}", why, ends_all ? "the job" : "this node's workers");
  if (Service* service = coordinator_.service()) service->silence();
  if (ends_all && !arguments_.is_only_node()) coordinator_.send({.verb = Verb::abandon});
  signal_all(SIGKILL);
}

void Launcher::signal_all(int number) {
  for (const Slot& slot : slots_) {
    if (slot.process) slot.process->signal(number);
  }
}

std::string Launcher::prefix(const Slot& slot) {
  const Rank rank =
      slot.has_member() ? slot.process.value().ipc.news().rank : slot.initial_member.value_or(-1);
  return rank < 0 ? "[spare] " : fmt::format("[{}] ", rank);
}

int Launcher::finish() {
  const int status = exit_status();
  if (outcome_ == Reason::finished && status != 0 && !forced_status_) {
    const char* why =
        "a rank has died after its last call, and nobody has redone the rest of its work";
    log::error("{}", why);
    if (Service* service = coordinator_.service()) service->record_failure(why);
  }
  return status;
}

int Launcher::exit_status() const {
  if (forced_status_) return *forced_status_;
  if (outcome_ == Reason::finished) return failed_at_ >= furthest_ ? 1 : 0;
  if (any_saved_) return 75;
  if (any_misused_ && !latest_.joined) return 2;  // The job may be going on without this node.
  // A program may exit without destroying its Job, or never join one.
  return any_failed_ || any_deserted_ || stopping_ || outcome_ == Reason::stopped ? 1 : 0;
}

}  // namespace regroup::tools
