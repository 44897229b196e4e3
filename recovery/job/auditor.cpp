#include "recovery/job/auditor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "recovery/job/digests.hpp"

namespace regroup {
namespace {

constexpr std::int64_t default_audit_interval = 1000;

}  // namespace

// A step's course.

void Auditor::begin_step(std::int64_t step, MicrobatchRange microbatches) {
  // A new generation may have a newcomer. Its first step is audited before it can commit anything.
  const Generation generation = runtime_.generation;
  const bool is_first = std::exchange(generation_, generation) != generation;
  if (is_first) ring_.emplace(session_.mesh(), runtime_.state_group);
  trial_ = {step, microbatches, generation, &ring_.value()};
  verdicts_.begin_step(is_first);
  const std::int64_t every = audit_interval();
  trial_.is_audit_due = every > 0 && (is_first || step % every == 0);
  trial_.next_run = trial_.is_audit_due && !framework_.audits_passes ? Run::ahead : Run::plain;
  runtime_.failpoints.set_audited(every == 1 && verdicts_.is_proven() &&
                                  trial_.ring().size() >= 3 &&
                                  trial_.ring().size() == session_.mesh().world());
}

std::int64_t Auditor::audit_interval() const noexcept {
  const Options& options = runtime_.options;
  const bool is_usual =
      framework_.audits_passes && options.strategies.retry && trial_.ring().size() > 1;
  return verdicts_.has_given_up()
             ? 0
             : options.audit_every.value_or(is_usual ? default_audit_interval : 0);
}

void Auditor::begin_run() {
  ++run_count_;
  trial_.run = std::exchange(trial_.next_run, std::nullopt).value_or(Run::plain);
  own_.alarm = own_.skip = std::nullopt;
  sizes_.reset();
  own_.is_programs_call = false;
  own_.digest = 0;
  own_.is_non_finite = false;
  if (trial_.is_among(ledger_.bad()) || trial_.is_among(verdicts_.own_bad())) {
    skip("a roll-back has named its microbatches as bad");
  }
  // These two runs decide a verdict, and come only after something has gone wrong.
  if ((trial_.run == Run::again || trial_.run == Run::third) &&
      trial_.ring().size() < session_.mesh().world()) {
    runtime_.comm.exchanges().open(
        digest, trial_.ring().ranks_of(trial_.ring().replica_of(runtime_.rank)),
        {runtime_.memory_copies_group.index(), runtime_.folder_copies_group.index()});
  }
}

int Auditor::shift() const noexcept {
  if (trial_.run == Run::third) return third_shift(trial_.ring().size());
  return trial_.run == Run::ahead || trial_.run == Run::neighbour ? 1 % trial_.ring().size() : 0;
}

void Auditor::before_vote() {
  if (wants_digests() || wants_another_run()) examine();
}

bool Auditor::objects() const {
  return own_.skip || (own_.alarm && !is_skipping()) || verdicts_.unshared_bad() ||
         verdicts_.dispute().step != 0;
}

void Auditor::commit_step() {
  verdicts_.commit_step();
  if (!trial_.skip && sizes_) ledger_.add_sizes(*sizes_);
}

std::int64_t Auditor::step_to_keep() const noexcept {
  if (!runtime_.options.audit_roll_back) return -1;
  return verdicts_.first_unaudited() > 0 ? verdicts_.first_unaudited() - 1 : trial_.step;
}

// After a run.

void Auditor::examine() {
  if (trial_.next_run) trial_.run_again(*trial_.next_run);  // The body has swallowed the exception.
  Runs& runs = trial_.runs;
  switch (trial_.run) {
    case Run::ahead: runs.neighbour = own_.digest; trial_.run_again(Run::audited);
    case Run::neighbour: runs.neighbour = own_.digest; break;
    case Run::third:
      runs.third = own_.digest;
      trial_.third = runtime_.comm.exchanges().close();
      break;
    case Run::again:
      runs.again = own_.digest;
      trial_.again = runtime_.comm.exchanges().close();
      if (trial_.alarm) runs.first = own_.digest;  // The run that raised the alarm took no digest.
      break;
    default: runs.first = own_.digest;
  }
  if (is_replaying()) verdicts_.rule_out_damage();
  const RunReports all = verdicts_.gather(runs, own_.digest == 0);
  if (!is_replaying()) return examine_candidate(all);
  if (trial_.alarm && trial_.run == Run::again) alarms_.examine_repeat(all, *trial_.alarm);
  if (trial_.alarm) alarms_.judge_replays(all, *trial_.alarm);
  if (trial_.run == Run::again) trial_.run_again(Run::third);
  trial_.expected = audits_.judge_audit(all).right;
  trial_.run_again(Run::last);
}

/// For a run that can commit. It returns if the run may.
void Auditor::examine_candidate(const RunReports& all) {
  const std::vector<Runs> replicas = trial_.ring().runs_of(all);
  if (const Rank rank = first_with(all, &RunReport::skips); rank >= 0) {
    const std::string reason = runtime_.state_group.broadcast_bytes(own_.skip.value_or(""), rank);
    verdicts_.agree_to_skip(Verdicts::Kind::skipped,
                            fmt::format("rank {} has asked for it: {}", rank, reason), true);
  } else if (is_skipping()) {
    // The verdict stands, whatever this run has shown.
  } else if (any_has(all, &RunReport::alarms)) {
    alarms_.open(all, own_.alarm.value_or(""));
  } else if (trial_.run == Run::last) {
    confirm(replicas);
  } else if (trial_.run == Run::audited) {
    if (std::ranges::all_of(all, &RunReport::lacks_digests)) {
      verdicts_.note_unrepeatable("it hands no gradients to ReplicaOptimizer or to Step::check()");
    } else if (neighbours_agree(replicas)) {
      verdicts_.note_clean(all);
    } else {
      trial_.run_again(Run::again);
    }
  }
  verdicts_.settle_dispute();
  trial_.run = Run::plain;
  own_.alarm = own_.skip = std::nullopt;
}

/// After a passing fault, a result commits only if another run has given it too. If several
/// replicas differ, the program does not repeat its bits, and there is nothing to confirm.
void Auditor::confirm(const std::vector<Runs>& replicas) {
  int differing = 0;
  for (std::size_t i = 0; i < trial_.expected.size(); ++i) {
    differing += replicas[i].first != trial_.expected[i] ? 1 : 0;
  }
  if (differing != 1 || trial_.ring().size() == 1 || verdicts_.has_given_up()) return;
  if (!trial_.may_restart()) verdicts_.stop("the gradients change from one replay to the next");
  trial_.alarm.reset();
  trial_.run_again(Run::ahead);
}

/// The checksum is linear, so the balances of all ranks cancel if the sums are right.
void Auditor::check_reduction(std::uint64_t balance) {
  runtime_.state_group.all_reduce(Buffer(&balance, 1, DataType::int64));
  if (balance == 0) return;
  if (!trial_.may_restart()) verdicts_.stop("the reduction of the gradients keeps going wrong");
  trial_.had_wrong_sums = true;
  trial_.run_again(trial_.run);
}

bool Auditor::is_audit_due() const noexcept {
  return trial_.is_audit_due && framework_.audits_passes && !is_replaying() && !wants_another_run();
}

// What the program hands in.

void Auditor::skip(std::string_view reason) {
  require(!reason.empty(), "a skip needs a reason");
  if (!own_.skip) own_.skip = truncate_reason(reason);
  own_.is_programs_call = true;
}

void Auditor::own_alarm(std::string_view reason) {
  alarm(reason);
  own_.is_programs_call = true;
}

void Auditor::alarm(std::string_view reason) {
  require(!reason.empty(), "an alarm needs a reason");
  if (!own_.alarm) own_.alarm = truncate_reason(reason);
}

void Auditor::check(Buffer gradients) {
  inspect(gradients);
  if (is_finite(gradients)) return;
  note_own_non_finite();
  own_alarm("a gradient is not finite");
}

void Auditor::inspect(Buffer gradient) {
  if (miscomputes()) runtime_.failpoints.spoil(gradient);
  scan(gradient);
}

ConstBuffer Auditor::inspected(ConstBuffer gradient) {
  if (miscomputes() && gradient.count() != 0) {
    spoiled_ = device::of(gradient).allocate_scratch(gradient);
    device::copy(gradient, spoiled_.values);
    runtime_.failpoints.spoil(spoiled_.values);
    gradient = spoiled_.values;
  }
  scan(gradient);
  return gradient;
}

void Auditor::scan(ConstBuffer gradient) {
  if (wants_digests()) own_.digest += digest(gradient);
  if (wants_digests()) runtime_.comm.exchanges().add(gradient, true);
  if ((wants_digests() || scans_every_gradient()) && !is_finite(gradient)) note_own_non_finite();
}

std::uint64_t Auditor::digest_of(ConstBuffer values) const { return digest(values); }
std::uint64_t Auditor::checksum_of(ConstBuffer sums, std::size_t offset) const {
  require(sums.type() == DataType::int64, "a checksum needs int64 sums");
  return linear_checksum(sums, offset);
}
bool Auditor::are_finite(ConstBuffer values) const { return is_finite(values); }

bool Auditor::observe(double loss, double gradient_norm) {
  const int factor = runtime_.options.spike_factor;
  const StepLedger::Sizes sizes{std::abs(loss), gradient_norm};
  // The window holds one series, so of several optimizers only the first is watched.
  if (factor == 0 || sizes_ || !std::isfinite(sizes[0] + sizes[1])) return false;
  sizes_ = sizes;
  const std::optional<StepLedger::Sizes> largest = ledger_.largest();
  for (std::size_t i = 0; largest && i < sizes.size(); ++i) {
    if ((*largest)[i] == 0 || sizes[i] <= factor * (*largest)[i]) continue;
    alarm(fmt::format("the {} is {:.4g}, and was {:.4g} at most in recent steps",
                      i == 0 ? "loss" : "gradient's norm", sizes[i], (*largest)[i]));
    return true;
  }
  return false;
}

}  // namespace regroup
