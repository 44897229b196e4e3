#include "recovery/job/session.hpp"

#include <unistd.h>

#include "src/base/foreign_launchers.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/files.hpp"
#include "src/checkpoint/manifest.hpp"
#include "src/checkpoint/memory_server.hpp"
#include "src/device/memory.hpp"

namespace regroup {
namespace {

using namespace protocol;
using Clock = std::chrono::steady_clock;
using Reason = Terminated::Reason;

/// The first few participants renew the job's claim on the checkpoint folder. This gives the index
/// of participant `self` in an order that puts those few on different hosts, if there are several.
int claim_renewal_index(const View& view, int self) {
  std::map<std::string_view, int> counts;
  std::vector<int> ordinals(view.participants());
  for (int i = 0; i < view.participants(); ++i) ordinals[i] = counts[view.peer(i).host]++;
  int index = 0;
  for (int i = 0; i < view.participants(); ++i) {
    if (std::pair(ordinals[i], i) < std::pair(ordinals[self], self)) ++index;
  }
  return index;
}

}  // namespace

// The coordinator and the launcher.

void MemberSession::connect(std::uint32_t last_run) {
  const Options& options = runtime_.options;
  // GCC 12 destroys a nested initializer twice if a later one throws, as FaultBoard::find() may.
  const Peer peer{.host = options.host, .address = runtime_.comm.address()};
  Hello hello{.rank = options.rank,
              .policy = Policy::of(options),
              .peer = peer,
              .device = options.device,
              .pid = ::getpid(),
              .process_group = ::getpgrp(),
              .last_run = last_run,
              .preferred_rank = options.preferred_rank,
              .master = options.master,
              .node_size = static_cast<int>(
                  std::strtol(std::string(read_variable("LOCAL_WORLD_SIZE")).c_str(), nullptr, 10)),
              .expects_faults = FaultBoard::find().has_value(),
              .has_launcher = checkpoint::MemoryClient().is_served(),
              .job_name = foreign_job_name({}, options.world_size)};
  const std::optional<NetworkInterface>& route = runtime_.network;
  const bool uses_etcd = !options.rendezvous.empty();
  // A launcher's coordinator listens before that launcher's own workers start, so they need not
  // wait long. The coordinator on another node may start much later.
  const std::string_view node = read_variable("GROUP_RANK");
  const bool is_up =
      !uses_etcd && !options.coordinator.empty() && !route && (node.empty() || node == "0");
  const Client::Settings settings{
      .coordinator = uses_etcd ? std::nullopt : std::optional(runtime_.coordinator),
      .own_ip = route ? route->ip : NetworkInterface::loopback().ip,
      .timeout = is_up ? options.heartbeat_timeout : options.join_timeout,
      .backtrace = [this] { return runtime_.stack_dumper.dump(); }};
  client_ = &owned_client_.emplace(options, settings, std::move(hello), runtime_.latch,
                                   std::bind_front(&MemberSession::make_heartbeat, this));
}

void MemberSession::await_rank(Checkpointer* checkpointer) {
  const Options& options = runtime_.options;
  while (runtime_.rank < 0) {
    const std::optional<CoordinatorMessage> message = await_message();
    if (!message) {
      throw Terminated(Reason::failed,
                       runtime_.member != MemberId::none ? "the coordinator is gone or silent"
                       : options.rendezvous.empty()
                           ? "cannot reach the coordinator at " + to_string(runtime_.coordinator)
                           : "cannot reach a coordinator through " + options.rendezvous);
    }
    if (const auto* welcome = std::get_if<Welcome>(&*message)) {
      runtime_.member = welcome->member;
      launch_ = welcome->coordinator_state.launch;
      if (checkpointer) checkpointer->join(launch_);
      runtime_.journal.record(
          trace::Joined{launch_, welcome->member, options.host, options.device, ::getpid()});
      if (!options.rank) runtime_.record_phase(trace::Phase::standby);
      runtime_.launcher.update([&](WorkerStatus& status) {
        status.joined = true;
        status.member = welcome->member;
      });
      runtime_.failpoints.hit_join();
    } else if (const auto* start = std::get_if<Decision>(&*message)) {
      install(start->view, checkpointer, true);
      runtime_.machine.start();
    } else if (const auto* peer_list = std::get_if<PeerList>(&*message)) {
      connect_to_peers(*peer_list);
    } else {
      accept(std::get<Offer>(*message));
    }
  }
  runtime_.launcher.update([&](WorkerStatus& status) { status.initial_rank = runtime_.rank; });
}

std::optional<CoordinatorMessage> MemberSession::await_message() {
  while (std::optional<CoordinatorMessage> message = client_->await()) {
    auto* log = std::get_if<StartUpLog>(&*message);
    if (log == nullptr) return message;
    start_up_log_.entries.merge(log->entries);
  }
  return std::nullopt;
}

void MemberSession::note_position() {
  const std::int64_t step = runtime_.step();
  if (!runtime_.machine.is_admitted() || runtime_.committed_step == step) return;
  // The coordinator and the launcher treat a job that has committed no step as one with nothing to
  // lose. So they learn of the first commit at once, and of later ones with the next heartbeat.
  if (runtime_.committed_step.exchange(step) != 0) return;
  update_launcher();
  client_->beat();
}

void MemberSession::update_launcher() {
  const std::optional<Terminated> ending = runtime_.latch.ending();
  const std::optional<End> coordinator_end =
      ending && runtime_.member != MemberId::none ? client_->end() : std::nullopt;
  runtime_.launcher.update([&](WorkerStatus& status) {
    if (ending && !status.end) status.end = ending->reason();
    status.has_last_copy = coordinator_end && coordinator_end->save && runtime_.committed_step > 0;
    if (coordinator_end) status.restart = coordinator_end->restart;
    status.has_stepped = runtime_.committed_step > 0;
    status.saved_bytes = checkpoint::bytes_written();
    status.handles_signals = runtime_.signals.is_installed();
  });
}

/// Runs on the heartbeat thread, which is also the clock for the member's other periodic duties.
Heartbeat MemberSession::make_heartbeat(const std::string& endpoint, Time extended_deadline) {
  CommContext& comm = runtime_.comm;
  if (!endpoint.empty()) {
    runtime_.launcher.update([&](WorkerStatus& status) { status.coordinator = endpoint; });
  }
  comm.extend_deadlines(
      std::max(Clock::time_point(extended_deadline), runtime_.long_phases.extension().until));
  // An operation that outlasts an extension must time out before a wait for its stream does.
  const Clock::time_point extended = std::max(comm.extended_deadline(), comm.long_wait_deadline());
  device::extend_drains(extended > Clock::now() ? extended + runtime_.options.abort_timeout
                                                : extended);
  update_launcher();
  if (runtime_.launcher.asked_to_leave()) request_leave();
  if (runtime_.committed_step > 0) watchdog_.check(*client_);
  LongPhases::Extension extension = runtime_.long_phases.extension();
  extension.until = std::max(extension.until, comm.long_wait_deadline());
  return {.step = runtime_.committed_step,
          .leaving = is_leaving(),
          .generation = runtime_.generation,
          .awaited = comm.awaited(std::chrono::milliseconds(20)),
          .long_phase = std::move(extension.name),
          .extension = std::max(extension.until - Clock::now(), Duration()),
          .stall = has_timed_out() ? comm.try_snapshot() : Stall{},
          .timings = runtime_.step_timer.take_timings(),
          .is_stuck = runtime_.step_watch.is_stuck(comm.operations()),
          .saved_bytes = checkpoint::bytes_written(),
          .checkpoint_step = runtime_.checkpoint_step,
          .aborts_for = fault_behind_abort(),
          .uses_device = comm.uses_device()};
}

/// A timeout is left to the report, which has the waits that explain it.
std::optional<Fault> MemberSession::fault_behind_abort() const {
  if (!runtime_.comm.device_has_aborted()) return std::nullopt;
  const std::optional<Fault> fault = runtime_.latch.fault();
  const bool is_told = fault && fault->generation == runtime_.generation &&
                       fault->cause != Cause::membership && fault->cause != Cause::timeout;
  return is_told ? fault : std::nullopt;
}

void MemberSession::remember(std::string key, std::string value) {
  if (start_up_log_.entries.contains(key)) return;
  require(checkpoint::is_utf8(key) && checkpoint::is_utf8(value),
          "a result of start-up work, and its key, must be UTF-8 text");
  require(key.size() + value.size() <= StartUpLog::max_bytes - remembered_bytes_,
          "the results of start-up work are past the limit of {}",
          format_size(StartUpLog::max_bytes));
  remembered_bytes_ += key.size() + value.size();
  start_up_log_.entries.emplace(key, value);
  client_->send(StartUpLog{{{std::move(key), std::move(value)}}});
}

std::optional<std::string> MemberSession::recall(const std::string& key) const {
  const auto found = start_up_log_.entries.find(key);
  return found == start_up_log_.entries.end() ? std::nullopt : std::optional(found->second);
}

// The view.

void MemberSession::install(const View& view, Checkpointer* checkpointer, bool moves_state) {
  const int self = view.index_of(runtime_.member).value();
  const Rank rank = self < view.world() ? self : -1;  // A donor has none.
  view_ = view;
  runtime_.generation = view.generation;
  Roster roster{view.generation, view.mesh(), {}, self};
  for (int index = 0; index < view.participants(); ++index) {
    roster.entries.push_back({view.peer(index).member, view.peer(index).address});
  }
  if (rank >= 0) {
    runtime_.rank = rank;
    mesh_ = roster.mesh;
  }
  if (checkpointer) checkpointer->keep_folder(claim_renewal_index(view, self), view.generation);
  known_peers_ = roster.entries;
  runtime_.journal.record(trace::RankAssigned{view.generation, rank, view.world()});
  runtime_.step_timer.time_next_step(false);
  runtime_.comm.install(std::move(roster));
  runtime_.launcher.update([&](WorkerStatus& status) { status.rank = rank; });
  if (moves_state) state_view_ = view;
}

/// A spare connects to the participants before it is needed, to shorten the recovery that admits
/// it.
void MemberSession::connect_to_peers(const PeerList& peer_list) {
  runtime_.launcher.update([](WorkerStatus& status) { status.rank = -1; });
  known_peers_.clear();
  for (const Peer& peer : peer_list.peers) known_peers_.push_back({peer.member, peer.address});
  // In a large job a rank talks to only a few peers, and a spare cannot know which those will be.
  constexpr std::size_t most_warmed_up = 16;
  if (known_peers_.size() <= most_warmed_up) runtime_.comm.warm_up(known_peers_);
}

/// A spare gets a provisional rank, for which the program builds its model. The tripped latch keeps
/// the program from communicating, so its first operation or step starts the recovery that admits
/// the member. To a member that is already admitted, an offer only names the position to go on to.
void MemberSession::accept(const Offer& offer) {
  runtime_.machine.accept(offer);
  if (runtime_.machine.is_admitted()) return;
  if (offer.rank != Offer::same_rank) {
    runtime_.rank = offer.rank;
    mesh_ = Mesh(offer.world, offer.shape.value_or(MeshShape{}));
  }
  offered_shape_ = offer.shape;
  runtime_.generation = offer.generation;
  suspend("this member has yet to be admitted");

  const MemberId self = runtime_.member;
  Roster roster{offer.generation, mesh_, std::vector<Roster::Entry>(mesh_.world()), runtime_.rank};
  roster.entries[roster.self] = {self, runtime_.comm.address()};
  for (const Roster::Entry& entry : known_peers_) {
    if (entry.member != self && entry.member != MemberId::none) roster.entries.push_back(entry);
  }
  runtime_.comm.install(std::move(roster));
}

void MemberSession::set_mesh(const Mesh& mesh) {
  runtime_.comm.set_mesh(mesh);
  mesh_ = mesh;
  // The coordinator made the current view before it knew the mesh, so the view lacks the shape.
  state_view_.shape = view_.shape = mesh.shape();
}

std::optional<std::string> MemberSession::check_offered_shape(const MeshShape& shape) {
  if (!offered_shape_ || offered_shape_ == shape) return std::nullopt;
  client_->send(Declaration{.shape = shape});
  while (client_->await()) continue;
  return difference(shape, *offered_shape_);
}

// Faults.

void MemberSession::abort(Cause cause, std::string_view reason) {
  runtime_.latch.raise(
      {cause, runtime_.generation, runtime_.member, runtime_.rank, truncate_reason(reason)});
}

void MemberSession::suspend(std::string why, bool is_expecting) {
  runtime_.latch.raise(
      {Cause::membership, runtime_.generation, MemberId::none, -1, std::move(why)});
  is_report_expected_ = is_expecting;
}

void MemberSession::request_stop(std::string_view reason) {
  require(!reason.empty(), "a stop needs a reason");
  client_->send(StopRequest{truncate_reason(reason)});
  abort(Cause::application, reason);
}

void MemberSession::watch_device() {
  if (!device::in_use()) return;
  // A stream may be waiting for a peer. The operation's timeout and the abort then free it first.
  device::set_drain_timeout(runtime_.options.op_timeout + runtime_.options.abort_timeout);
  device_watch_.emplace([this](const device::Finding& finding) { act_on(finding); });
}

void MemberSession::act_on(const device::Finding& finding) {
  using enum device::Verdict;
  switch (finding.verdict) {
    case proceed: return log::info("the device goes on after: {}", finding.evidence);
    case drain:
      log::warning("leaving at the next step, because of the device: {}", finding.evidence);
      return request_leave();
    case repair: return abort(Cause::device, finding.evidence);
    case keep_out: client_->send(BadDevice{}); [[fallthrough]];
    case restart:
      runtime_.latch.end({Reason::failed, "the device has failed: " + finding.evidence});
  }
}

void MemberSession::add_fault(Report& report) const {
  const std::optional<Fault> fault = runtime_.latch.fault();
  if (fault && !(is_report_expected_ && fault->cause == Cause::membership)) report.fault = fault;
  if (has_timed_out()) report.stall = runtime_.comm.stall();
}

void MemberSession::send_report(Report report) {
  client_->send(std::move(report));
  is_report_expected_ = false;
}

bool MemberSession::has_timed_out() const {
  const std::optional<Fault> fault = runtime_.latch.fault();
  return fault && fault->cause == Cause::timeout;
}

}  // namespace regroup
