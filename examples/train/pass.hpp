#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "regroup/group.hpp"
#include "train/data.hpp"
#include "train/matrix.hpp"
#include "train/weights.hpp"

namespace train {

/// The groups that the model communicates in. The handles outlive every recovery.
struct Groups {
  regroup::Group tp;
  regroup::Group ep;
  regroup::Group pp;
};

/// Receives the loss and the gradients of a pass. Gradients are handed over as they are computed,
/// so the model keeps no buffer for them.
class Sink {
 public:
  virtual ~Sink() = default;
  virtual void add_loss(double loss) = 0;
  virtual void add_gradient(const Weight& weight, const Matrix& gradient) = 0;
  /// This rank adds nothing more to `weight` in this step.
  virtual void finish(const Weight& weight) = 0;
};

/// One microbatch's forward and backward pass through this rank's layers.
struct Pass {
  const Microbatch& batch;
  const Groups& groups;
  Sink& sink;
  bool last = false;  ///< No other backward pass follows it in this step.
};

/// The backward pass, which the forward pass records. Each entry owns the activations that it
/// needs, so an aborted step leaves nothing behind to reset.
class Tape {
 public:
  /// `entry` maps the gradient of an operation's output to the gradient of its input.
  void record(std::function<Matrix(Matrix)> entry) { entries_.push_back(std::move(entry)); }

  /// Runs and drops the entries, last first.
  Matrix backward(Matrix gradient) {
    for (; !entries_.empty(); entries_.pop_back()) gradient = entries_.back()(std::move(gradient));
    return gradient;
  }

 private:
  std::vector<std::function<Matrix(Matrix)>> entries_;
};

}  // namespace train
