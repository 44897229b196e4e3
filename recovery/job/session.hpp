#pragma once

#include "recovery/job/save_watchdog.hpp"
#include "recovery/state/checkpointer.hpp"
#include "src/device/health.hpp"

namespace regroup {

/// The member's session with the coordinator. It joins the job, supplies the heartbeats, keeps the
/// launcher informed, holds the member's identity and current view, and raises the member's faults.
///
/// It is for the thread that holds the StateLock, except where a function says otherwise. Its
/// Client runs the heartbeat thread. A `checkpointer` argument is null if the job has no checkpoint
/// folder.
class MemberSession {
 public:
  MemberSession(MemberRuntime& runtime, SaveWatchdog& watchdog)
      : runtime_(runtime), watchdog_(watchdog) {}

  // The coordinator and the launcher.

  /// Starts the client and its heartbeats.
  void connect(std::uint32_t last_run);
  /// Blocks until the member has a rank: in generation 0, or a provisional one from an Offer.
  void await_rank(Checkpointer* checkpointer);
  /// Valid after connect(). Any thread.
  Client& client() { return *client_; }
  /// Like Client::await(), but it takes in the start-up log, which may precede any other message.
  std::optional<protocol::CoordinatorMessage> await_message();
  /// Call it after a task, to pass the number of committed steps on to other threads.
  void note_position();
  /// Any thread.
  void update_launcher();

  /// These implement the functions of Job that have the same names.
  void remember(std::string key, std::string value);
  std::optional<std::string> recall(const std::string& key) const;

  // The view.

  /// Identifies this launch of the job. See trace::Joined.
  std::int64_t launch() const noexcept { return launch_; }
  const protocol::View& view() const noexcept { return view_; }
  /// The last view that protected state was laid out for. It differs from view() once other ranks
  /// have finished, because no state moves any more.
  const protocol::View& state_view() const noexcept { return state_view_; }
  const Mesh& mesh() const noexcept { return mesh_; }

  /// Moves the member and its groups to `view`, which also becomes state_view() if `moves_state`.
  void install(const protocol::View& view, Checkpointer* checkpointer, bool moves_state);
  void accept(const protocol::Offer& offer);
  /// Lays the ranks of the current generation out as `mesh`.
  void set_mesh(const Mesh& mesh);
  /// If the member was offered a rank in a mesh of another shape, this has the coordinator refuse
  /// the member, and throws Terminated. If no coordinator answers, it returns the difference.
  std::optional<std::string> check_offered_shape(const MeshShape& shape);

  // Faults.

  /// Ends the generation, with this member as the culprit. Any thread.
  void abort(Cause cause, std::string_view reason);
  /// Trips the latch although nothing has failed, so that the member stops communicating and
  /// reports. If the coordinator `is_expecting` that report, the report carries no fault.
  void suspend(std::string why, bool is_expecting = true);
  /// Implements Job::request_stop(). Any thread.
  void request_stop(std::string_view reason);
  /// Any thread, or a signal handler.
  void request_leave() noexcept { is_leaving_ = true; }
  bool is_leaving() const noexcept { return is_leaving_ || runtime_.signals.received(); }

  /// Starts to watch the health of the device, if the process has used one.
  void watch_device();
  /// Logs, leaves, aborts or ends the member, as the finding's verdict says. Any thread.
  void act_on(const device::Finding& finding);

  /// Adds the latched fault to `report` and, after a timeout, what the member was waiting for.
  void add_fault(protocol::Report& report) const;
  void send_report(protocol::Report report);

 private:
  protocol::Heartbeat make_heartbeat(const std::string& endpoint, protocol::Time extended_deadline);
  bool has_timed_out() const;
  std::optional<Fault> fault_behind_abort() const;
  void connect_to_peers(const protocol::PeerList& peer_list);

  MemberRuntime& runtime_;
  SaveWatchdog& watchdog_;
  std::atomic<bool> is_leaving_ = false;
  bool is_report_expected_ = false;  ///< See suspend().

  std::int64_t launch_ = 0;
  protocol::View view_;
  protocol::View state_view_;
  Mesh mesh_;
  std::vector<Roster::Entry> known_peers_;  ///< A spare stays connected to these members.
  std::optional<MeshShape> offered_shape_;
  protocol::StartUpLog start_up_log_;
  std::size_t remembered_bytes_ = 0;  ///< This member's own share of the start-up log.

  /// The heartbeat thread uses this pointer until the client's destructor has joined it, by which
  /// time `owned_client_` already counts as empty.
  Client* client_ = nullptr;

  // These two run threads that use the fields above, so they are destroyed first.
  std::optional<Client> owned_client_;
  std::optional<device::HealthWatch> device_watch_;
};

}  // namespace regroup
