#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "train/layers.hpp"

namespace train {

/// Sends each token to the expert that the router scores highest, and scales the expert's output by
/// the router's probability. No token is dropped, so ranks exchange different numbers of tokens.
///
/// Each expert-parallel rank holds an equal, contiguous share of the experts. Every pass is a
/// collective of those ranks, so a rank with fewer microbatches runs padding microbatches.
class MixtureOfExperts final : public Layer {
 public:
  MixtureOfExperts(Weights& weights, const std::string& name, const Size& size, std::size_t experts,
                   Axis ep);
  Matrix forward(Matrix x, const Pass& pass, Tape& tape) const override;

 private:
  Matrix dispatch(const Matrix& x, std::span<const std::size_t> choices, const Pass& pass,
                  Tape& tape) const;
  Matrix run_local_experts(Matrix x, std::vector<std::int64_t> counts, const Pass& pass,
                           Tape& tape) const;

  Axis ep_;
  Linear router_;
  std::vector<Mlp> experts_;  ///< The experts that this rank holds.
};

}  // namespace train
