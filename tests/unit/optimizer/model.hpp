#pragma once

#include <string>
#include <vector>

#include "regroup/replica_optimizer.hpp"

namespace regroup::test {

/// A parameter, before it has memory.
struct Tensor {
  std::size_t count = 0;
  DataType type = DataType::float32;
  int group = 0;
  bool frozen = false;
  bool expert = false;
  bool tensor_parallel = false;
  bool shared = false;
};

/// A made-up training problem. Its gradients depend on the microbatch and on the float32 weights,
/// so a rank that computes with stale parameters ends with other weights.
class Model {
 public:
  /// Parameters lie back to back or, if `scattered`, with gaps. Each `variant` starts differently.
  explicit Model(const std::vector<Tensor>& tensors, bool scattered = false, int variant = 0);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const std::vector<Parameter>& parameters() const { return parameters_; }
  std::vector<float> values(std::size_t parameter) const;
  void set(std::size_t parameter, const std::vector<float>& values);

  std::vector<float> gradient(MicrobatchId id, std::size_t parameter) const;
  static double loss(MicrobatchId id);

 private:
  std::vector<float> memory_;
  std::vector<Parameter> parameters_;
};

/// The results of a training run, on one rank.
struct Outcome {
  std::vector<StepResult> steps;
  std::vector<ParameterState> state;       ///< Empty for a frozen parameter.
  std::vector<std::vector<float>> values;  ///< The parameters themselves.
};

/// AdamW as PyTorch's documentation gives it, in double, in one loop, with no job. It leaves out
/// the updates of the steps in `skipped`.
Outcome serial_adamw(const std::vector<Tensor>& tensors, const AdamW& adam, int microbatches,
                     int steps, const std::vector<int>& skipped = {});

}  // namespace regroup::test
