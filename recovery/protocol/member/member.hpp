#pragma once

#include <cstdint>
#include <optional>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// A member's half of the commit and recovery protocol.
///
/// A state machine with no I/O, clock or threads, like Coordinator. Its driver carries out task(),
/// and reports the outcome with the event that the task names, or with interrupt() if a fault cuts
/// the task short. Job::Impl drives it with blocking calls, and the simulator with timers.
///
/// A program is a sequence of calls, of run() and once(). Each call covers a stretch of positions:
///
///     run(2)    opening, step 1, step 2, closing section
///     once(f)   opening, section
///
/// State moves between members, and to and from checkpoints, only under a position. So a member
/// that the job is ahead of skips calls until it reaches the one that holds the job's position.
class MemberMachine {
 public:
  /// What the member's protected state is worth.
  enum class Lifecycle : std::uint8_t {
    standby,      ///< It is in no view, and holds nothing: a spare or a former donor.
    loading,      ///< It is in a view, and its state has yet to get contents.
    catching_up,  ///< It has the job's state, while its program is still in earlier calls.
    training,     ///< Its state is that of position().
    closed,       ///< Other ranks have finished their steps, so nobody needs state any more.
    stranded,     ///< Closed, and the ranks that are left do not fill the mesh.
  };

  enum class Task : std::uint8_t {
    none,      ///< The call is over, and the program goes on. Then one of begin_*().
    catch_up,  ///< Undo what the program wrote while it skipped calls. Then caught_up().
    adopt,     ///< Take what the program wrote since its last call as right. Then done().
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
    resume,   ///< Publish in the new view, or stand by if it has no rank there. Then done().
    save,     ///< Write all that it holds as an emergency checkpoint of position(). Then done().
    /// Look for a peer's emergency checkpoint past transaction()'s vote. Then found_peer().
    watch,
    end,  ///< The member ends, with ending().
  };

  /// What lies between two positions, and is committed by all survivors or by none.
  struct Transaction {
    enum class Kind : std::uint8_t {
      opening,  ///< Checks that all ranks have adopted the same writes. It moves no position.
      step,
      closing,  ///< Whoever passes it knows that all have published the run's last step.
      section,
    };

    Kind kind = Kind::step;
    Position target;
    bool voted = false;
  };

  Task task() const noexcept { return task_; }
  Lifecycle lifecycle() const noexcept { return lifecycle_; }
  Activity activity() const noexcept { return activity_; }
  /// The job's, as far as this member knows.
  Position position() const noexcept { return position_; }
  /// Where the program's last completed call ended. A newcomer's lags behind position().
  Position program() const noexcept { return program_; }
  const std::optional<Transaction>& transaction() const noexcept { return transaction_; }
  /// From its arrival until the recovery is complete, or starts again.
  const std::optional<Decision>& decision() const noexcept { return decision_; }
  const Reload& reload() const noexcept { return reload_; }
  const End& ending() const noexcept { return ending_; }

  bool is_admitted() const noexcept { return lifecycle_ != Lifecycle::standby; }
  bool is_closed() const noexcept { return lifecycle_ >= Lifecycle::closed; }
  bool holds_state() const noexcept {
    return lifecycle_ == Lifecycle::training || lifecycle_ == Lifecycle::catching_up;
  }
  /// The job is past the program's latest call.
  bool is_behind() const noexcept { return position_ > call_end_.value_or(program_); }
  bool is_stale() const noexcept { return is_stale_; }
  /// It has asked to go back to a checkpoint.
  bool distrusts_state() const noexcept { return roll_back_to_.has_value(); }
  /// No coordinator answers, so the members' checkpoint files stand in for their reports.
  bool is_alone() const noexcept { return is_alone_; }
  /// Some rank has asked, in the last vote, to report at this step boundary.
  bool yields() const noexcept { return yields_; }
  /// It has voted, and knows neither that all survivors commit nor that none does.
  bool is_in_doubt() const noexcept;
  /// Whether it has a rank in the view of decision(), and is not only a donor.
  bool has_rank() const noexcept { return has_rank_; }

  /// Fills in what the protocol decides by. The driver adds its fault, declaration and holdings.
  Report report(Generation generation) const;

  // The program's calls.

  void begin_run(std::int64_t last_step);
  void begin_section();
  /// For a recovery between calls. With Activity::raw the program has met the fault itself. With
  /// Activity::section the library has, and the call also ends if the job goes on without it.
  void begin_recovery(Activity activity);
  /// For a last recovery. It adopts nothing, as the program may be halfway through its writes.
  void begin_stop();
  /// The body has thrown before its commit point. The driver has undone the transaction.
  void abandon_call();
  /// Asks for a checkpoint of `step` or earlier in the next report.
  void request_roll_back(std::int64_t step) { roll_back_to_ = step; }

  // The outcomes of tasks.

  void done();
  /// `needs_repair` if undoing the program's writes has left holes, or stale derived state.
  void caught_up(bool needs_repair);
  /// With the checkpoint's position, or nothing if the job has started afresh.
  void loaded(std::optional<Position> checkpoint);
  void enter_vote();
  void pass_vote(bool yields);
  /// With the position of that checkpoint, or nothing if none has appeared in time.
  void found_peer(std::optional<Position> saved);
  void interrupt();

  // What the coordinator says.

  /// Generation 0, for the job's first members.
  void start();
  void decide(Decision decision, MemberId self);
  void accept(const Offer& offer);
  /// The job stops, and another member will not come to this call. The driver has put the state
  /// back.
  void undo_opening();
  /// `can_save` if the program still has its state.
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
  std::optional<Position> call_end_;  ///< None in a call that only recovers.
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
  bool must_leave_call_ = false;  ///< Others are in the next call, and it recovers or saves there.
  End ending_;
};

}  // namespace regroup::protocol
