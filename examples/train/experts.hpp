#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "train/layers.hpp"

namespace train {

/// Sends each token to the one expert that a router likes best, and scales the answer by the
/// router's probability. No token is dropped, so the exchange is uneven.
///
/// Each expert-parallel rank holds an equal run of the experts. All of them must make equally many
/// passes, which is what padding microbatches are for.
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
  std::vector<Mlp> experts_;  ///< This rank's.
};

}  // namespace train
