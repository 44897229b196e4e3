#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "train/layers.hpp"
#include "train/settings.hpp"
#include "train/weights.hpp"

namespace train {

/// One pipeline stage of the language model: an embedding, residual blocks, a head and the loss.
class Model final : public Layer {
 public:
  /// Declares the weights for these `coordinates` in `weights`, which must outlive the model.
  Model(Weights& weights, const Settings& settings, const ModelCoordinates& coordinates);

  /// The first stage ignores `x`, and the last returns nothing.
  Matrix forward(Matrix x, const Pass& pass, Tape& tape) const override;

  /// The number of columns of the activations that pass between stages.
  std::size_t width() const { return width_; }

 private:
  struct Entry {
    std::unique_ptr<Layer> layer;
    std::size_t first_weight;
    std::size_t end_weight;
  };

  void add(std::unique_ptr<Layer> layer);

  const Weights& weights_;
  std::size_t width_;
  std::vector<Entry> entries_;
};

}  // namespace train
