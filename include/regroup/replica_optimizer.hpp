#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "regroup/job.hpp"

namespace regroup {

/// A tensor of the model, in the caller's memory, which the optimizer rewrites after each step.
/// There may be 2^20 parameters, with 2^40 elements in all. They may not overlap. Every worker
/// loads the frozen ones itself.
struct Parameter {
  std::string name;                     ///< Unique, and of at most 1,024 bytes.
  Buffer values;                        ///< float32 or bfloat16. Master weights are float32.
  std::vector<std::size_t> shape = {};  ///< For checkpoints. By default, flat.
  int group = 0;                        ///< 0, or 1 + its index in AdamW::groups.
  bool frozen = false;                  ///< No state, gradient or update, as for LoRA's base.
  bool expert = false;                  ///< It is replicated over the "expert_dp" group.
  /// Each tp rank holds a different part of the tensor. If false, all tp ranks hold the same
  /// values, and the gradient norm counts them once.
  bool tensor_parallel = false;
  /// Another pipeline stage also holds the tensor, as with tied embeddings, and counts it in the
  /// norm. The caller must sum its gradient over the stages.
  bool shared = false;
  /// Optional: the buffer in which the caller's backward pass sums the gradient, as float32 or in
  /// the type of `values`. The optimizer then works in that buffer, and accumulate() is not used.
  /// Give a buffer for all parameters that are not frozen, or for none. Zero the buffer at the
  /// start of each step's body. Do not touch it from finish() or step() until the next body, even
  /// in a recovery, which may still apply the step from it.
  ///
  /// The buffers may lie in any order, and the memory between them is never touched. Ranks may lay
  /// them out differently, and a job can resume in another layout. Memory without gaps takes one
  /// operation if it is in the parameters' order, and a few for each shard if it is in reverse
  /// order, as Megatron's is. Each gap adds an operation. A bfloat16 sum is rounded to that type.
  Buffer gradient = {};
};

/// The hyperparameters in which a group of parameters differs from the optimizer's own.
struct ParameterGroup {
  double lr_scale = 1;
  std::optional<double> weight_decay = {};
};

/// The factor on the learning rate at a step. Steps count from 1. It must be a pure function.
using Schedule = std::function<double(std::int64_t step)>;

/// Rises linearly for `warm_up` steps, then falls along a cosine to `floor` at step `steps`.
REGROUP_API Schedule warm_up_then_cosine(std::int64_t warm_up, std::int64_t steps,
                                         double floor = 0.1);

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
  double clip_norm = 0;  ///< The largest global gradient norm. 0 does not clip.
  Schedule schedule = {};
  std::vector<ParameterGroup> groups = {};
};

/// Dynamic loss scaling: halved when a step overflows, doubled after a run of steps that did not.
struct LossScaling {
  double initial = 65536;  ///< The scale stays between 1 and 2^64.
  int growth_interval = 2000;
};

struct OptimizerOptions {
  /// Unique within a job. Checkpoints hold the state under this prefix: the arrays "/master",
  /// "/exp_avg" and "/exp_avg_sq", with the parameters that are not frozen back to back; the same
  /// after "/expert"; and the numbers "/updates", "/loss_scale" and "/steps_at_scale".
  std::string name = "optimizer";
  /// Sums gradients and losses as 64-bit fixed point, so that weights come out bit-identical for
  /// any number of ranks. Doubles the gradient bytes.
  bool exact = false;
  int fraction_bits = 40;
  /// How many bytes of finished gradients finish() collects before it starts to reduce them.
  std::size_t bucket_bytes = std::size_t{4} << 20;
  std::optional<LossScaling> loss_scaling = {};
  /// Keeps the master weights in the parameters' own memory, with 17 more bits for a bfloat16, as
  /// MindSpeed's --reuse-fp32-param does. It changes no result and no checkpoint, but for a NaN's
  /// payload. An element's state then takes 10 1/8 bytes for bfloat16 and 8 for float32, not 12.
  ///
  /// The parameters in a rank's shards are then protected state, so writing them counts as damage.
  /// Each step copies the parameters once more, so that a failed gather cannot touch them. An
  /// update on a device takes up to 64 MiB of scratch memory, and saving or loading briefly takes 4
  /// bytes of host memory for each element of a copy.
  bool masters_in_parameters = false;
};

/// The outcome of a step. It is the same on every rank.
struct StepResult {
  double loss = 0;           ///< The mean over the global batch of what add_loss() was given.
  double gradient_norm = 0;  ///< Before clipping. Infinite if the step was skipped.
  double lr = 0;
  /// Some gradient was not finite or, in exact mode, too large to sum, and a replay has not cured
  /// that. The step commits and changes no weight or moment. The schedule moves on, but the bias
  /// correction does not.
  bool skipped = false;
};

/// The whole of one parameter's state.
struct ParameterState {
  std::vector<float> master;
  std::vector<float> exp_avg;
  std::vector<float> exp_avg_sq;
};

/// AdamW with its state sharded over the data-parallel ranks, and Options::replicas copies of each
/// shard. Every holder gets the shard's gradient and computes the same update, so no state travels
/// in a healthy step.
///
/// A new job starts from the parameters of the group's oldest member, normally its rank 0. Every
/// rank of the world must call step() in the same steps. What a body has accumulated is forgotten
/// when its step aborts. Use the optimizer from the job's thread, and destroy it before the job or
/// the parameters are moved or destroyed.
///
/// A member whose parameters, hyperparameters or options differ from the job's is refused.
/// Schedules are compared at step 1 only.
///
/// Parameters and gradients are all on the host, or all on one stream of the device, where the
/// state then lies too.
class REGROUP_API ReplicaOptimizer {
 public:
  /// `group` holds the ranks with the same dense parameters: "dp-cp", or "dp" if cp is 1.
  ReplicaOptimizer(Job& job, const Group& group, std::vector<Parameter> parameters, AdamW adam,
                   OptimizerOptions options = {});
  ReplicaOptimizer(ReplicaOptimizer&& other) noexcept;
  ReplicaOptimizer& operator=(ReplicaOptimizer&& other) noexcept;
  ~ReplicaOptimizer();

  /// Adds one microbatch's gradient, float32 or bfloat16, of the parameter with that index. The
  /// update uses the sum over all ranks, divided by the step's global microbatches. In exact mode a
  /// parameter takes up to four terms for each microbatch. With cp above 1, each rank adds its
  /// part. A parameter with no term has the gradient 0, and still decays.
  void accumulate(const Step& step, std::size_t parameter, ConstBuffer gradient);

  /// Adds one microbatch's gradients of all parameters that are not frozen. They lie back to back,
  /// in the order of the parameters.
  void accumulate(const Step& step, ConstBuffer gradients);

  /// With Parameter::gradient, call this after each microbatch. Exact mode requires that: the call
  /// adds the gradient buffers to the optimizer's sums as one term, and zeroes them. Without exact
  /// mode it does nothing.
  void end_microbatch(const Step& step);

  /// The same for one parameter. An expert needs it after the tokens of each source microbatch.
  void end_microbatch(const Step& step, std::size_t parameter);

  /// Adds one microbatch's loss, unscaled. If several ranks know that loss, only one may add it.
  void add_loss(const Step& step, double loss);

  /// Optional: says that this rank adds nothing more to a parameter in this step. Buckets of
  /// finished parameters, last parameter first, are reduced while the backward pass goes on.
  /// Ranks may differ in when they call finish(), or whether. So from the first call until step(),
  /// issue no collective of your own on the optimizer's groups. In a job with several optimizers,
  /// no reduction starts before step(). With Parameter::gradient, finish() also ends that
  /// parameter's last microbatch.
  ///
  /// It changes no bit of the result. A bucket's few owners do all of its summing, so leave
  /// finish() out if the backward pass is too short to hide that.
  void finish(const Step& step, std::size_t parameter);

  /// Reduces the remaining gradients, and registers the update with Step::on_update(). Call it once
  /// in a step, after all the calls above.
  StepResult step(Step& step);

  /// What to multiply the loss by before the backward pass: 1 without loss scaling.
  double loss_scale() const noexcept;

  /// Returns one parameter's whole state on every rank. It is a collective of the parameter's
  /// group: call it inside Job::once().
  ParameterState gather(std::size_t parameter) const;

 private:
  class REGROUP_LOCAL Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace regroup
