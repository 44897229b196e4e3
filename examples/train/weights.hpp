#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/cuda.hpp"
#include "train/matrix.hpp"
#include "train/settings.hpp"

namespace train {

/// How the tensor-parallel ranks divide a matrix.
enum class Split : std::uint8_t { none, rows, columns };

/// A tensor of the unsplit model.
struct WeightSpec {
  std::string name;
  std::size_t rows = 1;  ///< 1 for a vector: a bias or a gain.
  std::size_t cols = 1;
  Split split = Split::none;
  bool expert = false;
  float center = 0;  ///< Initial values are uniform within `spread` of this.
  float spread = 0;
};

/// This rank's part of a tensor.
struct Weight {
  WeightSpec whole;
  std::size_t index = 0;  ///< Its index among this rank's weights, and so in the optimizer.
  std::size_t first_row = 0;
  std::size_t first_col = 0;
  std::size_t rows = 0;
  std::size_t cols = 0;
  std::span<float> values = {};

  bool is_vector() const { return whole.rows == 1; }
  std::vector<std::size_t> shape() const {
    return is_vector() ? std::vector{cols} : std::vector{rows, cols};
  }
  operator MatrixView() const { return {values.data(), rows, cols}; }
};

/// This rank's weights, back to back in one allocation. Layers declare theirs, and then
/// initialize() gives them memory.
class Weights {
 public:
  explicit Weights(Axis tp = {}) : tp_(tp) {}
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;

  /// The result lives as long as this object.
  const Weight& declare(WeightSpec spec);

  /// A value depends on the seed, its tensor's name and its position in the whole tensor, so every
  /// layout starts from the same model. With `bf16`, storage() is bfloat16.
  void initialize(std::uint64_t seed, bool bf16 = false);

  /// From now on, storage() is on the device.
  void move_to_device();

  /// The memory that the optimizer rewrites after each step.
  regroup::Buffer storage(const Weight& weight);

  /// Brings Weight::values up to date with storage(). Only bfloat16 or device storage needs it.
  void refresh();

  const std::deque<Weight>& all() const { return weights_; }

  /// Null if this rank holds no part of that tensor.
  const Weight* find(std::string_view name) const;

 private:
  regroup::Buffer on_host();

  Axis tp_;
  std::deque<Weight> weights_;
  AlignedFloats values_;
  std::vector<regroup::BFloat16> rounded_;
  std::optional<regroup::cuda::Array> on_device_;
};

}  // namespace train
