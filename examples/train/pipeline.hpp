#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "train/model.hpp"

namespace train {

/// One pass of one microbatch through a stage.
struct Turn {
  bool forward = true;
  std::size_t microbatch = 0;

  bool operator==(const Turn&) const = default;
};

/// The one-forward-one-backward order. A stage runs ahead by as many microbatches as there are
/// stages after it, which bounds the activations that it keeps.
std::vector<Turn> one_forward_one_backward(std::size_t microbatches, std::size_t later_stages);

/// Takes every microbatch forward and back through this stage. Every stage of a pipeline must be
/// given the same microbatches.
void run_pipeline(const Model& stage, std::span<const Microbatch> microbatches,
                  const Groups& groups, Sink& sink);

}  // namespace train
