#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// A member's half of the commit and recovery protocol.
///
/// A state machine with no I/O, clock or threads. Its driver carries out task(), and reports the
/// outcome with the event that the task's comment names, or with interrupt() if a fault cuts the
/// task short. recovery/job drives it with blocking calls, and the simulator with timers.
///
/// A program is a sequence of calls of run() and once(). Each call covers a stretch of positions:
///
///     run(2)    opening, step 1, step 2, closing section
///     once(f)   opening, section
///
/// State moves between members, and to and from checkpoints, only under a position. So a member
/// whose program is behind the job skips calls, until it reaches the call that holds the job's
/// position.
class MemberMachine {
 public:
  /// What the member's protected state holds.
  enum class Lifecycle : std::uint8_t {
    standby,      ///< Nothing. The member is in no view: it is a spare or a former donor.
    loading,      ///< Nothing yet. The member is in a view, and has to load its state.
    catching_up,  ///< The job's state, although the program is still in earlier calls.
    training,     ///< The state at position().
    closed,       ///< Other ranks have finished their steps, so nobody needs state any more.
    stranded,     ///< Closed, and the ranks that are left do not fill the mesh.
  };

  enum class Task : std::uint8_t {
    none,      ///< The call is over, and the program goes on. Then one of begin_*().
    catch_up,  ///< Undo what the program wrote while it skipped calls. Then caught_up().
    adopt,     ///< Accept what the program wrote since its last call. Then done().
    load,      ///< Fill the state, from a checkpoint or the program. Then loaded().
    compute,   ///< Run the body of transaction(), up to its commit point. Then enter_vote().
    vote,      ///< Wait until every rank has entered the vote. Then pass_vote().
    update,    ///< Apply transaction(). It is local, and no fault stops it. Then done().
    publish,   ///< Refresh what derives from the state. Then done().
    /// Send report(), and wait. Then decide(), accept() or lose_coordinator().
    report,
    discard,  ///< Undo transaction(), if any, and drop all state if is_stale(). Then done().
    rebuild,  ///< Install the view of decision(). Then done().
    repair,   ///< Carry out the transfers of decision(). Then done().
    resume,   ///< Publish in the new view, or stand by with no rank in it. Then done().
    save,     ///< Write the state as an emergency checkpoint of position(). Then done().
    /// Look for a peer's emergency checkpoint past transaction()'s vote. Then found_peer().
    watch,
    end,  ///< The member ends, with ending().
  };

  /// The work between two positions. Either all survivors commit it, or none does.
  struct Transaction {
    enum class Kind : std::uint8_t {
      opening,  ///< Checks that all ranks have adopted the same writes. It moves no position.
      step,
      closing,  ///< A rank that passes it knows that all have published the run's last step.
      section,
    };

    Kind kind = Kind::step;
    Position target;
    bool voted = false;
  };

  Task task() const noexcept { return task_; }
  Lifecycle lifecycle() const noexcept { return lifecycle_; }
  Activity activity() const noexcept { return activity_; }
  /// The job's position, as far as this member knows.
  Position position() const noexcept { return position_; }
  /// Where the program's last completed call ended. For a newcomer, that is behind position().
  Position program() const noexcept { return program_; }
  const std::optional<Transaction>& transaction() const noexcept { return transaction_; }
  /// The decision that is being carried out. Empty once the recovery is complete, or starts again.
  const std::optional<Decision>& decision() const noexcept { return decision_; }
  const Reload& reload() const noexcept { return reload_; }
  const End& ending() const noexcept { return ending_; }

  bool is_admitted() const noexcept { return lifecycle_ != Lifecycle::standby; }
  bool is_closed() const noexcept { return lifecycle_ >= Lifecycle::closed; }
  bool holds_state() const noexcept {
    return lifecycle_ == Lifecycle::training || lifecycle_ == Lifecycle::catching_up;
  }
  /// Whether the job is past the program's latest call.
  bool is_behind() const noexcept { return position_ > call_end_.value_or(program_); }
  /// Whether the member has missed steps, so that its state is worthless.
  bool is_stale() const noexcept { return is_stale_; }
  /// Whether the member has asked to go back to a checkpoint.
  bool distrusts_state() const noexcept { return roll_back_to_.has_value(); }
  /// Whether the coordinator is lost, so that the members' checkpoint files stand in for their
  /// reports.
  bool is_alone() const noexcept { return is_alone_; }
  /// Whether some rank has asked, in the last vote, that all report at this step boundary.
  bool yields() const noexcept { return yields_; }
  /// Whether the member has voted, and does not know yet whether the survivors commit or discard.
  bool is_in_doubt() const noexcept;
  /// Whether the member has a rank in the view of decision(), and is not only a donor.
  bool has_rank() const noexcept { return has_rank_; }

  /// Fills in the fields that this machine knows. The driver adds the fault, the declaration and
  /// the holdings.
  Report report(Generation generation) const;

  // The program's calls.

  /// The last step of a run that ends by `replan`.
  static constexpr std::int64_t endless = std::numeric_limits<std::int64_t>::max();

  void begin_run(std::int64_t last_step);
  /// Chooses again what Task::compute is for, in a run with a plan: a section, or else a step, or
  /// the run's end once the job has reached `last`.
  void replan(bool is_section, Position last);
  void begin_section();
  /// Begins a recovery between calls. With Activity::raw the program has met the fault itself. With
  /// Activity::section the library has, and the call also ends if the job goes on without this
  /// member.
  void begin_recovery(Activity activity);
  /// Begins the last recovery of a member that is stopping. It adopts no writes, because the
  /// program may be halfway through them.
  void begin_stop();
  /// The body has thrown before its commit point. The driver has undone the transaction.
  void abandon_call();
  /// Asks for a checkpoint of `step` or earlier in the next report.
  void request_roll_back(std::int64_t step) { roll_back_to_ = step; }

  // The outcomes of tasks.

  void done();
  /// `needs_repair` is true if undoing the program's writes has left holes in the state, or has
  /// left derived state stale.
  void caught_up(bool needs_repair);
  /// Takes the checkpoint's position, or nothing if the job has started afresh.
  void loaded(std::optional<Position> checkpoint);
  /// Instead of loaded(), if only workers that all start again can make the first state.
  void cannot_start(std::string why);
  void enter_vote();
  void pass_vote(bool yields);
  /// The ballots show that no rank passes this vote. All go back to Task::compute, and vote again.
  void withdraw_vote();
  /// Takes the position of the peer's checkpoint, or nothing if none has appeared in time.
  void found_peer(std::optional<Position> saved);
  void interrupt();

  // Messages from the coordinator.

  /// Generation 0 has begun, and this is an initial member.
  void start();
  void decide(Decision decision, MemberId self);
  void accept(const Offer& offer);
  /// Goes back to the end of the previous call, because the job is stopping and another member will
  /// never reach this one. The driver has already restored the state.
  void undo_opening();
  /// `can_save` is true if the program still has its state.
  void lose_coordinator(bool can_save, std::string why);

 private:
  void begin(Activity activity, std::optional<Position> end);
  void advance();
  void begin_transaction();
  void leave_call();
  void follow_commit_rule(Position agreed);
  void after_verdict();
  void after_rebuild();
  void after_resume();
  void after_save();
  void end(Terminated::Reason reason, std::string why);

  Lifecycle lifecycle_ = Lifecycle::standby;
  Task task_ = Task::none;
  Position position_;

  // The program's call.
  Activity activity_ = Activity::section;
  Position program_;
  std::optional<Position> call_end_;  ///< Empty in a call that only recovers.
  std::optional<Transaction> transaction_;
  bool opening_is_due_ = false;
  bool yields_ = false;

  // A recovery.
  std::optional<Decision> decision_;
  Reload reload_{.may_start_afresh = true};
  std::optional<std::int64_t> roll_back_to_;
  bool has_rank_ = true;
  bool is_stale_ = false;
  bool is_alone_ = false;
  /// Peers have begun the next call, so this member must recover or save there.
  bool must_leave_call_ = false;
  End ending_;
};

}  // namespace regroup::protocol
