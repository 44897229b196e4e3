// The Auditor's part in every step: its course, and what the program hands in.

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
  if (is_first) {
    ring_.emplace(session_.mesh(), runtime_.state_group);
    has_given_up_ = false;
    weights_.note_start();
  }
  if (dispute_.step != step) dispute_ = {};
  const auto is_aside = [this](const auto& slot) { return slot.peer.member == dispute_.member; };
  if (std::ranges::any_of(session_.view().ranks, is_aside)) dispute_.member = MemberId::none;
  if (dispute_.step != 0 && ring().size() == 1) stop("no spare has come to settle a dispute");
  if (first_unaudited_ >= step) first_unaudited_ = 0;  // The job has rolled back.
  step_ = step;
  microbatches_ = microbatches;
  trial_ = {};
  const std::int64_t every = audit_interval();
  is_audit_due_ = every > 0 && (is_first || step % every == 0);
  next_run_ = is_audit_due_ && !framework_.audits_passes ? Run::ahead : Run::plain;
  runtime_.failpoints.set_audited(every == 1 && is_proven_ && ring().size() >= 3 &&
                                  ring().size() == session_.mesh().world());
}

std::int64_t Auditor::audit_interval() const noexcept {
  const Options& options = runtime_.options;
  const bool is_usual = framework_.audits_passes && options.strategies.retry && ring().size() > 1;
  return has_given_up_ ? 0 : options.audit_every.value_or(is_usual ? default_audit_interval : 0);
}

void Auditor::begin_run() {
  ++run_count_;
  run_ = std::exchange(next_run_, std::nullopt).value_or(Run::plain);
  alarm_ = skip_ = std::nullopt;
  sizes_.reset();
  is_programs_call_ = false;
  digest_ = 0;
  is_non_finite_ = false;
  if (is_among(ledger_.bad()) || is_among(own_bad_)) {
    skip("a roll-back has named its microbatches as bad");
  }
  // These two runs decide a verdict, and come only after something has gone wrong.
  if ((run_ == Run::again || run_ == Run::third) && ring().size() < session_.mesh().world()) {
    runtime_.comm.exchanges().open(
        digest, ring().ranks_of(ring().replica_of(runtime_.rank)),
        {runtime_.memory_copies_group.index(), runtime_.folder_copies_group.index()});
  }
}

/// Whether the step has a microbatch of `ranges`.
bool Auditor::is_among(const std::vector<MicrobatchRange>& ranges) const {
  return std::ranges::any_of(ranges, [this](MicrobatchRange each) {
    return each.begin < microbatches_.end && microbatches_.begin < each.end;
  });
}

bool Auditor::is_replaying() const noexcept {
  return run_ != Run::plain && run_ != Run::audited && run_ != Run::last;
}

int Auditor::shift() const noexcept {
  if (run_ == Run::third) return third_shift(ring().size());
  return run_ == Run::ahead || run_ == Run::neighbour ? 1 % ring().size() : 0;
}

void Auditor::before_vote() {
  if (wants_digests() || wants_another_run()) examine();
}

bool Auditor::objects() const {
  return skip_ || (alarm_ && !is_skipping()) || unshared_bad() || dispute_.step != 0;
}

std::optional<MicrobatchRange> Auditor::unshared_bad() const {
  for (const MicrobatchRange& own : own_bad_) {
    const auto is_same = [&](auto each) { return each.begin == own.begin && each.end == own.end; };
    if (std::ranges::none_of(ledger_.bad(), is_same) && std::ranges::none_of(trial_.bad, is_same)) {
      return own;
    }
  }
  return std::nullopt;
}

void Auditor::commit_step() {
  for (const MicrobatchRange& range : trial_.bad) ledger_.add_bad(range);
  if (trial_.skip) {
    ledger_.add_skipped(step_);
    report(trial_.skip->kind, trial_.skip->evidence);
  } else if (sizes_) {
    ledger_.add_sizes(*sizes_);
  }
  if (trial_.had_wrong_sums) {
    report(Kind::passing_fault, "a reduction has failed its checksum, and a replay has cured that");
  }
  if (!trial_.is_clean && first_unaudited_ == 0) first_unaudited_ = step_;
}

Registration Auditor::watch_program(std::function<std::string()> describe) {
  return descriptions_.add([lines = std::move(describe)](std::string& all) { all += lines(); });
}

std::int64_t Auditor::step_to_keep() const noexcept {
  if (!runtime_.options.audit_roll_back) return -1;
  return first_unaudited_ > 0 ? first_unaudited_ - 1 : step_;
}

// What the program hands in.

void Auditor::skip(std::string_view reason) {
  require(!reason.empty(), "a skip needs a reason");
  if (!skip_) skip_ = truncate_reason(reason);
  is_programs_call_ = true;
}

void Auditor::own_alarm(std::string_view reason) {
  alarm(reason);
  is_programs_call_ = true;
}

void Auditor::alarm(std::string_view reason) {
  require(!reason.empty(), "an alarm needs a reason");
  if (!alarm_) alarm_ = truncate_reason(reason);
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
  if (wants_digests()) digest_ += digest(gradient);
  if (wants_digests()) runtime_.comm.exchanges().add(gradient, true);
  if ((wants_digests() || is_wary_) && !is_finite(gradient)) note_own_non_finite();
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
