// How a member enters a job, and how it leaves one that has gone well.

#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <system_error>

#include "recovery/control/leader_elector.hpp"
#include "recovery/control/tls.hpp"
#include "recovery/job/job_impl.hpp"
#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/base/foreign_launchers.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/base/user_key.hpp"
#include "src/checkpoint/files.hpp"
#include "src/failpoint/fault_board.hpp"

namespace regroup {
namespace {

using namespace protocol;
using Clock = std::chrono::steady_clock;

Options complete(Options options) {
  if (options.host.empty()) {
    std::array<char, 256> name{};
    ::gethostname(name.data(), name.size() - 1);
    options.host = name.data();
  }
  if (!options.checkpoint_dir.empty()) {
    options.checkpoint_dir = std::filesystem::absolute(options.checkpoint_dir).lexically_normal();
  }
  if (!options.run_dir.empty()) options.run_dir = std::filesystem::absolute(options.run_dir);
  if (options.job_key.empty() && needs_folder_key(options)) {
    options.job_key = folder_key(options.checkpoint_dir);
  }
  if (options.rendezvous.empty() && options.coordinator.empty() && options.master.empty()) {
    options.job_key = random_key();
  } else if (::prctl(PR_GET_DUMPABLE) != 1 && options.transport != Transport::ucx) {
    log::warning(
        "using UCX and not shared memory, which no other process may open: this one is not "
        "dumpable, as after a change of user; prctl(PR_SET_DUMPABLE, 1) mends that");
    options.transport = Transport::ucx;
  }
  return options;
}

std::filesystem::path working_folder() {
  std::error_code removed;
  return std::filesystem::current_path(removed);
}

/// Orders the participants so that the first few are on different hosts, where there are several.
int turn_of(const View& view, int self) {
  std::map<std::string_view, int> counts;
  std::vector<int> ordinals(view.participants());
  for (int i = 0; i < view.participants(); ++i) ordinals[i] = counts[view.peer(i).host]++;
  int turn = 0;
  for (int i = 0; i < view.participants(); ++i) {
    if (std::pair(ordinals[i], i) < std::pair(ordinals[self], self)) ++turn;
  }
  return turn;
}

/// It travels in the clear, so it must not give the key away.
std::uint64_t job_id(const Options& options) {
  const std::string name = options.rendezvous.empty() ? "" : parse_etcd_url(options.rendezvous).job;
  return std::stoull(
      sign(options.job_key.empty() ? user_key() : options.job_key, "job " + name).substr(0, 16),
      nullptr, 16);
}

}  // namespace

Job::Impl::Impl(Options options)
    : options_(complete(std::move(options))),
      working_folder_(working_folder()),
      injections_(Injection::parse(options_.inject)),
      coordinator_(find_coordinator()),
      comm_(latch_, {.job = job_id(options_),
                     .transport = options_.transport,
                     .op_timeout = options_.op_timeout,
                     .midway = Injector::follows_operations(injections_) ? midway_hook() : nullptr,
                     .network = interface_towards(coordinator_.host),
                     .heartbeat_timeout = options_.heartbeat_timeout,
                     .ordered_reductions = options_.ordered_reductions,
                     .flight = journal_.flight(),
                     .stopwatch = step_timer_.stopwatch()}),
      vote_group_(comm_.group(InternalGroup::vote)),
      state_group_(comm_.group(InternalGroup::state)),
      repair_group_(comm_.group(InternalGroup::repair)),
      injector_(
          injections_,
          {[this](std::uint32_t index) { return client_->claim(index); },
           [this] { abort(Cause::application, "an injected fault"); }, [this] { request_leave(); },
           [this](const Injection& injection) { inject_damage(injection); },
           [this](const Injection& injection) { step_timer_.slow_down(injection); },
           [this](Injection::Kind kind) { return can_damage(kind); }}) {
  stack_dumper_.follow_this_thread();
  if (options_.handle_signals) signals_.install();
  if (!options_.checkpoint_dir.empty()) open_checkpointer(options_.checkpoint_dir);
}

Job::Impl::~Impl() {
  Impl* self = this;
  latest_.compare_exchange_strong(self, nullptr);
  stop_rescuer();
  tell_launcher();
  thrown_.reset();
  before_release();
}

void Job::Impl::open_checkpointer(const std::filesystem::path& folder) {
  const auto writing = [this](std::int64_t step) {
    injector_.reach({Point::checkpoint, member_, rank_, generation_, step});
  };
  const auto lose = [this] { request_stop("another job has taken the checkpoint folder"); };
  checkpointer_.emplace(options_, folder,
                        Checkpointer::Hooks{writing, [this] { reach(Point::gasp); },
                                            [this] { reach(Point::load); }, lose});
}

/// With etcd it is the first server that has an address: all that matters is the route to it.
Address Job::Impl::find_coordinator() {
  const std::string& key = options_.job_key;
  if (!options_.rendezvous.empty()) {
    const std::vector<Address> servers = parse_etcd_url(options_.rendezvous).endpoints;
    for (const Address& server : servers) try {
        return resolve(server, key);
      } catch (const UsageError& error) {
        log::debug("{}", error.what());
      }
    return resolve(servers.front(), key);
  }
  // A scheduler may publish the name of a host only once that is up.
  const Duration patience = key.empty() ? Duration::zero() : options_.join_timeout;
  if (!options_.coordinator.empty())
    return resolve(parse_address(options_.coordinator), key, patience);
  const Address address =
      options_.master.empty() ? Address{"127.0.0.1"} : parse_address(options_.master);
  if (options_.rank != 0 || is_running_in_folder(options_)) return resolve(address, key, patience);
  try {
    service_ = std::make_unique<Service>(address, key, options_.run_dir);
  } catch (const std::system_error& error) {
    if (error.code().value() != EADDRINUSE) throw;
    throw Terminated(Terminated::Reason::refused,
                     fmt::format("{}; either another process has rank 0, or another job has this "
                                 "MASTER_PORT",
                                 error.what()));
  }
  return service_->address();
}

void Job::Impl::join() {
  Hello hello{.rank = options_.rank,
              .policy = Policy::of(options_),
              .peer = {.host = options_.host, .address = comm_.address()},
              .device = options_.device,
              .pid = ::getpid(),
              .process_group = ::getpgrp(),
              .last_run = checkpointer_ ? checkpointer_->last_run() : 0,
              .preferred_rank = options_.preferred_rank,
              .master = options_.master,
              .node_size = std::atoi(std::string(read_variable("LOCAL_WORLD_SIZE")).c_str()),
              .expects_faults = FaultBoard::find().has_value()};
  const std::optional<NetworkInterface> route = interface_towards(coordinator_.host);
  const bool uses_etcd = !options_.rendezvous.empty();
  // A launcher listens before its own workers start. Another node's may be a while yet.
  const std::string_view node = read_variable("GROUP_RANK");
  const bool is_up =
      !uses_etcd && !options_.coordinator.empty() && !route && (node.empty() || node == "0");
  const Client::Settings settings{
      .coordinator = uses_etcd ? std::nullopt : std::optional(coordinator_),
      .own_ip = route ? route->ip : NetworkInterface::loopback().ip,
      .patience = is_up ? options_.heartbeat_timeout : options_.join_timeout,
      .backtrace = [this] { return stack_dumper_.dump(); }};
  const auto beat = [this](const std::string& endpoint, Time extended_deadline) {
    if (!endpoint.empty())
      launcher_.update([&](WorkerStatus& news) { news.coordinator = endpoint; });
    comm_.extension(std::max(Clock::time_point(extended_deadline), long_phases_.excuse().until));
    return pulse();
  };
  client_.emplace(options_, settings, std::move(hello), latch_, beat);
  try {
    await_rank();
  } catch (const Terminated& ending) {
    if (ending.reason() == Terminated::Reason::stopped) end(ending);  // Nothing may be saved.
    throw;
  }
}

void Job::Impl::await_rank() {
  const bool uses_etcd = !options_.rendezvous.empty();
  while (rank_ < 0) {
    const std::optional<CoordinatorMessage> order = await_order();
    if (!order) {
      throw Terminated(Terminated::Reason::failed,
                       member_ != MemberId::none ? "the coordinator is gone or silent"
                       : uses_etcd ? "cannot reach a coordinator through " + options_.rendezvous
                                   : "cannot reach the coordinator at " + to_string(coordinator_));
    }
    if (const auto* welcome = std::get_if<Welcome>(&*order)) {
      member_ = welcome->member;
      launch_ = welcome->coordinator_state.launch;
      if (checkpointer_) checkpointer_->join(launch_);
      journal_.record(trace::Joined{welcome->coordinator_state.launch, member_, options_.host,
                                    options_.device, ::getpid()});
      if (!options_.rank) enter(trace::Phase::standby);
      launcher_.update([&](WorkerStatus& news) {
        news.joined = true;
        news.member = member_;
      });
      injector_.reach({Point::join, member_, options_.rank.value_or(-1), 0, 1});
    } else if (const auto* start = std::get_if<Decision>(&*order)) {
      install(start->view);
      state_view_ = view_;
      machine_.start();
    } else if (const auto* peer_list = std::get_if<PeerList>(&*order)) {
      introduce(*peer_list);
    } else {
      accept(std::get<Offer>(*order));
    }
  }
  declaration_.initial_rank = rank_;
  launcher_.update([&](WorkerStatus& news) { news.initial_rank = rank_; });
}

/// Takes in the start-up log, which may come before any other order.
std::optional<CoordinatorMessage> Job::Impl::await_order() {
  while (std::optional<CoordinatorMessage> order = client_->await()) {
    auto* log = std::get_if<StartUpLog>(&*order);
    if (log == nullptr) return order;
    start_up_log_.entries.merge(log->entries);
  }
  return std::nullopt;
}

void Job::Impl::tell_launcher() {
  const std::optional<Terminated> ending = latch_.ending();
  const std::optional<End> said = ending && committed_step_ > 0 ? client_->end() : std::nullopt;
  launcher_.update([&](WorkerStatus& news) {
    if (ending && !news.end) news.end = ending->reason();
    news.has_last_copy = said && said->save;
    news.has_stepped = committed_step_ > 0;
    news.saved_bytes = checkpoint::bytes_written();
    news.handles_signals = signals_.is_installed();
  });
}

Heartbeat Job::Impl::pulse() {
  tell_launcher();
  if (launcher_.asked_to_leave()) request_leave();
  consider_rescue();
  LongPhases::Extension excuse = long_phases_.excuse();
  return {.step = committed_step_,
          .leaving = leaving(),
          .generation = generation_,
          .awaited = comm_.awaited(std::chrono::milliseconds(20)),
          .long_phase = std::move(excuse.name),
          .extension = std::max(excuse.until - Clock::now(), Duration()),
          .stall = has_timed_out() ? comm_.try_snapshot() : Stall{},
          .timings = step_timer_.take_timings(),
          .is_stuck = step_watch_.is_stuck(comm_.operations()),
          .saved_bytes = checkpoint::bytes_written()};
}

bool Job::Impl::has_timed_out() const {
  const std::optional<Fault> fault = latch_.fault();
  return fault && fault->cause == Cause::timeout;
}

void Job::Impl::install(const View& view) {
  const int self = view.index_of(member_).value();
  view_ = view;
  generation_ = view.generation;
  Roster roster{view.generation, view.mesh(), {}, self};
  for (int index = 0; index < view.participants(); ++index) {
    roster.entries.push_back({view.peer(index).member, view.peer(index).address});
  }
  if (self < view.world()) {
    rank_ = self;
    mesh_ = roster.mesh;
  }
  if (checkpointer_) checkpointer_->keep_folder(turn_of(view, self), view.generation);
  known_peers_ = roster.entries;
  journal_.record(
      trace::RankAssigned{view.generation, self < view.world() ? self : -1, view.world()});
  step_timer_.time_next_step(false);
  comm_.install(std::move(roster));
  launcher_.update([&](WorkerStatus& news) { news.rank = self < view.world() ? self : -1; });
  warn_of_host_loss_risk();
}

void Job::Impl::warn_of_host_loss_risk() {
  if (view_.index_of(member_) != 0 || !declaration_.complete) return;
  const auto why = host_loss_risk(view_, declaration_.states, options_.replicas);
  if (std::exchange(host_loss_risk_, why) == why || !why) return;
  log::warning("the loss of one host would lose the steps since the last checkpoint: {}", *why);
}

void Job::Impl::introduce(const PeerList& peer_list) {
  launcher_.update([](WorkerStatus& news) { news.rank = -1; });
  known_peers_.clear();
  for (const Peer& peer : peer_list.peers) known_peers_.push_back({peer.member, peer.address});
  // In a large job it will have traffic with only a few, and cannot know which.
  constexpr std::size_t most_warmed_up = 16;
  if (known_peers_.size() <= most_warmed_up) comm_.warm_up(known_peers_);
}

/// The program now sees a rank and builds its model, while the latch keeps it from communicating.
/// Its first operation or step leads it into the recovery that admits it.
void Job::Impl::accept(const Offer& offer) {
  machine_.accept(offer);
  if (machine_.is_admitted()) return;
  if (offer.rank != Offer::same_rank) {
    rank_ = offer.rank;
    mesh_ = Mesh(offer.world, offer.shape.value_or(MeshShape{}));
  }
  offered_shape_ = offer.shape;
  generation_ = offer.generation;
  halt("this member has yet to be admitted");

  Roster roster{offer.generation, mesh_, std::vector<Roster::Entry>(mesh_.world()), rank_};
  roster.entries[rank_] = {member_, comm_.address()};
  for (const Roster::Entry& entry : known_peers_) {
    if (entry.member != member_ && entry.member != MemberId::none) roster.entries.push_back(entry);
  }
  comm_.install(std::move(roster));
}

void Job::Impl::reach(Point point, std::string_view group, std::string_view operation) {
  injector_.reach({point, member_, rank_, generation_, current_step_, group, operation});
}

std::function<void(std::string_view, std::string_view)> Job::Impl::midway_hook() {
  return [this](std::string_view group, std::string_view operation) {
    Point point = Point::collective;
    if (group == vote_group_.name()) point = Point::voted;
    if (group == repair_group_.name()) {
      if (operation == "barrier") return;
      point = operation == "send" ? Point::donate : Point::receive;
    }
    reach(point, group, operation);
  };
}

}  // namespace regroup
