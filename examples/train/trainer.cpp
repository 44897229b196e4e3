#include "train/trainer.hpp"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "train/pipeline.hpp"

namespace train {
namespace {

Axis axis(int rank, int size) {
  return {static_cast<std::size_t>(rank), static_cast<std::size_t>(size)};
}

regroup::Batching batching(const Settings& settings) {
  regroup::Batching result{.microbatches = settings.microbatches, .seed = settings.seed};
  if (settings.ramp > 0) {
    result.ramp = [full = settings.microbatches, length = settings.ramp](std::int64_t consumed) {
      return static_cast<int>(1 + (full - 1) * std::min(consumed, length) / length);
    };
  }
  return result;
}

/// Declares the mesh, the batching and the settings that all workers must share. Returns which part
/// of the model this member holds.
ModelCoordinates declare_model(regroup::Job& job, const Settings& settings, std::string_view text) {
  job.set_mesh(settings.mesh);
  job.set_batching(batching(settings));

  // A worker that was started with other flags, or finds another file, is refused by name.
  job.require_same("--size", std::string(settings.size.name));
  job.require_same("--experts", std::to_string(settings.experts));
  job.require_same("--steps", std::to_string(settings.steps));
  job.require_same("--microbatches", std::to_string(settings.microbatches));
  job.require_same("--ramp", std::to_string(settings.ramp));
  job.require_same("--seed", std::to_string(settings.seed));
  job.require_same("--exact", settings.exact ? "on" : "off");
  job.require_same("--bf16", settings.bf16 ? "on" : "off");
  job.require_same("--device", settings.cuda ? "cuda" : "cpu");
  job.require_same("length of --data", std::to_string(text.size()));
  job.require_same("hash of --data", std::to_string(std::hash<std::string_view>{}(text)));

  const regroup::MeshShape& mesh = settings.mesh;
  const regroup::Coordinates at = job.mesh().coordinates(job.rank());
  return {.tp = axis(at.tp, mesh.tp), .ep = axis(at.ep, mesh.ep), .pp = axis(at.pp, mesh.pp)};
}

regroup::ReplicaOptimizer make_optimizer(regroup::Job& job, const Settings& settings,
                                         Weights& weights) {
  constexpr int without_decay = 1;
  const std::int64_t warm_up = settings.steps / 20;
  regroup::AdamW adam{.lr = settings.size.lr,
                      .beta2 = 0.95,
                      .weight_decay = 0.1,
                      .clip_norm = 1,
                      .schedule = regroup::warm_up_then_cosine(warm_up, settings.steps),
                      .groups = {{.weight_decay = 0.0}}};

  weights.initialize(settings.seed, settings.bf16);
  if (settings.cuda) weights.move_to_device();
  std::vector<regroup::Parameter> parameters;
  for (const Weight& weight : weights.all()) {
    parameters.push_back({.name = weight.whole.name,
                          .values = weights.storage(weight),
                          .shape = weight.shape(),
                          .group = weight.is_vector() ? without_decay : 0,
                          .expert = weight.whole.expert,
                          .tensor_parallel = weight.whole.split != Split::none});
  }
  return {
      job, job.group("dp-cp"), std::move(parameters), std::move(adam), {.exact = settings.exact}};
}

regroup::cuda::Array room_for_any_gradient(const Weights& weights) {
  std::size_t largest = 0;
  for (const Weight& weight : weights.all()) largest = std::max(largest, weight.values.size());
  return {largest, regroup::DataType::float32};
}

/// Hands the losses and gradients of one step to the optimizer.
class OptimizerSink final : public Sink {
 public:
  OptimizerSink(regroup::ReplicaOptimizer& optimizer, const regroup::Step& step,
                regroup::Buffer staging)
      : optimizer_(optimizer), step_(step), staging_(staging) {}

  void add_loss(double loss) override { optimizer_.add_loss(step_, loss); }
  void add_gradient(const Weight& weight, const Matrix& gradient) override {
    if (!staging_.on_device()) return optimizer_.accumulate(step_, weight.index, gradient);
    const regroup::Buffer staged = staging_.slice(0, weight.values.size());
    regroup::cuda::copy(gradient, staged);
    optimizer_.accumulate(step_, weight.index, staged);
  }
  void finish(const Weight& weight) override { optimizer_.finish(step_, weight.index); }

 private:
  regroup::ReplicaOptimizer& optimizer_;
  const regroup::Step& step_;
  regroup::Buffer staging_;
};

}  // namespace

Trainer::Trainer(regroup::Job& job, const Settings& settings, std::string_view text)
    : job_(job),
      settings_(settings),
      text_(text),
      coordinates_(declare_model(job, settings, text)),
      groups_{.tp = job.group("tp"), .ep = job.group("ep"), .pp = job.group("pp")},
      weights_(coordinates_.tp),
      model_(weights_, settings, coordinates_),
      optimizer_(make_optimizer(job, settings, weights_)) {
  if (settings.cuda) gradient_ = room_for_any_gradient(weights_);
}

regroup::StepResult Trainer::step(regroup::Step& step) {
  // Unlike its tp, ep and pp coordinates, a member's cp rank can change in a recovery.
  const Axis cp = axis(job_.mesh().coordinates(job_.rank()).cp, settings_.mesh.cp);
  std::vector<Microbatch> microbatches;
  for (const regroup::MicrobatchId id : step.microbatches()) {
    const bool padding = id == regroup::no_microbatch;
    microbatches.push_back(padding ? Microbatch{}
                                   : sample(text_, settings_.size, step.seed(id), cp));
  }

  weights_.refresh();
  OptimizerSink sink(optimizer_, step, gradient_.buffer());
  run_pipeline(model_, microbatches, groups_, sink);
  return optimizer_.step(step);
}

std::vector<Tensor> Trainer::gather() const {
  return gather_tensors(job_.world(), groups_.tp, settings_, weights_, optimizer_);
}

}  // namespace train
