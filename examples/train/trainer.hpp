#pragma once

#include <string_view>
#include <vector>

#include "regroup/regroup.hpp"
#include "train/model.hpp"
#include "train/save.hpp"
#include "train/settings.hpp"

namespace train {

/// This member's part of the model, and its optimizer.
///
/// Nothing here handles faults. It is enough that a step depends only on the weights and on the ids
/// of its microbatches, and that the trainer remembers nothing about the mesh but its
/// ModelCoordinates. Use it from the training thread.
class Trainer {
 public:
  /// Declares the mesh, the groups and the state. `job` and `text` must outlive the trainer.
  Trainer(regroup::Job& job, const Settings& settings, std::string_view text);

  /// The body of a step.
  regroup::StepResult step(regroup::Step& step);

  /// Every weight and both moments on rank 0, and nothing elsewhere. Call it inside Job::once().
  std::vector<Tensor> gather() const;

 private:
  regroup::Job& job_;
  Settings settings_;
  std::string_view text_;
  ModelCoordinates coordinates_;
  Groups groups_;
  Weights weights_;
  Model model_;
  regroup::ReplicaOptimizer optimizer_;
  // With --device cuda, each gradient is staged here for the optimizer.
  regroup::cuda::Array gradient_;
};

}  // namespace train
