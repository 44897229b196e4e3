#include "regroup/replica_optimizer.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "recovery/optimizer/partition.hpp"
#include "recovery/optimizer/registry.hpp"
#include "recovery/optimizer/settings.hpp"
#include "src/base/check.hpp"

namespace regroup {
namespace {

using kernels::AdamWFactors;
using kernels::ExactSum;
using optimizer::Partition;

/// In exact mode, how many terms a parameter takes for each microbatch, as a tied weight needs.
constexpr int terms_per_microbatch = 4;

constexpr std::string_view no_accumulate =
    "the parameters have gradient buffers: add to those, and call end_microbatch()";
constexpr std::string_view no_buffers =
    "end_microbatch() needs Parameter::gradient; without it, call accumulate()";

/// What a rank knows of a step that all must know. It is summed as integers, so in any order.
struct Totals {
  ExactSum squares;
  ExactSum loss;
  std::int64_t overflows = 0;
  std::int64_t finishers = 0;  // Ranks that would have liked to reduce early.

  void all_reduce(const Group& world) {
    const std::array<std::span<std::int64_t>, 4> fields = {
        squares.words(), loss.words(), std::span(&overflows, 1), std::span(&finishers, 1)};
    std::vector<std::int64_t> words;
    for (const auto field : fields) words.insert(words.end(), field.begin(), field.end());
    world.all_reduce(words);
    auto word = words.begin();
    for (const auto field : fields) {
      for (std::int64_t& value : field) value = *word++;
    }
  }
};

void check_group(const Job& job, const Group& group) {
  const std::vector<Rank> expected = job.mesh().group_of("dp-cp", job.rank());
  require(group.ranks() == expected,
          "the optimizer's group must be the {} ranks with the same dense parameters, \"dp-cp\"; "
          "\"{}\" is another {}",
          expected.size(), group.name(), group.size());
}

void check_gradient(ConstBuffer gradient, std::optional<CudaStream> stream) {
  require(gradient.type() == DataType::float32 || gradient.type() == DataType::bfloat16,
          "a gradient must be float32 or bfloat16, not {}", to_string(gradient.type()));
  require(gradient.count() == 0 || gradient.data() != nullptr, "a gradient has no memory");
  require(gradient.count() == 0 || optimizer::stream_of(gradient) == stream,
          "a gradient must lie where the parameters do: on {}",
          stream ? "the device, with their stream" : "the host");
}

}  // namespace

class ReplicaOptimizer::Impl {
 public:
  Impl(Job& job, const Group& group, std::vector<Parameter> parameters, AdamW adam,
       OptimizerOptions options);

  void accumulate(const Step& step, std::size_t parameter, ConstBuffer gradient);
  void accumulate(const Step& step, ConstBuffer gradients);
  void end_microbatch(const Step& step);
  void end_microbatch(const Step& step, std::size_t parameter);
  void add_loss(const Step& step, double loss) { attempt(step, "add_loss").totals.loss.add(loss); }
  void finish(const Step& step, std::size_t parameter);
  StepResult step(Step& step);
  double loss_scale() const noexcept { return options_.loss_scaling ? loss_scale_ : 1; }
  ParameterState gather(std::size_t parameter) const;

 private:
  /// Where a parameter's state lies. No partition if it is frozen, or all of its kind are empty.
  struct ModelCoords {
    Partition* partition = nullptr;
    std::size_t slot = 0;
  };

  /// One try at a step. Another try at the same step is in another generation.
  struct Attempt {
    Generation generation = 0;
    std::int64_t step = 0;
    Coordinates at;
    std::int64_t dense_terms = 0;  // The most that a parameter takes in exact mode.
    std::int64_t expert_terms = 0;
    bool may_reduce_early = false;
    bool stepped = false;
    Totals totals;
  };

  void add_partition(const Group& group, bool expert);
  Attempt& attempt(const Step& step, std::string_view call);
  Attempt begin(const Step& step);
  void abandon() noexcept;
  const Parameter& parameter(std::size_t index) const;
  void check_open(const Attempt& attempt, std::size_t index) const;
  void collect(const Attempt& attempt, std::size_t index);
  void check_collected(const Step& step, std::size_t index) const;
  double learning_rate(const Step& step) const;
  Totals reduce(const Attempt& attempt);
  std::vector<AdamWFactors> factors(double lr, double gradient_scale) const;
  void count_step(bool skipped) noexcept;

  template <class Visit>
  void for_each_partition(Visit visit) {
    if (dense_) visit(*dense_);
    if (expert_) visit(*expert_);
  }

  Job& job_;
  const Group world_;
  const optimizer::OptimizerRegistry registry_;
  const std::vector<Parameter> parameters_;
  const AdamW adam_;
  const OptimizerOptions options_;
  std::unique_ptr<Partition> dense_;
  std::unique_ptr<Partition> expert_;
  std::vector<ModelCoords> places_;
  std::size_t trained_elements_ = 0;
  std::optional<CudaStream> stream_;
  bool has_gradients_ = false;  // The caller has given Parameter::gradient.

  // Protected.
  std::int64_t updates_ = 0;  // Steps that were not skipped, for the bias correction.
  std::int64_t steps_at_scale_ = 0;
  double loss_scale_ = 1;

  std::optional<Attempt> attempt_;
  // A bucket has few owners, so one reduction of everything spreads the work better. The ranks use
  // that once they have seen, in this generation, that nobody called finish() in the last step.
  std::optional<Generation> unbucketed_in_;
  std::vector<Registration> registrations_;
};

ReplicaOptimizer::Impl::Impl(Job& job, const Group& group, std::vector<Parameter> parameters,
                             AdamW adam, OptimizerOptions options)
    : job_(job),
      world_(job.world()),
      registry_(job),
      parameters_(std::move(parameters)),
      adam_(std::move(adam)),
      options_(std::move(options)),
      places_(parameters_.size()) {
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
  add_partition(group, false);
  add_partition(job.group("expert_dp"), true);
  optimizer::require_same(job, parameters_, adam_, options_);

  keep(job.on_start([this] { for_each_partition([](Partition& p) { p.broadcast(); }); }));
  keep(job.on_publish([this] { for_each_partition([](Partition& p) { p.publish(); }); }));
  keep(job.before_recovery([this](const Fault&) { abandon(); }));
}

void ReplicaOptimizer::Impl::add_partition(const Group& group, bool expert) {
  optimizer::Layout layout;
  std::vector<std::size_t> members;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].frozen || parameters_[i].expert != expert) continue;
    places_[i].slot = layout.add(parameters_[i]);
    members.push_back(i);
  }
  if (layout.count() == 0) return;
  trained_elements_ += layout.count();
  stream_ = layout.stream();
  has_gradients_ = layout.has_gradients();
  require(!stream_ || !options_.exact || job_.mesh().shape().tp == 1 ||
              job_.options().ordered_reductions,
          "exact mode on a device needs Options::ordered_reductions, for the sums of tp");
  auto& partition = expert ? expert_ : dense_;
  partition = std::make_unique<Partition>(job_, group, options_.name + (expert ? "/expert" : ""),
                                          std::move(layout), options_);
  for (const std::size_t i : members) places_[i].partition = partition.get();
}

ReplicaOptimizer::Impl::Attempt& ReplicaOptimizer::Impl::attempt(const Step& step,
                                                                 std::string_view call) {
  if (!attempt_ || attempt_->generation != job_.generation() || attempt_->step != step.number()) {
    attempt_ = begin(step);
  }
  require(!attempt_->stepped, "{}() after the optimizer's step() in step {}", call, step.number());
  return *attempt_;
}

ReplicaOptimizer::Impl::Attempt ReplicaOptimizer::Impl::begin(const Step& step) {
  const Mesh mesh = job_.mesh();
  // Which terms are too large must not depend on the number of ranks. The ranks that have
  // microbatches take fewer than twice as many turns as the step has microbatches, and in each
  // turn every cp rank gives its own terms.
  const double most_terms =
      2.0 * step.global_microbatches() * mesh.shape().cp * terms_per_microbatch;
  const kernels::FixedPoint format{
      .multiplier = std::ldexp(1 / loss_scale(), options_.fraction_bits),
      .limit = 0x1p63 / most_terms};
  const bool bucketed = unbucketed_in_ != job_.generation();
  for_each_partition([&](Partition& partition) { partition.gradients().begin(bucketed, format); });

  const auto turns =
      static_cast<std::int64_t>(std::max<std::size_t>(step.microbatches().size(), 1));
  return {.generation = job_.generation(),
          .step = step.number(),
          .at = mesh.coordinates(job_.rank()),
          .dense_terms = terms_per_microbatch * turns,
          .expert_terms = terms_per_microbatch * turns * mesh.shape().ep,
          .may_reduce_early = registry_.alone()};
}

void ReplicaOptimizer::Impl::abandon() noexcept {
  attempt_.reset();
  for_each_partition([](Partition& partition) { partition.gradients().cancel(); });
}

const Parameter& ReplicaOptimizer::Impl::parameter(std::size_t index) const {
  require(index < parameters_.size(), "there is no parameter {}: the optimizer has {}", index,
          parameters_.size());
  return parameters_[index];
}

/// Checks that a parameter can take another term.
void ReplicaOptimizer::Impl::check_open(const Attempt& attempt, std::size_t index) const {
  const auto [partition, slot] = places_[index];
  if (partition == nullptr) return;
  const Parameter& checked = parameters_[index];
  require(!partition->gradients().finished(slot), "accumulate() after finish() for parameter {}",
          checked.name);
  const std::int64_t most = checked.expert ? attempt.expert_terms : attempt.dense_terms;
  require(!options_.exact || partition->gradients().terms(slot) < most,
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
  check_gradient(gradient, stream_);
  check_open(attempt(step, "accumulate"), index);
  const auto [partition, slot] = places_[index];
  if (partition != nullptr) partition->gradients().accumulate(slot, gradient);
}

void ReplicaOptimizer::Impl::accumulate(const Step& step, ConstBuffer gradients) {
  require(!has_gradients_, no_accumulate);
  require(gradients.count() == trained_elements_,
          "the parameters that are not frozen have {} elements, but the gradients have {}",
          trained_elements_, gradients.count());
  check_gradient(gradients, stream_);
  const Attempt& current = attempt(step, "accumulate");
  for (std::size_t i = 0; i < places_.size(); ++i) check_open(current, i);
  std::size_t offset = 0;
  for (std::size_t i = 0; i < places_.size(); ++i) {
    const auto [partition, slot] = places_[i];
    if (partition == nullptr) continue;
    const std::size_t count = parameters_[i].values.count();
    partition->gradients().accumulate(slot, gradients.slice(offset, count));
    offset += count;
  }
}

void ReplicaOptimizer::Impl::end_microbatch(const Step& step) {
  require(has_gradients_ || trained_elements_ == 0, no_buffers);
  const Attempt& current = attempt(step, "end_microbatch");
  for (std::size_t i = 0; i < places_.size(); ++i) collect(current, i);
}

void ReplicaOptimizer::Impl::end_microbatch(const Step& step, std::size_t index) {
  parameter(index);
  require(has_gradients_ || trained_elements_ == 0, no_buffers);
  collect(attempt(step, "end_microbatch"), index);
}

void ReplicaOptimizer::Impl::collect(const Attempt& attempt, std::size_t index) {
  const auto [partition, slot] = places_[index];
  if (partition == nullptr || partition->gradients().finished(slot)) return;
  check_open(attempt, index);
  partition->gradients().collect(slot);
}

/// Exact mode would miss what is left in a gradient buffer, or round two microbatches as one.
void ReplicaOptimizer::Impl::check_collected(const Step& step, std::size_t index) const {
  const auto [partition, slot] = places_[index];
  if (!options_.exact || parameters_[index].gradient.count() == 0 || partition == nullptr) return;
  const std::int64_t microbatches =
      std::ssize(step.microbatches()) - std::ranges::count(step.microbatches(), no_microbatch);
  require(partition->gradients().terms(slot) >= microbatches,
          "exact mode needs end_microbatch() after each microbatch, but parameter {} has had {} "
          "for {}",
          parameters_[index].name, partition->gradients().terms(slot), microbatches);
}

void ReplicaOptimizer::Impl::finish(const Step& step, std::size_t index) {
  parameter(index);
  Attempt& current = attempt(step, "finish");
  const auto [partition, slot] = places_[index];
  if (partition == nullptr) return;
  if (has_gradients_) collect(current, index);
  partition->gradients().finish(slot);
  if (!current.may_reduce_early) return;
  current.totals.finishers = 1;
  partition->reduce_finished();
}

StepResult ReplicaOptimizer::Impl::step(Step& step) {
  Attempt& current = attempt(step, "step");
  for (std::size_t i = 0; i < places_.size() && has_gradients_; ++i) check_collected(step, i);
  const double lr = learning_rate(step);
  const Totals totals = reduce(current);
  current.stepped = true;
  unbucketed_in_ = totals.finishers == 0 ? std::optional(current.generation) : std::nullopt;

  const double microbatches = step.global_microbatches();
  const double unit =  // Turns a sum into the mean gradient.
      (options_.exact ? std::ldexp(1.0, -options_.fraction_bits) : 1 / loss_scale()) / microbatches;
  const double norm = std::sqrt(totals.squares.value()) * unit;
  const bool skipped = totals.overflows != 0 || !std::isfinite(norm);
  if (!skipped) {
    const double clip = adam_.clip_norm > 0 ? std::min(1.0, adam_.clip_norm / (norm + 1e-6)) : 1;
    for_each_partition([&](Partition& partition) {
      step.on_update([update = partition.updater(), by_group = factors(lr, unit * clip)] {
        update(by_group);
      });
    });
  }
  step.on_update([this, skipped] { count_step(skipped); });
  return {.loss = totals.loss.value() / microbatches,
          .gradient_norm = skipped ? std::numeric_limits<double>::infinity() : norm,
          .lr = lr,
          .skipped = skipped};
}

double ReplicaOptimizer::Impl::learning_rate(const Step& step) const {
  const double factor = adam_.schedule ? adam_.schedule(step.number()) : 1;
  require(factor >= 0 && std::isfinite(factor), "the schedule gave {} for step {}", factor,
          step.number());
  return adam_.lr * factor;
}

Totals ReplicaOptimizer::Impl::reduce(const Attempt& attempt) {
  Totals totals = attempt.totals;
  for_each_partition([&](Partition& partition) {
    partition.reduce();
    const int tensor_rank = &partition == expert_.get() ? attempt.at.expert_tp : attempt.at.tp;
    const bool finite = partition.add_squares(tensor_rank, totals.squares);
    if (!finite || partition.gradients().overflowed()) ++totals.overflows;
  });
  totals.all_reduce(world_);
  return totals;
}

std::vector<AdamWFactors> ReplicaOptimizer::Impl::factors(double lr, double gradient_scale) const {
  const auto t = static_cast<double>(updates_ + 1);
  const double correction1 = 1 - std::pow(adam_.beta1, t);
  const double correction2 = 1 - std::pow(adam_.beta2, t);
  const auto of_group = [&](const ParameterGroup& group) {
    const double rate = lr * group.lr_scale;
    return AdamWFactors{
        .gradient_scale = static_cast<float>(gradient_scale),
        .decay = static_cast<float>(1 - rate * group.weight_decay.value_or(adam_.weight_decay)),
        .one_minus_beta1 = static_cast<float>(1 - adam_.beta1),
        .beta2 = static_cast<float>(adam_.beta2),
        .one_minus_beta2 = static_cast<float>(1 - adam_.beta2),
        .correction2 = static_cast<float>(1 / std::sqrt(correction2)),
        .epsilon = static_cast<float>(adam_.epsilon),
        .step_size = static_cast<float>(rate / correction1)};
  };
  std::vector<AdamWFactors> by_group = {of_group({})};
  for (const ParameterGroup& group : adam_.groups) by_group.push_back(of_group(group));
  return by_group;
}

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
  const auto [partition, slot] = places_[index];
  return partition != nullptr ? partition->gather(slot) : ParameterState{};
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
