// How a member finds faults of its own, as in memory or a device, and what it does about them.

#include "recovery/job/job_impl.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/health/resources.hpp"

namespace regroup {

void Job::Impl::report_damage(ConstBuffer memory, std::string_view reason) {
  table_.report(memory);
  abort(Cause::memory, reason);
}

/// Throws StepAborted if anything has turned bad. The next report leaves it out of the holdings, so
/// the planner has it rewritten from a good copy.
void Job::Impl::raise_damage() {
  const std::string damage = table_.take_damage();
  if (damage.empty()) return;
  abort(Cause::memory, damage);
  latch_.check();
}

/// Before a report, so that the plan does not count on what is bad.
void Job::Impl::survey_damage() {
  const std::optional<Fault> fault = latch_.fault();
  const bool is_own = fault && fault->member == member_;
  if (is_own && (fault->cause == Cause::memory || fault->cause == Cause::device)) {
    table_.verify_all();
  }
  if (const std::string damage = table_.take_damage(); !damage.empty()) {
    log::warning("rank {} has damaged memory: {}", rank_.load(), damage);
  }
}

/// To UCX a socket that it cannot open is a broken link, for which the peer might be evicted. It
/// has closed a few since, so a member that is only near its limit takes the blame too.
/// `fault` is the coordinator's, so that a link which a death has broken does not count.
void Job::Impl::survey_descriptors(const Fault& fault) {
  if (fault.cause == Cause::link) {
    require_descriptors(16, "to reach its peers");
  }
}

/// No rank has passed the vote, as one has found that state in the program's memory has changed.
void Job::Impl::refuse_or_repair(const std::string& changed, protocol::Position target) {
  checker_.check_early_write(changed, target);
  if (changed.empty()) {
    state_group_.barrier();  // That rank does not enter it, and its fault ends the wait.
  } else {
    const std::string damage = table_.take_damage();
    const bool has_no_twin = group("dp-cp").size() == 1;
    abort(Cause::memory,
          (damage.empty() ? quote(changed) : damage) +
              (has_no_twin ? ", unless the program has written it before the commit point" : ""));
  }
  latch_.check();
  std::abort();  // A tripped latch throws.
}

void Job::Impl::compare_if_due() {
  const std::string disputed = checker_.check_before_step(step());
  if (disputed.empty()) return;
  machine_.request_roll_back(step() - options_.compare_every);  // They last agreed then.
  latch_.raise({Cause::memory, generation_, MemberId::none, -1,
                fmt::format("the copies of {} disagree, and none can be blamed", disputed)});
  latch_.check();
}

/// Any thread.
void Job::Impl::act_on(const device::Finding& finding) {
  switch (finding.verdict) {
    case device::Verdict::proceed:
      log::info("the device goes on after: {}", finding.evidence);
      break;
    case device::Verdict::drain:
      log::warning("leaving at the next step, because of the device: {}", finding.evidence);
      request_leave();
      break;
    case device::Verdict::repair: abort(Cause::device, finding.evidence); break;
    case device::Verdict::keep_out: client_->send(protocol::BadDevice{}); [[fallthrough]];
    case device::Verdict::restart:
      latch_.end(
          Terminated(Terminated::Reason::failed, "the device has failed: " + finding.evidence));
      break;
  }
}

bool Job::Impl::can_damage(Injection::Kind kind) {
  const ReplicaRange* piece = machine_.holds_state() && !retired() ? table_.target({}) : nullptr;
  return piece != nullptr && !piece->range().empty() &&
         (options_.verify_state || kind == Injection::Kind::poison);
}

void Job::Impl::inject_damage(const Injection& injection) {
  ReplicaRange* piece = table_.target(injection.state);
  require(piece != nullptr && !piece->range().empty(),
          "REGROUP_INJECT entry {} finds no state here", quote(injection.text));
  const Buffer element = piece->values().slice(piece->values().count() / 2, 1);
  // A page that state shares with other data cannot be replaced, so there it is only reported.
  if (injection.kind == Injection::Kind::poison && PoisonGuard::covers(element.data())) {
    return PoisonGuard::poison(element.data());
  }
  std::uint64_t bits = 0;
  const Buffer on_host(&bits, 1, element.type());
  copy(element, on_host);
  bits ^= 1;
  copy(on_host, element);
  if (injection.kind == Injection::Kind::diverge) piece->seal();
  if (injection.kind == Injection::Kind::poison) report_damage(element, "an injected ECC error");
}

}  // namespace regroup
