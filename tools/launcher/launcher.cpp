#include "tools/launcher/launcher.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/spill.hpp"
#include "src/health/resources.hpp"
#include "tools/job_selection.hpp"

namespace regroup::tools {
namespace {

using namespace std::chrono_literals;
using Verb = protocol::Command::Verb;

/// How long a spare gets to notice that the job is over.
constexpr Duration spare_exit_time = 2s;

/// How long an evicted worker gets to log its eviction and exit, before the launcher kills it.
constexpr Duration eviction_exit_time = 200ms;

/// How often deadlines are checked. Output, status reports, signals and exits wake the loop at
/// once.
constexpr int poll_ms = 50;
constexpr int restart_poll_ms = 10;

/// Two pipes, the IPC socket and its listener, and the worker's connection to the coordinator. The
/// files of checkpoints in memory come on top, but a job runs without those.
constexpr int descriptors_per_worker = 5;
constexpr int own_descriptors = 32;

const RunArguments& check_descriptors(const RunArguments& arguments) {
  const int workers = arguments.workers + arguments.spares;
  require_descriptors(own_descriptors + descriptors_per_worker * workers,
                      fmt::format("to run {} workers", workers));
  return arguments;  // NOLINT(bugprone-return-const-ref-from-parameter): they outlive us.
}

Fd capture_signals() {
  // Workers inherit the ignored SIGPIPE. So they survive a write to their pipes after the launcher,
  // which reads those pipes, has died.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  std::vector numbers{SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGTSTP, SIGCHLD};
  struct sigaction hang_up {};
  ::sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) numbers.push_back(SIGHUP);  // It is ignored under nohup.
  const sigset_t set = block_signals(numbers);
  Fd fd(::signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!fd) throw_errno("cannot watch for signals");
  return fd;
}

}  // namespace

Launcher::Launcher(const RunArguments& arguments, Options options,
                   std::unique_ptr<Service> coordinator)
    : arguments_(check_descriptors(arguments)),
      options_(std::move(options)),
      signals_(capture_signals()),
      coordinator_(options_, std::move(coordinator)) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  // Nodes may share a run folder that the user has named, so only node 0 writes the contact file
  // there.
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
    fork_server_.poll(shared_variables());
    for (Slot& slot : slots_) supervise(slot);
    update_job();
    watch_foreign_program();
    if (std::ranges::none_of(slots_, &Slot::in_use) && !serves_others()) return finish();
    wait(observe());
    if (observer_ != nullptr && observer_->wants_launcher_dead()) return simulate_death();
  }
}

Duration Launcher::observe() {
  if (observer_ == nullptr || job_.forced_status) return Duration::max();
  std::vector<const Process*> workers;
  for (const Slot& slot : slots_) {
    if (slot.process) workers.push_back(&*slot.process);
  }
  const Duration pause = observer_->observe(workers, *coordinator_.service());
  if (const std::string why = observer_->failure(); !why.empty()) kill_workers(1, why);
  return pause;
}

/// Closes the launcher's sockets and pipes, which workers cannot tell from its death. Then waits
/// for the workers that have a rank, and returns an exit status that sums up theirs.
int Launcher::simulate_death() {
  coordinator_.service()->stop();
  fork_server_.stop();
  for (Slot& slot : slots_) {
    if (!slot.process) continue;
    slot.process->ipc.hang_up();
    slot.process->out.close(prefix(slot));
    slot.process->err.close(prefix(slot));
  }
  int status = 0;
  while (std::ranges::any_of(slots_, &Slot::has_rank)) {
    observer_->observe_orphans(coordinator_.located());
    signalfd_siginfo info{};
    const bool is_signalled =
        ::read(signals_.get(), &info, sizeof info) > 0 && info.ssi_signo != SIGCHLD;
    if (is_signalled || !observer_->failure().empty()) return 1;
    for (Slot& slot : slots_) {
      const auto exit = slot.has_rank() ? slot.process.value().poll() : std::nullopt;
      if (!exit) continue;
      if (status != 1 && exit->status != 0) status = exit->status == 75 ? 75 : 1;
      slot.process.reset();
    }
    std::this_thread::sleep_for(5ms);
  }
  return status;
}

/// The changes to the environment that are the same for all of this node's workers.
Variables Launcher::shared_variables() const {
  Variables variables = sizes_;
  variables.insert({{"REGROUP_COORDINATOR", coordinator_.address()},
                    {checkpoint::memory_server_variable, memory_.name()},
                    {ForkServer::variable, fork_server_.name()}});
  return variables;
}

void Launcher::start(Slot& slot) {
  const std::string rank = std::to_string(slot.rank);
  Variables variables{{"REGROUP_SPARE", slot.initial_member ? std::nullopt : std::optional("1")},
                      {"RANK", rank},
                      {"ROLE_RANK", rank},
                      {"LOCAL_RANK", std::to_string(slot.local_rank)},
                      {"TORCHELASTIC_RESTART_COUNT", std::to_string(slot.restarts)}};
  variables.merge(shared_variables());
  slot.start_at.reset();
  slot.kill_at.reset();
  try {
    if (const auto folder = logs_.folder_of(slot.local_rank, slot.restarts); !folder.empty()) {
      variables["TORCHELASTIC_ERROR_FILE"] = folder / "error.json";
    }
    const auto route = [&](int stream) {
      return logs_.route(slot.local_rank, slot.restarts, stream);
    };
    slot.process.emplace(arguments_.command, variables, writer_, route(STDOUT_FILENO),
                         route(STDERR_FILENO), fork_server_.take_standby());
  } catch (const std::exception& error) {
    if (slot.restarts == 0) throw;
    ++slot.early_deaths;  // A failed restart must not end the workers that are training.
    replace(slot, error.what());
  }
}

void Launcher::wait(Duration longest) {
  std::vector<pollfd> watched{{signals_.get(), POLLIN, 0}};
  int limit_ms = poll_ms;
  for (const Slot& slot : slots_) {
    if (slot.restart || slot.start_at) limit_ms = restart_poll_ms;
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
    read_status(slot);  // First, so that each line is prefixed with the worker's latest rank.
    if (own[1].revents != 0) slot.process->out.relay(prefix(slot));
    if (own[2].revents != 0) slot.process->err.relay(prefix(slot));
  }
  signalfd_siginfo info{};
  while (::read(signals_.get(), &info, sizeof info) == sizeof info) {
    handle_signal(static_cast<int>(info.ssi_signo));
  }
}

/// Takes in the worker's new reports, which may move deadlines and the coordinator's address.
void Launcher::read_status(Slot& slot) {
  const WorkerStatus& worker = slot.process.value().status();
  const std::string known = worker.coordinator;
  const std::uint64_t saved_bytes = worker.saved_bytes;
  if (!slot.process->ipc.listen()) return;
  job_.note(worker);
  if (worker.end == Reason::evicted && !slot.kill_at && !worker.has_last_copy) {
    slot.kill_at = Clock::now() + eviction_exit_time;
  }
  if (worker.restart && !slot.kill_at) slot.kill_at = Clock::now() + job_.latest.grace_period;
  // A checkpoint write that makes progress extends the grace period.
  if (kill_at_ && worker.saved_bytes != saved_bytes) {
    kill_at_ = std::max(*kill_at_, Clock::now() + job_.latest.grace_period);
  }

  if (worker.coordinator.empty() || worker.coordinator == known) return;
  if (worker.coordinator == coordinator_.address()) return;
  if (!known.empty()) log::info("the coordinator has moved to {}", worker.coordinator);
  coordinator_.follow(worker.coordinator);
  if (run_folder_) run_folder_->write({worker.coordinator, options_.job_key});
}

void Launcher::handle_signal(int number) {
  const bool has_steps_to_save =
      job_.any_stepped && !job_.is_stopping && !job_.outcome && observer_ == nullptr;
  if (observer_ != nullptr && number != SIGCHLD && number != SIGTSTP) {
    std::exchange(observer_, nullptr)->on_interruption();
  }
  if (number == SIGINT && has_steps_to_save) {
    log::info("interrupted; press Ctrl-C again to kill the workers before they have saved");
    stop();
  } else if (number == SIGINT || number == SIGQUIT) {
    kill_workers(1, "interrupted");
  } else if (number == SIGTSTP) {
    signal_all(SIGSTOP);
    std::raise(SIGSTOP);
    signal_all(SIGCONT);
  } else if (number != SIGCHLD && !job_.is_stopping) {
    stop();
  }
}

/// Asks a job of one node to save and stop. In a job of several nodes only this node's workers
/// leave, and the job stops only if the workers of every node do.
void Launcher::stop() {
  job_.is_stopping = true;
  kill_at_ = Clock::now() + job_.latest.grace_period;
  Service* service = arguments_.is_only_node() ? coordinator_.service() : nullptr;
  if (service != nullptr) service->stop_job();
  for (Slot& slot : slots_) {
    if (!slot.process) continue;
    read_status(slot);
    if (!slot.has_member()) slot.process->signal(SIGTERM);
    if (service == nullptr) slot.process->ipc.ask_to_leave();
  }
}

/// Does what is due in one slot: handles an exit, starts a worker, or kills one that is overdue.
void Launcher::supervise(Slot& slot) {
  if (slot.process) {
    if (const std::optional<Exit> exit = slot.process->poll()) on_exit(slot, *exit);
  }
  if (slot.restart) {
    restart_policy_.poll(*slot.restart, std::ranges::any_of(slots_, &Slot::has_member));
    apply_verdict(slot);
  }
  if (slot.start_at && Clock::now() >= *slot.start_at && !fork_server_.is_worth_waiting_for())
    start(slot);
  if (slot.process && slot.kill_at && Clock::now() >= *slot.kill_at) slot.process->signal(SIGKILL);
  if (!slot.process || !slot.process->stopped()) return slot.stopped_since.reset();

  if (!slot.stopped_since) slot.stopped_since = Clock::now();
  if (Clock::now() < *slot.stopped_since + job_.latest.heartbeat_timeout + 500ms) return;
  if (job_.outcome && job_.outcome != Reason::finished && slot.has_rank()) {
    slot.process->signal(SIGCONT);  // It may hold the last copy of state, and must save that.
  } else if (may_kill_stopped(slot)) {
    slot.process->signal(SIGKILL);
  }
}

/// Whether a worker that has been stopped for longer than the heartbeat timeout may be killed. A
/// member may hold the only copy of some state, so it is killed only once the job trains without
/// it. The coordinator does not watch a worker before it has joined or after the job has ended, so
/// the launcher decides those cases alone.
bool Launcher::may_kill_stopped(Slot& slot) {
  const WorkerStatus& worker = slot.process.value().status();
  if (job_.outcome || worker.end) return true;
  if (!slot.has_member()) {
    // If every member here is stopped too, the whole job is suspended, and this worker with it.
    const auto runs = [](const Slot& each) { return each.has_member() && !each.stopped_since; };
    return std::ranges::any_of(slots_, runs) || std::ranges::none_of(slots_, &Slot::has_member);
  }
  const auto ask = [this] { return coordinator_.ask({.verb = Verb::status}); };
  const std::optional<bool> is_evicted = slot.eviction_check.poll(worker.member, ask);
  // After an answer, supervise() leaves the worker alone for another half second.
  if (is_evicted.has_value()) slot.stopped_since = Clock::now() - job_.latest.heartbeat_timeout;
  return is_evicted.value_or(false);
}

void Launcher::on_exit(Slot& slot, const Exit& exit) {
  Process& process = slot.process.value();
  const int pid = process.pid();
  read_status(slot);
  fork_server_.poll(shared_variables());  // The worker may have only just described itself.
  process.out.close(prefix(slot));
  process.err.close(prefix(slot));
  const WorkerStatus worker = process.status();
  const bool died = job_.note_exit(worker, exit);
  const bool is_wanted = observer_ != nullptr && !job_.forced_status &&
                         observer_->on_exit(process, exit, job_.outcome.has_value());
  // The script may not bear that a library is already imported, and would use up the restarts.
  if (died && exit.status && !worker.joined && process.is_forked())
    fork_server_.give_up("a forked worker has failed before it joined");
  slot.process.reset();
  slot.stopped_since.reset();

  // Status 2 means wrong usage, and ends the job if an initial member gives it before the first
  // step. Later, or from a newcomer, it is a death like any other.
  if (exit.status == 2 && slot.initial_member && !job_.any_stepped)
    kill_workers(2, fmt::format("process {} reports wrong usage", pid));
  if (job_.forced_status) return;
  if (worker.restart && !job_.is_ending()) return follow_restart(slot, *worker.restart);
  if (worker.joined) slot.initial_member.reset();
  if (worker.initial_rank >= 0) slot.rank = worker.initial_rank;
  slot.has_finished = exit.status == 0;
  if (!slot.has_finished) ++slot.early_deaths;
  if (worker.joined) slot.early_deaths = 0;

  const std::string death = fmt::format("process {} {}", pid, to_string(exit));
  // As when the workers have taken all GPUs. Another would fail alike, and use up their restarts.
  if (died && exit.status && !worker.joined && slot.local_rank >= arguments_.workers &&
      slot.restarts == 0) {
    log::warning("the spare with LOCAL_RANK {} has failed before it joined, and is left out: {}",
                 slot.local_rank, death);
    return give_up_on(slot);
  }
  if ((died && !was_dismissed(worker)) || is_wanted)
    return replace(slot, death, worker.end == Reason::evicted);
  if (died && !job_.outcome) log::info("{}", death);
  give_up_on(slot);
}

/// Starts another worker in the slot, if the job allows it.
void Launcher::replace(Slot& slot, const std::string& death, bool was_evicted) {
  slot.restart = restart_policy_.request(death, was_evicted);
  apply_verdict(slot);
}

/// The job has told the slot's worker to start again, as it has all others. That costs no restart.
void Launcher::follow_restart(Slot& slot, const protocol::Restart& restart) {
  fork_server_.stop();  // The new workers run the code that is on disk now.
  if (job_.any_stepped) checkpoint::mark_as_resuming(memory_.storage());
  const std::string world = std::to_string(restart.world);
  sizes_ = {{"WORLD_SIZE", world},
            {"ROLE_WORLD_SIZE", world},
            {"LOCAL_WORLD_SIZE", std::to_string(std::min(restart.world, arguments_.workers))},
            {"REGROUP_MAX_WORLD_SIZE", std::to_string(restart.max_world)}};
  for (Slot& each : slots_) each.rank = std::min(each.rank, restart.world - 1);
  if (restart.rank >= 0) slot.rank = restart.rank;
  slot.initial_member = restart.rank >= 0 ? std::optional(restart.rank) : std::nullopt;
  slot.start_at = Clock::now();
  ++slot.restarts;
}

/// Acts on the slot's restart request, if the policy has decided it.
void Launcher::apply_verdict(Slot& slot) {
  const RestartPolicy::Request& request = slot.restart.value();
  if (!request.is_granted.has_value()) return;
  if (*request.is_granted) {
    slot.start_at = Clock::now() + restart_policy_.announce(request, slot.early_deaths);
    ++slot.restarts;
  } else {
    if (!job_.outcome) log::info("{}", request.death);
    give_up_on(slot);
  }
  slot.restart.reset();
}

/// No more workers will start in the slot. If the job still expects an initial member from the
/// slot, this tells the coordinator not to wait.
void Launcher::give_up_on(Slot& slot) {
  slot.start_at.reset();
  if (!slot.initial_member) return;
  if (Service* service = coordinator_.service())
    return service->lose_initial_member(*slot.initial_member);
  coordinator_.send({.verb = Verb::absent, .rank = *slot.initial_member});
}

/// Whether this launcher's coordinator still serves workers of other launchers. The launcher must
/// then stay, although all of its own workers are gone.
bool Launcher::serves_others() {
  const Service* service = coordinator_.service();
  if (service == nullptr || job_.is_stopping || job_.forced_status) return false;
  const Service::Status status = service->status();
  job_.note(status);
  const bool awaits_workers = status.restarting_since && !arguments_.is_only_node() &&
                              control_time() < *status.restarting_since + options_.join_timeout;
  return !status.outcome && (status.members > 0 || awaits_workers);
}

/// Tells this launcher's coordinator whether new workers can still come. Once the job is over,
/// cancels pending starts, and kills the workers that outlast their time to exit.
void Launcher::update_job() {
  if (Service* service = coordinator_.service()) {
    job_.note(service->status());
    const auto is_coming = [](const Slot& slot) { return slot.in_use() && !slot.has_member(); };
    // In a job of several nodes, another node can always come back.
    const bool expected = !arguments_.is_only_node() || restart_policy_.may_restart() ||
                          std::ranges::any_of(slots_, is_coming);
    if (std::exchange(expects_newcomers_, expected) != expected)
      service->expect_newcomers(expected);
  }
  const auto is_due = [](const Slot& slot) { return slot.start_at || slot.restart; };
  if (!restart_policy_.may_restart() && std::ranges::none_of(slots_, is_due)) fork_server_.stop();
  for (Slot& slot : slots_) {
    if (slot.start_at && job_.is_ending()) give_up_on(slot);
  }
  const auto finishes = [&](const Slot& slot) {
    return slot.process && job_.is_finishing(slot.process->status());
  };
  if (std::ranges::any_of(slots_, finishes)) {
    if (!job_.is_stopping) kill_at_.reset();
  } else if (job_.outcome && !kill_at_) {
    kill_at_ = Clock::now() +
               (job_.outcome == Reason::finished ? spare_exit_time : job_.latest.grace_period);
  }
  if (kill_at_ && Clock::now() >= *kill_at_) signal_all(SIGKILL);
}

void Launcher::watch_foreign_program() {
  if (job_.latest.joined || job_.is_ending()) return;
  const Service* service = coordinator_.service();
  const bool has_any_joined = service != nullptr && service->status().policy;
  if (has_any_joined || std::ranges::none_of(slots_, &Slot::in_use)) return;
  std::vector<ForeignProgramWatch::History> ranks;
  for (const Slot& slot : slots_) {
    if (slot.initial_member) ranks.push_back({slot.early_deaths, slot.has_finished});
  }
  if (const auto why = foreign_program_.poll(ranks)) kill_workers(1, *why);
}

/// Kills this node's workers at once, and fixes the launcher's exit status.
void Launcher::kill_workers(int status, const std::string& why) {
  if (job_.forced_status) return;
  job_.forced_status = status;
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
      slot.has_member() ? slot.process.value().status().rank : slot.initial_member.value_or(-1);
  return rank < 0 ? "[spare] " : fmt::format("[{}] ", rank);
}

int Launcher::finish() {
  const int status = job_.exit_status();
  if (job_.outcome == Reason::finished && status != 0 && !job_.forced_status) {
    const char* why =
        "a rank has failed before its first call or after its last, where nobody can redo its work";
    log::error("{}", why);
    if (Service* service = coordinator_.service()) service->record_failure(why);
  }
  const bool may_lose_steps = status != 0 && job_.outcome != Reason::finished;
  return may_lose_steps && !job_.forced_status ? save_from_memory(status) : status;
}

/// The workers are gone, and the best checkpoint may lie only in this process's memory. Returns the
/// exit status, which is 75 if the job has failed for lost state and can now resume.
int Launcher::save_from_memory(int status) {
  memory_.stop();
  const bool is_over = arguments_.is_only_node() || job_.outcome;
  const std::optional<checkpoint::Spilled> saved =
      checkpoint::spill(memory_.storage(), options_.checkpoint_keep, !arguments_.is_only_node(),
                        is_over && !arguments_.is_only_node() ? job_.latest.heartbeat_timeout : 0s);
  if (!saved) return status;
  const std::string folder = quote(saved->folder.string());
  log::warning("step {} was in memory, and is saved in {}; to resume, give --checkpoint-dir {}",
               saved->id.step, folder, folder);
  const bool is_mistake = job_.outcome == Reason::mismatch || job_.outcome == Reason::failed;
  return is_over && !is_mistake ? 75 : status;
}

}  // namespace regroup::tools
