#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "recovery/protocol/messages.hpp"

// The values that the Coordinator exchanges with its collaborators.
namespace regroup::protocol {

/// What the coordinator is waiting for. A job alternates between `running` and `collecting`, once
/// for each generation.
enum class Phase : std::uint8_t {
  gathering,   ///< The initial members are joining, and there is no view yet.
  running,     ///< The members repair their state and train.
  collecting,  ///< The generation is over, and the next decision needs every participant's report.
  saving,      ///< The members write an emergency checkpoint.
  ended,
};

/// What the coordinator has learnt about the end of the current generation. Every decision clears
/// it.
struct GenerationEnd {
  std::optional<Fault> fault;  ///< Empty if the generation ends at a step boundary, as requested.
  bool lost_member = false;
  bool lost_link = false;
  bool sent_yield = false;  ///< The ranks have been asked to report at the next step boundary.
  bool sent_snapshot_yield = false;  ///< And to complete a checkpoint in memory first.
  bool awaits_replacement = false;
  StopRequest dispute;  ///< One that names a member to stand aside, if there is any.
  /// When all participants had reported. The loss of another member restarts it.
  std::optional<Time> deciding_since;
  std::optional<Time> timeout_reported;  ///< When the first timeout of an operation was reported.
  bool is_timeout_diagnosed = false;
  bool undoes_opening = false;      ///< See Decision::undoes_opening.
  std::optional<Time> proposed_at;  ///< Set while the lease store has not answered a proposal.
  std::optional<Time> retry_at;     ///< When to try the decision again, even if nothing happens.
};

/// A collaborator's finding that a member must be removed from the job.
struct Exclusion {
  MemberId member = MemberId::none;
  Cause cause = Cause::died;
  std::string evidence;
  bool saves = false;  ///< The member is told to save its state, instead of being killed.
};

}  // namespace regroup::protocol
