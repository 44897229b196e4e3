#include "tools/chaos/fault_budget.hpp"

#include <algorithm>
#include <numeric>

namespace regroup::tools::chaos {
namespace {

/// A job stops when one step fails for the fourth time, so a burst stays below that.
constexpr int max_step_retries = 2;

/// The number of ranks in one copy of the model. A job that shrinks may lose that many for one
/// death.
int model_size(const JobSnapshot& job) {
  const auto axis = [&](const char* name) {
    const auto found = job.status.mesh.find(name);
    return found == job.status.mesh.end() ? 1 : found->second;
  };
  return axis("tp") * axis("pp") * std::lcm(axis("cp"), axis("ep"));
}

/// How many ranks the job can lose, whichever they are, and still fill its mesh.
int room_to_shrink(const JobSnapshot& job) {
  if (!job.policy.strategies.elastic) return 0;
  return (job.status.world - job.policy.min_world_size) / model_size(job);
}

/// How many members may lose their state at once.
int spare_copies(const JobSnapshot& job) {
  if (job.status.member_losses >= 0) return job.status.member_losses;
  // No state is declared yet. If a start-up section has run, its results may have only one copy.
  const int world = job.status.world > 0 ? job.status.world : job.policy.world_size;
  return job.progress.transacts || world == 1 ? 0 : 1;
}

/// Whether every rank has committed a step, so that there is state to check and to save.
bool has_trained(const JobSnapshot& job) {
  return job.progress.commits >= static_cast<std::uint64_t>(job.policy.world_size);
}

/// Whether the job would detect the fault, and do so before the driver's hang timeout.
bool is_noticed(const PlannedFault& fault, const JobSnapshot& job) {
  if (fault.kind == Kind::freeze) return 4 * job.policy.heartbeat_timeout < job.hang_timeout;
  if (fault.kind != Kind::hang) return !damages_state(fault.kind) || has_trained(job);
  return 2 * job.policy.op_timeout + 4 * job.policy.heartbeat_timeout < job.hang_timeout;
}

/// For a fault that hits the whole job. A pause must outlast the heartbeat timeout without causing
/// any other timeout. The other kinds stop the job, which must therefore be able to save.
std::optional<FaultBudget> assess_job_wide(const PlannedFault& fault, const JobSnapshot& job) {
  const bool is_pause = fault.kind == Kind::pause;
  const bool can_wait =
      4 * job.policy.heartbeat_timeout < std::min(job.hang_timeout, job.policy.join_timeout);
  const bool is_whole =
      job.status.state == "training" && job.status.world >= job.status.wanted_world;
  if (!has_trained(job) || !is_whole || !(is_pause ? can_wait : job.policy.can_save()))
    return std::nullopt;
  if (is_pause && job.policy.op_timeout < 4 * job.policy.heartbeat_timeout) return std::nullopt;
  return FaultBudget{.faults = {fault}, .may_stop = !is_pause};
}

/// Returns nothing unless the job is sure to survive all of these faults together.
std::optional<FaultBudget> assess(const std::vector<PlannedFault>& faults, const JobSnapshot& job) {
  const auto count = [&](auto matches) {
    return static_cast<int>(std::ranges::count_if(faults, matches, &PlannedFault::kind));
  };
  if (count(affects_whole_job) > 0)
    return faults.size() == 1 ? assess_job_wide(faults[0], job) : std::nullopt;
  // An audit needs two good replicas to outvote a bad one, and a second fault could take one.
  if (count(spoils_gradients) > 0 && faults.size() > 1) return std::nullopt;
  // The job takes a second exception in one step for a bug in the program, and stops.
  const int exceptions = count([](Kind kind) { return kind == Kind::exception; });
  if (exceptions > 0 && (!has_trained(job) || (exceptions > 1 && !job.policy.can_save())))
    return std::nullopt;
  const int losses = count(ends_member);
  const int damages = count(damages_state);
  const int aborts = count([](Kind kind) { return kind == Kind::abort; });
  const int leaves = count([](Kind kind) { return kind == Kind::leave; });
  const int excess = std::max(losses + damages - spare_copies(job), 0);
  // A hung rank is detected only by a peer that waits for it, so such a peer must be left.
  const int hangs = count([](Kind kind) { return kind == Kind::hang; });
  const int least_world =
      job.status.world - std::min(losses - hangs, room_to_shrink(job)) * model_size(job);
  if (hangs > (least_world > 1 ? 1 : 0)) return std::nullopt;
  // The job waits a minute before it evicts frozen members that hold a last copy or are most of its
  // members. Such a burst would take too long.
  const int freezes = count([](Kind kind) { return kind == Kind::freeze; });
  if (freezes > 0 && (excess > 0 || 2 * freezes > job.status.world - (losses - freezes)))
    return std::nullopt;
  if (aborts + std::max(damages, excess) > max_step_retries) return std::nullopt;

  const Strategies& allowed = job.policy.strategies;
  // A member that is leaving does not wait for its replacement.
  const bool can_replace =
      (allowed.recover || allowed.elastic) && losses <= job.restarts_left && leaves == 0;
  const bool goes_on = (losses == 0 || can_replace || losses <= room_to_shrink(job)) &&
                       (damages + aborts == 0 || allowed.retry);
  if (excess > 0) {
    // A job with no folder could not resume from a stop, which several faults may cause.
    const bool is_in_memory =
        job.policy.checkpoint_memory > 0 && job.status.checkpoint_step >= 0 && faults.size() == 1;
    if (!goes_on || !job.policy.can_roll_back() || !(job.has_checkpoint || is_in_memory))
      return std::nullopt;
    // The job may stop instead of rolling back: a program that is past its steps cannot roll back,
    // and the retries of the step after a checkpoint add up over all bursts.
    return FaultBudget{.faults = faults, .may_lose_state = true, .may_stop = true};
  }
  if (!goes_on && !(job.policy.can_save() && has_trained(job))) return std::nullopt;
  return FaultBudget{.faults = faults, .may_stop = !goes_on || exceptions > 1};
}

}  // namespace

FaultBudget survivable_faults(const std::vector<PlannedFault>& faults, const JobSnapshot& job) {
  FaultBudget budget;
  for (const PlannedFault& fault : faults) {
    std::vector<PlannedFault> more = budget.faults;
    more.push_back(fault);
    if (is_noticed(fault, job)) budget = assess(more, job).value_or(budget);
    if (budget.faults.empty()) break;
  }
  return budget;
}

}  // namespace regroup::tools::chaos
