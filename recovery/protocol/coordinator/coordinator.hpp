#pragma once

#include <optional>
#include <string>

#include "recovery/protocol/coordinator/admissions.hpp"
#include "recovery/protocol/coordinator/evictor.hpp"
#include "recovery/protocol/coordinator/operator_requests.hpp"
#include "recovery/protocol/coordinator/report_collector.hpp"
#include "recovery/protocol/coordinator/status_reporter.hpp"
#include "recovery/protocol/coordinator/stop_rules.hpp"
#include "recovery/protocol/coordinator/store_server.hpp"
#include "recovery/protocol/coordinator/view_chooser.hpp"

namespace regroup::protocol {

/// Decides who is in the job. It is not on a step's path: while all is well it only answers
/// heartbeats.
///
/// It takes the job from one generation to the next. When a member dies, lose() has the Evictor
/// remove it, and the PhaseTracker ends the generation by sending every participant a Stop. Once
/// all have reported, decide() chooses the next view and carry_out() announces it. The other
/// collaborators each answer one question on the way, and return findings or write to the outbox.
///
/// A state machine with no I/O, clock or threads. CoordinatorRole passes it most of its events.
class Coordinator {
 public:
  /// A job's first coordinator. `out` must outlive it.
  Coordinator(Effects& out, std::optional<EpochRecord> epoch, std::int64_t launch);
  /// A successor whose failover has won.
  Coordinator(Effects& out, const Handover& handover, Time now);

  /// For a first coordinator that other machines can reach. If the job has a checkpoint folder, it
  /// then proposes an epoch record before the job forms, and commit_epoch() says whether the folder
  /// can serve as the lease store.
  void seek_lease_store() noexcept { seeks_lease_store_ = true; }

  /// For a first coordinator that takes the place of one whose job has restarted its workers. Spent
  /// injections and the count of restarts carry over. So do the retries of each step, unless the
  /// operator has asked for the restart, perhaps to mend their cause.
  void follow_restart(const Coordinator& last);

  Admission join(Hello hello, Time now);
  Admission rejoin(const Rejoin& rejoin, Time now);
  /// For every command but `status`.
  Answer command(const Command& command, Time now);
  /// Messages from a member that has been excluded are dropped.
  void receive(MemberId from, MemberMessage message, Time now);
  void lose(MemberId member, std::string evidence, Time now);
  void tick(Time now);

  /// A member's connection has broken and has been resumed, so the network itself is at fault.
  void note_outage() { links_.reset_after_outage(); }

  /// Says whether a launcher can still start a worker. If none can, no recovery waits for one.
  void expect_newcomers(bool expected, Time now);

  /// Answers Effects::proposal. `epoch` is empty if the checkpoint folder cannot be the lease
  /// store.
  void commit_epoch(std::optional<EpochRecord> epoch, Time now);

  trace::Status status(Time now) const { return status_.status(phase(), ending_, now); }
  const Membership& members() const noexcept { return members_; }
  /// The policy of the first member that joined. Null until then.
  const Policy* policy() const noexcept { return is_known(policy_) ? &policy_ : nullptr; }
  /// Set once the job has ended.
  const std::optional<End>& outcome() const noexcept { return tracker_.outcome(); }
  const CoordinatorState& state() const noexcept { return state_; }
  bool stands_aside() const noexcept { return failures_.stands_aside(); }
  /// Whether members that it has lost touch with may go on under another coordinator.
  bool may_have_rival() const noexcept { return failures_.has_unfenced(); }

 private:
  // Messages from members.
  void handle(Member& member, Heartbeat& heartbeat);
  void handle(Member& member, const Declaration& declaration);
  void handle(Member& member, Report& report);
  void handle(Member& member, ProbeReply& reply);
  void handle(Member& member, const Resumed& resumed);
  void handle(Member& member, const Saved& saved);
  void handle(Member& member, const Claim& claim);
  void handle(Member& member, const PeerDied& death);
  void handle(Member& member, const BadDevice& bad);
  void handle(Member& member, const Verdict& verdict);
  void handle(Member& member, const StopRequest& request);
  void handle(Member& member, const ProgramFailure& failure);
  void handle(Member& member, const Backtrace& backtrace);
  void handle(Member& member, const End& end);
  void handle(Member& member, StartUpLog& log);
  void handle(Member& member, const StoreRequest& request);
  bool conforms(const Member& member, const Declaration& declaration);
  void replicate();

  Phase phase() const noexcept { return tracker_.phase(); }
  void check_phase();
  void dismiss(MemberId id, End end);
  void dismiss_duplicates(Member& member);

  // From one generation to the next.
  void advance();
  void form_initial_view();
  void request_boundary();
  void decide();
  bool awaits_spares(const Decision& decision);
  bool is_epoch_committed(const Decision& decision);
  void carry_out(Plan plan);

  Effects& out_;
  Policy policy_{.world_size = 0};
  CoordinatorState state_;
  CoordinatorState last_replicated_;
  std::optional<EpochRecord> epoch_;  ///< The latest that the lease store is known to hold.
  const Term term_;
  bool seeks_lease_store_ = false;

  Time now_{};  ///< The time of the event that is being handled.
  Time last_tick_{};

  Membership members_;
  const View& view_ = members_.view();
  LinkChecker links_;
  Admissions admissions_{policy_, state_, term_, members_, out_};
  OperatorRequests requests_{policy_, state_, members_};
  StatusReporter status_{policy_, members_, out_};
  FailureDetector failures_{policy_, state_, members_, links_, out_};
  HangDetector hangs_{policy_, members_, status_, out_};
  StopRules stop_rules_{policy_, state_, members_, failures_};
  StoreServer store_{members_, out_};
  FullRestarts restarts_{policy_, state_, members_, out_, term_ == 0 && !epoch_};
  ViewChooser chooser_;
  PhaseTracker tracker_{state_, members_, status_, failures_, restarts_, out_};
  GenerationEnd& ending_ = tracker_.ending();
  ReportCollector reports_{policy_, state_, members_, tracker_, failures_, links_, chooser_};
  Evictor evictor_{policy_, members_, admissions_, tracker_, failures_,
                   hangs_,  links_,   chooser_,    status_,  out_};
};

}  // namespace regroup::protocol
