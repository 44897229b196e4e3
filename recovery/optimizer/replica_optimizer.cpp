#include "regroup/replica_optimizer.hpp"

#include <algorithm>
#include <cmath>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "recovery/optimizer/adamw.hpp"
#include "recovery/optimizer/parameter_set.hpp"
#include "recovery/optimizer/settings.hpp"
#include "recovery/optimizer/step_totals.hpp"
#include "regroup/detail/step_checks.hpp"
#include "src/base/check.hpp"

namespace regroup {
namespace {

using kernels::AdamWFactors;
using optimizer::ParameterSet;

/// In exact mode, the most terms that a parameter takes for each microbatch. A tied weight gets
/// several.
constexpr int terms_per_microbatch = 4;

constexpr std::string_view no_accumulate =
    "the parameters have gradient buffers: add to those, and call end_microbatch()";
constexpr std::string_view no_buffers =
    "end_microbatch() needs Parameter::gradient; without it, call accumulate()";

/// Returns a token that all of a job's optimizers share, so its use_count() is their number. Any
/// thread: a process may have several jobs.
std::shared_ptr<void> token_of(const Job& job) {
  static std::mutex mutex;  // Guards `tokens`. No other lock is taken under it.
  static auto& tokens = *new std::map<const Job*, std::weak_ptr<void>>;  // Outlives all globals.
  const std::lock_guard lock(mutex);
  std::erase_if(tokens, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<void> token = tokens[&job].lock();
  if (!token) tokens[&job] = token = std::make_shared<char>();
  return token;
}

void check_group(const Job& job, const Group& group) {
  const std::vector<Rank> expected = job.mesh().group_of("dp-cp", job.rank());
  require(group.ranks() == expected,
          "the optimizer's group must be the {} ranks with the same dense parameters, \"dp-cp\"; "
          "\"{}\" is another {}",
          expected.size(), group.name(), group.size());
}

void check_gradient(ConstBuffer gradient, device::Location location) {
  require(gradient.type() == DataType::float32 || gradient.type() == DataType::bfloat16,
          "a gradient must be float32 or bfloat16, not {}", to_string(gradient.type()));
  require(gradient.count() == 0 || gradient.data() != nullptr, "a gradient has no memory");
  require(gradient.count() == 0 || device::location_of(gradient) == location,
          "a gradient must lie where the parameters do: on {}",
          location ? "the device, with their stream" : "the host");
}

}  // namespace

/// Checks the caller's use of the optimizer, and drives its parameter sets through a step: sum the
/// gradients, reduce them, agree on the norm, and hand the update to the job. Use it from the job's
/// thread.
class ReplicaOptimizer::Impl {
 public:
  Impl(Job& job, const Group& group, std::vector<Parameter> parameters, AdamW adam,
       OptimizerOptions options);

  void accumulate(const Step& step, std::size_t parameter, ConstBuffer gradient);
  void accumulate(const Step& step, ConstBuffer gradients);
  void end_microbatch(const Step& step);
  void end_microbatch(const Step& step, std::size_t parameter);
  void add_loss(const Step& step, double loss);
  void finish(const Step& step, std::size_t parameter);
  StepResult step(Step& step);
  double loss_scale() const noexcept { return options_.loss_scaling ? loss_scale_ : 1; }
  ParameterState gather(std::size_t parameter) const;

 private:
  /// Where a parameter's state lies. `set` is null if the parameter is frozen, or if its whole
  /// set would have no elements.
  struct SlotRef {
    ParameterSet* set = nullptr;
    std::size_t slot = 0;
  };

  /// One call of a step's body.
  struct Attempt {
    std::uint64_t run = 0;
    std::int64_t step = 0;
    Generation generation = 0;
    Coordinates coordinates;
    std::int64_t dense_terms = 0;  // The most terms that a parameter takes in exact mode.
    std::int64_t expert_terms = 0;
    bool may_reduce_early = false;
    bool stepped = false;
    bool is_skipped = false;  // Set in the step's update.
    optimizer::StepTotals totals;
  };

  void add_set(const Group& group, bool expert);
  Attempt& attempt(const Step& step, std::string_view call);
  Attempt begin(const Step& step);
  void refuse_lost_gradients(const Attempt& earlier) const;
  void discard_attempt() noexcept;
  const Parameter& parameter(std::size_t index) const;
  void check_open(const Attempt& attempt, std::size_t index) const;
  void collect(const Attempt& attempt, std::size_t index);
  void check_collected(const Step& step, std::size_t index) const;
  bool checks_reduction() const noexcept { return options_.exact && checks_.wants_digests(); }
  bool examine(const detail::StepSummary& summary);
  double learning_rate(const Step& step) const;
  std::vector<AdamWFactors> factors(double lr, double gradient_scale) const;
  void count_step(bool skipped) noexcept;

  Job& job_;
  detail::StepChecks& checks_ = job_.checks();
  const Group world_;
  const std::shared_ptr<void> token_;
  const std::vector<Parameter> parameters_;
  const AdamW adam_;
  const OptimizerOptions options_;
  std::list<ParameterSet> sets_;  // The dense parameters first, then the experts'.
  std::vector<SlotRef> slots_;    // One for each of `parameters_`.
  std::size_t trained_elements_ = 0;
  device::Location location_;
  bool has_gradients_ = false;  // The caller has given Parameter::gradient.

  // These three are protected as replicated state.
  std::int64_t updates_ = 0;  // Steps that were not skipped, for the bias correction.
  std::int64_t steps_at_scale_ = 0;
  double loss_scale_ = 1;

  std::optional<Attempt> attempt_;
  // One bucket lies in the shards of only a few ranks, so reducing everything at once spreads the
  // work better. Buckets pay only if some rank calls finish(). This is set to the present
  // generation if no rank did in the last step, and the ranks then reduce everything at once.
  std::optional<Generation> unbucketed_in_;
  std::vector<Registration> registrations_;
};

ReplicaOptimizer::Impl::Impl(Job& job, const Group& group, std::vector<Parameter> parameters,
                             AdamW adam, OptimizerOptions options)
    : job_(job),
      world_(job.world()),
      token_(token_of(job)),
      parameters_(std::move(parameters)),
      adam_(std::move(adam)),
      options_(std::move(options)),
      slots_(parameters_.size()) {
  optimizer::validate(parameters_, adam_, options_);
  check_group(job, group);
  if (options_.loss_scaling) loss_scale_ = options_.loss_scaling->initial;

  const auto keep = [&](Registration entry) { registrations_.push_back(std::move(entry)); };
  const auto protect = [&](const char* name, Buffer memory) {
    keep(job.protect(options_.name + name, memory, Protection::replicated, world_));
  };
  protect("/updates", {&updates_, 1});
  protect("/steps_at_scale", {&steps_at_scale_, 1});
  protect("/loss_scale", {&loss_scale_, 1});
  add_set(group, false);
  add_set(job.group("expert_dp"), true);
  optimizer::require_same(job, parameters_, adam_, options_);

  keep(job.on_start([this] { std::ranges::for_each(sets_, &ParameterSet::broadcast); }));
  keep(job.on_publish([this] { std::ranges::for_each(sets_, &ParameterSet::publish); }));
  keep(job.after_update([this] {
    if (attempt_ && checks_.is_skipping()) attempt_->is_skipped = true;
  }));
  keep(job.before_recovery([this](const Fault&) { discard_attempt(); }));
  keep(checks_.watch_weights({options_.name + "/master", options_.name + "/expert/master"}, [this] {
    return std::ranges::all_of(parameters_, [this](const Parameter& each) {
      return each.frozen || checks_.are_finite(each.values);
    });
  }));
}

void ReplicaOptimizer::Impl::add_set(const Group& group, bool expert) {
  optimizer::ParameterLayout layout;
  std::vector<std::size_t> members;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].frozen || parameters_[i].expert != expert) continue;
    slots_[i].slot = layout.add(parameters_[i]);
    members.push_back(i);
  }
  if (layout.count() == 0) return;
  trained_elements_ += layout.count();
  location_ = layout.location();
  has_gradients_ = layout.has_gradients();
  require(!location_ || !options_.exact || job_.mesh().shape().tp == 1 ||
              job_.options().ordered_reductions,
          "exact mode on a device needs Options::ordered_reductions, for the sums of tp");
  sets_.emplace_back(job_, group, options_.name + (expert ? "/expert" : ""), std::move(layout),
                     options_);
  for (const std::size_t i : members) slots_[i].set = &sets_.back();
}

/// Returns the present attempt. The first call in an attempt begins it.
ReplicaOptimizer::Impl::Attempt& ReplicaOptimizer::Impl::attempt(const Step& step,
                                                                 std::string_view call) {
  if (!attempt_ || attempt_->run != checks_.run_count()) {
    if (attempt_ && attempt_->step < step.number()) refuse_lost_gradients(*attempt_);
    attempt_ = begin(step);
  }
  require(!attempt_->stepped, "{}() after the optimizer's step() in step {}", call, step.number());
  job_.check();  // The next collective may be many microbatches away, and the recovery would wait.
  return *attempt_;
}

ReplicaOptimizer::Impl::Attempt ReplicaOptimizer::Impl::begin(const Step& step) {
  const Mesh mesh = job_.mesh();
  const detail::FixedPointFormat format(mesh, step.global_microbatches(), terms_per_microbatch,
                                        options_.fraction_bits, loss_scale());
  const bool bucketed = unbucketed_in_ != job_.generation();
  for (ParameterSet& set : sets_) {
    set.gradients().begin(bucketed, {format.multiplier, format.limit},
                          checks_reduction() ? &checks_ : nullptr);
  }

  const auto passes =
      static_cast<std::int64_t>(std::max<std::size_t>(step.microbatches().size(), 1));
  // Two optimizers that both reduced early would interleave their collectives on a group, in an
  // order that depends on each rank's backward pass. So only a job's sole optimizer may reduce
  // early.
  return {.run = checks_.run_count(),
          .step = step.number(),
          .generation = job_.generation(),
          .coordinates = mesh.coordinates(job_.rank()),
          .dense_terms = terms_per_microbatch * passes,
          .expert_terms = terms_per_microbatch * passes * mesh.shape().ep,
          .may_reduce_early = token_.use_count() == 1};
}

/// Sums do not outlive their step. A program that counts on that would train on part of its data.
void ReplicaOptimizer::Impl::refuse_lost_gradients(const Attempt& earlier) const {
  const auto has_terms = [](const SlotRef& each) {
    return each.set != nullptr && each.set->gradients().terms(each.slot) > 0;
  };
  require(earlier.stepped || earlier.is_skipped || std::ranges::none_of(slots_, has_terms),
          "step {} accumulated gradients, but did not call the optimizer's step(). To accumulate "
          "more, give each step more microbatches. To drop the gradients, call Step::skip()",
          earlier.step);
}

void ReplicaOptimizer::Impl::discard_attempt() noexcept {
  attempt_.reset();
  for (ParameterSet& set : sets_) set.gradients().cancel();
}

const Parameter& ReplicaOptimizer::Impl::parameter(std::size_t index) const {
  require(index < parameters_.size(), "there is no parameter {}: the optimizer has {}", index,
          parameters_.size());
  return parameters_[index];
}

/// Checks that a parameter can take another term.
void ReplicaOptimizer::Impl::check_open(const Attempt& attempt, std::size_t index) const {
  const auto [set, slot] = slots_[index];
  if (set == nullptr) return;
  const Parameter& checked = parameters_[index];
  require(!set->gradients().finished(slot), "accumulate() after finish() for parameter {}",
          checked.name);
  const std::int64_t most = checked.expert ? attempt.expert_terms : attempt.dense_terms;
  require(!options_.exact || set->gradients().terms(slot) < most,
          "parameter {} has had {} terms in this step; exact mode takes {} for each microbatch",
          checked.name, most, terms_per_microbatch);
}

void ReplicaOptimizer::Impl::accumulate(const Step& step, std::size_t index, ConstBuffer gradient) {
  const Parameter& target = parameter(index);
  require(!has_gradients_, no_accumulate);
  require(!target.frozen, "parameter {} is frozen, and takes no gradient", target.name);
  require(gradient.count() == target.values.count(),
          "parameter {} has {} elements, but its gradient has {}", target.name,
          target.values.count(), gradient.count());
  check_gradient(gradient, location_);
  check_open(attempt(step, "accumulate"), index);
  const auto [set, slot] = slots_[index];
  if (set != nullptr) set->gradients().accumulate(slot, checks_.inspected(gradient));
}

void ReplicaOptimizer::Impl::accumulate(const Step& step, ConstBuffer gradients) {
  require(!has_gradients_, no_accumulate);
  require(gradients.count() == trained_elements_,
          "the parameters that are not frozen have {} elements, but the gradients have {}",
          trained_elements_, gradients.count());
  check_gradient(gradients, location_);
  const Attempt& current = attempt(step, "accumulate");
  for (std::size_t i = 0; i < slots_.size(); ++i) check_open(current, i);
  std::size_t offset = 0;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const auto [set, slot] = slots_[i];
    if (set == nullptr) continue;
    const std::size_t count = parameters_[i].values.count();
    set->gradients().accumulate(slot, checks_.inspected(gradients.slice(offset, count)));
    offset += count;
  }
}

void ReplicaOptimizer::Impl::end_microbatch(const Step& step) {
  require(has_gradients_ || trained_elements_ == 0, no_buffers);
  const Attempt& current = attempt(step, "end_microbatch");
  for (std::size_t i = 0; i < slots_.size(); ++i) collect(current, i);
}

void ReplicaOptimizer::Impl::end_microbatch(const Step& step, std::size_t index) {
  parameter(index);
  require(has_gradients_ || trained_elements_ == 0, no_buffers);
  collect(attempt(step, "end_microbatch"), index);
}

void ReplicaOptimizer::Impl::collect(const Attempt& attempt, std::size_t index) {
  const auto [set, slot] = slots_[index];
  if (set == nullptr || set->gradients().finished(slot)) return;
  check_open(attempt, index);
  checks_.inspect(parameters_[index].gradient);
  set->gradients().collect(slot);
}

/// Checks that end_microbatch() was called after each microbatch. Otherwise exact mode would miss
/// what is left in a gradient buffer, or round the sum of two microbatches as one term.
void ReplicaOptimizer::Impl::check_collected(const Step& step, std::size_t index) const {
  const auto [set, slot] = slots_[index];
  if (!options_.exact || parameters_[index].gradient.count() == 0 || set == nullptr) return;
  const std::int64_t microbatches =
      std::ssize(step.microbatches()) - std::ranges::count(step.microbatches(), no_microbatch);
  require(set->gradients().terms(slot) >= microbatches,
          "exact mode needs end_microbatch() after each microbatch, but parameter {} has had {} "
          "for {}",
          parameters_[index].name, set->gradients().terms(slot), microbatches);
}

void ReplicaOptimizer::Impl::add_loss(const Step& step, double loss) {
  attempt(step, "add_loss").totals.loss.add(loss);
  if (!std::isfinite(loss)) checks_.note_own_non_finite();
}

void ReplicaOptimizer::Impl::finish(const Step& step, std::size_t index) {
  parameter(index);
  Attempt& current = attempt(step, "finish");
  const auto [set, slot] = slots_[index];
  if (set == nullptr) return;
  if (has_gradients_) collect(current, index);
  set->gradients().finish(slot);
  if (!current.may_reduce_early) return;
  current.totals.early_reducers = 1;
  set->reduce_finished();
}

StepResult ReplicaOptimizer::Impl::step(Step& step) {
  Attempt& current = attempt(step, "step");
  for (std::size_t i = 0; i < slots_.size() && has_gradients_; ++i) check_collected(step, i);
  for (std::size_t i = 0; i < slots_.size() && has_gradients_ && !options_.exact; ++i)
    collect(current, i);
  const double lr = learning_rate(step);
  optimizer::StepTotals totals = current.totals;
  std::uint64_t balance = 0;
  for (ParameterSet& set : sets_) {
    set.reduce();
    set.add_squares(current.coordinates, totals.squares);
    balance += set.gradients().balance();
  }
  if (checks_reduction()) checks_.check_reduction(balance);
  // In exact mode, the loss scale was removed before the terms were rounded.
  const double unit = options_.exact ? std::ldexp(1.0, -options_.fraction_bits) : 1 / loss_scale();
  const int microbatches = step.global_microbatches();
  const detail::StepSummary summary =
      totals.summarize(world_, microbatches, unit / microbatches, adam_.clip_norm);
  const bool is_skipped = examine(summary);
  current.stepped = true;
  unbucketed_in_ = totals.early_reducers == 0 ? std::optional(current.generation) : std::nullopt;

  if (!is_skipped) {
    for (ParameterSet& set : sets_) {
      step.on_update(
          [update = set.updater(), by_group = factors(lr, summary.scale)] { update(by_group); });
    }
  }
  step.on_update([this, is_skipped] { count_step(is_skipped); });
  return {summary.loss, summary.gradient_norm, lr, is_skipped};
}

/// Returns whether the step is skipped. All ranks have the same summary, so an alarm need not wait
/// for the vote, and a replay never shows the program a result that is not final.
bool ReplicaOptimizer::Impl::examine(const detail::StepSummary& summary) {
  // Under loss scaling an overflow is how the scale is found, and no alarm.
  const bool is_non_finite = summary.skipped && !options_.loss_scaling;
  if (is_non_finite) {
    checks_.alarm(options_.exact ? "a gradient is not finite, or too large for exact mode"
                                 : "a gradient is not finite");
    for (ParameterSet& set : sets_) {
      if (options_.exact && set.gradients().overflowed()) checks_.note_own_non_finite();
    }
  }
  const bool is_spike = !summary.skipped && checks_.observe(summary.loss, summary.gradient_norm);
  if (is_non_finite || is_spike || checks_.is_auditing()) checks_.examine();
  return summary.skipped || checks_.is_skipping();
}

double ReplicaOptimizer::Impl::learning_rate(const Step& step) const {
  const double factor = adam_.schedule ? adam_.schedule(step.number()) : 1;
  require(factor >= 0 && std::isfinite(factor), "the schedule gave {} for step {}", factor,
          step.number());
  return adam_.lr * factor;
}

/// The factors of the next update, indexed by Parameter::group.
std::vector<AdamWFactors> ReplicaOptimizer::Impl::factors(double lr, double gradient_scale) const {
  const auto of_group = [&](const ParameterGroup& group) {
    return optimizer::factors_of({lr * group.lr_scale, adam_.beta1, adam_.beta2, adam_.epsilon,
                                  group.weight_decay.value_or(adam_.weight_decay),
                                  static_cast<double>(updates_ + 1), gradient_scale});
  };
  std::vector<AdamWFactors> by_group = {of_group({})};
  for (const ParameterGroup& group : adam_.groups) by_group.push_back(of_group(group));
  return by_group;
}

/// Part of a step's update: advances the bias correction and the dynamic loss scale.
void ReplicaOptimizer::Impl::count_step(bool skipped) noexcept {
  if (!skipped) ++updates_;
  if (!options_.loss_scaling) return;
  if (skipped || ++steps_at_scale_ >= options_.loss_scaling->growth_interval) {
    loss_scale_ = std::clamp(loss_scale_ * (skipped ? 0.5 : 2), optimizer::least_loss_scale,
                             optimizer::greatest_loss_scale);
    steps_at_scale_ = 0;
  }
}

ParameterState ReplicaOptimizer::Impl::gather(std::size_t index) const {
  const Parameter& wanted = parameter(index);
  require(!wanted.frozen, "parameter {} is frozen, and has no state", wanted.name);
  const auto [set, slot] = slots_[index];
  return set != nullptr ? set->gather(slot) : ParameterState{};
}

ReplicaOptimizer::ReplicaOptimizer(Job& job, const Group& group, std::vector<Parameter> parameters,
                                   AdamW adam, OptimizerOptions options)
    : impl_(std::make_unique<Impl>(job, group, std::move(parameters), std::move(adam),
                                   std::move(options))) {}

ReplicaOptimizer::ReplicaOptimizer(ReplicaOptimizer&& other) noexcept = default;
ReplicaOptimizer& ReplicaOptimizer::operator=(ReplicaOptimizer&& other) noexcept = default;
ReplicaOptimizer::~ReplicaOptimizer() = default;

void ReplicaOptimizer::accumulate(const Step& step, std::size_t parameter, ConstBuffer gradient) {
  impl_->accumulate(step, parameter, gradient);
}

void ReplicaOptimizer::accumulate(const Step& step, ConstBuffer gradients) {
  impl_->accumulate(step, gradients);
}

void ReplicaOptimizer::end_microbatch(const Step& step) { impl_->end_microbatch(step); }

void ReplicaOptimizer::end_microbatch(const Step& step, std::size_t parameter) {
  impl_->end_microbatch(step, parameter);
}

void ReplicaOptimizer::add_loss(const Step& step, double loss) { impl_->add_loss(step, loss); }

void ReplicaOptimizer::finish(const Step& step, std::size_t parameter) {
  impl_->finish(step, parameter);
}

StepResult ReplicaOptimizer::step(Step& step) { return impl_->step(step); }

double ReplicaOptimizer::loss_scale() const noexcept { return impl_->loss_scale(); }

ParameterState ReplicaOptimizer::gather(std::size_t parameter) const {
  return impl_->gather(parameter);
}

}  // namespace regroup
