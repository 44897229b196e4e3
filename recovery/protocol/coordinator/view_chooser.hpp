#pragma once

#include <optional>
#include <span>
#include <string>
#include <variant>

#include "recovery/protocol/coordinator/effects.hpp"
#include "recovery/protocol/coordinator/membership.hpp"
#include "recovery/protocol/coordinator/phase.hpp"
#include "recovery/protocol/coordinator/stragglers.hpp"

namespace regroup::protocol {

/// Chooses the next view with the planner, prepares spares for their ranks in it, and announces it
/// to the members. Part of the Coordinator.
class ViewChooser {
 public:
  ViewChooser(const Policy& policy, const CoordinatorState& state, Term term,
              Generation next_generation, Membership& members, Effects& out)
      : policy_(policy),
        state_(state),
        term_(term),
        members_(members),
        out_(out),
        next_generation_(next_generation) {}

  void expect_newcomers(bool expected) noexcept { expects_newcomers_ = expected; }
  void add_to_start_up_log(StartUpLog& log) { start_up_log_.entries.merge(log.entries); }
  /// Lets a spare that the job has overtaken in its start-up go on to the steps.
  void skip_ahead(MemberId id, Time now);

  // While the job is running.

  /// The members have changed, so that growth may have become possible.
  void reconsider_growth() noexcept { may_grow_ = true; }
  /// Whether a growth that has waited for the rest of a returning host must now go ahead.
  bool is_growth_due(Time now) const { return growth_due_ && now >= *growth_due_; }
  /// Invites the spares that could grow the job or are to be warm, and says whether it is time to
  /// grow.
  bool wants_growth(Time now);

  /// Invites a spare for each straggler. Returns true if one is ready, and its straggler has been
  /// marked as leaving. That order means that the job neither waits nor shrinks.
  bool replace_straggler(const Stragglers& stragglers, Time now);

  // Once all participants have reported.

  /// Returns the plan for the next generation, or the End of the job, or nothing while the job
  /// waits for spares or for participants to report again. `stop` is Situation::stop, and
  /// `patience` how long to wait for a process that has yet to join.
  std::variant<std::monostate, Plan, End> choose(std::string stop, Duration patience,
                                                 GenerationEnd& ending, Time now);

  /// Makes the decision's view the current one, and returns the previous view. The decision keeps
  /// only the delta between the two.
  View install(Decision& decision);
  /// Sends the installed decision to every member.
  void announce(Decision decision);

  /// Each member that gets an offer reports again.
  void send_offers(const Invitations& invitations, Time now);

 private:
  Situation situation(std::span<const Survivor> survivors) const;
  bool must_keep_leavers(const GenerationEnd& ending) const;
  void warm_up_spares(Time now);
  void send_start_up_log(MemberId id);

  const Policy& policy_;
  const CoordinatorState& state_;
  const Term term_;
  Membership& members_;
  Effects& out_;

  Generation next_generation_;
  StartUpLog start_up_log_;
  bool expects_newcomers_ = true;
  bool has_warned_of_cold_spares_ = false;
  int world_limit_ = 0;   ///< The latest Report::world_limit that was not 0.
  bool may_grow_ = true;  ///< Something has changed since growth was last considered.
  std::optional<Time> growth_due_;
};

}  // namespace regroup::protocol
