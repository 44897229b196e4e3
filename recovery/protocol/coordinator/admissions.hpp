#pragma once

#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "recovery/protocol/coordinator/failover.hpp"
#include "recovery/protocol/coordinator/membership.hpp"

namespace regroup::protocol {

/// Lets processes into the job: initial members, newcomers, and members that reconnect after a
/// failover. It also finds the spares that must be sent away again. Part of the Coordinator.
class Admissions {
 public:
  Admissions(const Policy& policy, const CoordinatorState& state, Term term, Membership& members,
             Effects& out)
      : policy_(policy), state_(state), term_(term), members_(members), out_(out) {}

  /// Why the process cannot join, if it cannot. The reason is `mismatch` if an initial member has
  /// other options than the job. That must end the job, as nobody can tell which options are right.
  std::optional<End> check(const Hello& hello);

  /// Adds and welcomes a process that has passed check().
  MemberId admit(Hello hello, Time now);

  /// The job will form without the initial member of this rank.
  void mark_absent(Rank rank) { absent_.insert(rank); }
  /// Does the same for every initial member that has not joined.
  void stop_waiting();
  const std::set<Rank>& absent() const noexcept { return absent_; }

  /// The view of generation 0, once every initial member has joined or is absent. It always has the
  /// size that was asked for, and the ranks of absent members are vacant.
  std::optional<View> initial_view() const;

  /// Adds and welcomes the members that a failover has found, and installs its view. Returns true
  /// if some member had missed the last decision, so that the recovery has to start again.
  bool restore(const Handover& handover, Time now);

  /// Adds a spare that has its id from an earlier coordinator, or says why it is turned away.
  std::optional<End> readmit_spare(const Rejoin& rejoin, bool is_job_ending, Time now);
  void welcome(MemberId id) { out_.send(id, Welcome{id, term_, state_}); }

  /// How many of the predecessor's spares are still expected to reconnect, and until when.
  int expected_spares(Time now) const { return now < spares_deadline_ ? expected_spares_ : 0; }
  Time spares_deadline() const noexcept { return spares_deadline_; }

  struct Review {
    std::vector<std::pair<MemberId, End>> dismissals;  ///< The spares that must be sent away.
    std::vector<MemberId> overtaken;  ///< Those waiting in a start-up that the job has passed.
  };

  Review review_spares() const;

  /// The refusal of a process that was started for the rank of a living member.
  static End duplicate_of(Rank rank);

 private:
  /// The rank that the process takes as an initial member, if it is one.
  std::optional<Rank> initial_rank_of(const Hello& hello) const;

  const Policy& policy_;
  const CoordinatorState& state_;
  const Term term_;
  Membership& members_;
  Effects& out_;

  std::set<Rank> absent_;
  int expected_spares_ = 0;
  Time spares_deadline_{};
};

}  // namespace regroup::protocol
