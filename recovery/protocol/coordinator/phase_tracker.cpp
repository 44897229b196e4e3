#include "recovery/protocol/coordinator/phase_tracker.hpp"

#include <algorithm>

namespace regroup::protocol {

void PhaseTracker::enter(Phase phase, Time now) {
  phase_ = phase;
  began_ = now;
  ending_.deciding_since.reset();
  if (phase == Phase::collecting) status_.open_incident(now);
}

void PhaseTracker::interrupt(Fault fault, Time now) {
  if (phase_ != Phase::running && phase_ != Phase::collecting) return;
  fault.generation = members_.view().generation;
  const bool is_first = !ending_.fault;
  if (fault.cause == Cause::timeout && !ending_.timeout_reported) ending_.timeout_reported = now;
  if (!is_first && !is_loss(fault.cause)) return;
  ending_.deciding_since.reset();
  if (fault.cause != Cause::membership) status_.record_fault(fault);
  if (is_first || !ending_.lost_member || ending_.fault->member == MemberId::none) {
    ending_.fault = fault;
  }
  if (is_loss(fault.cause)) ending_.lost_member = true;
  if (!is_first) return;

  enter(Phase::collecting, now);
  if (fault.cause != Cause::membership) status_.open_incident(now).has_fault = true;
  for (const auto& [id, member] : members_) {
    if (member.participant && !member.report) out_.send(id, Stop{fault});
  }
}

void PhaseTracker::save_and_stop(std::string why) {
  finish({.reason = End::Reason::stopped, .message = std::move(why), .save = true});
}

void PhaseTracker::finish(End end) {
  if (phase_ == Phase::ended) return;
  if (end.reason == End::Reason::state_lost && failures_.furthest_step() > 0) {
    end.message += fmt::format("; the steps after the last checkpoint, up to {}, are lost",
                               failures_.furthest_step());
    end.save = failures_.has_abandoned_copies();
  }
  if (end.reason == End::Reason::mismatch || end.reason == End::Reason::failed)
    end.save = state_.has_stepped;
  end.is_saved = phase_ == Phase::saving && unwritten_parts_ == 0;
  if (end.restart) {
    for (auto& [id, own] : restarts_.address(end)) out_.send(id, std::move(own));
  } else {
    for (const auto& [id, member] : members_) {
      out_.send(id, member.participant || member.rank >= 0 ? end : End::of_spare());
    }
  }
  out_.record_end(end);
  outcome_ = std::move(end);
  phase_ = Phase::ended;
}

void PhaseTracker::postpone(Duration gap, Time now) {
  const auto shift = [&](Time& time) { time = std::min(now, time + gap); };
  for (auto& [id, member] : members_) {
    shift(member.last_heard);
    if (member.offered_at) shift(*member.offered_at);
    if (member.dump_requested_at) shift(*member.dump_requested_at);
    member.extended_deadline += gap;
  }
  shift(began_);
  if (ending_.deciding_since) shift(*ending_.deciding_since);
  if (ending_.timeout_reported) shift(*ending_.timeout_reported);
}

}  // namespace regroup::protocol
