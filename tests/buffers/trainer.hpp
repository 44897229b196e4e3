#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "regroup/cuda.hpp"
#include "regroup/replica_optimizer.hpp"

namespace regroup::test {

/// How a trainer keeps its tensors. As in Megatron, a buffer has the last parameter first.
enum class Layout {
  none,     ///< No gradient buffers, so it calls accumulate().
  flat,     ///< One gradient buffer for each type, without padding. Parameters lie on their own.
  buckets,  ///< One float32 gradient buffer, in padded buckets. Parameters lie on their own.
  both,     ///< For each type, parameters and float32 gradients in buckets. Each tensor is padded.
  experts,  ///< As `both`, with separate buffers for the experts.
};

/// A model's tensors in one layout.
class Tensors {
 public:
  Tensors(Layout layout, bool on_device);

  const std::vector<Parameter>& parameters() const { return parameters_; }

  /// Whether every byte between the tensors is as it was.
  bool padding_is_intact() const;

 private:
  void lay_out(const std::vector<Parameter*>& members, Buffer Parameter::*field, DataType type,
               std::size_t tensor_unit, std::size_t bucket_unit);
  Buffer allocate(std::size_t count, DataType type);

  bool on_device_;
  std::list<std::vector<std::byte>> host_;
  std::vector<cuda::Array> device_;
  std::vector<Buffer> padding_;
  std::vector<Parameter> parameters_;
};

struct Variant {
  Layout layout = Layout::none;
  bool masters_in_parameters = false;
  bool exact = false;
  bool on_device = false;
  int ep = 1;
};

/// A trainer whose gradients are multiples of 1/8, so that even a bfloat16 holds their sums
/// exactly. Its result therefore depends neither on the number of ranks nor on the variant, except
/// for `ep`. Each gradient depends on every bit of the weights.
class Trainer {
 public:
  Trainer(Job& job, const Variant& variant);

  /// The body of a step. Returns the loss. Throws std::logic_error if padding has been written.
  double compute(Step& step);

  /// All of this rank's weights and state. Call it in Job::once().
  std::string result() const;

  const std::vector<Parameter>& parameters() const { return model_.parameters(); }

 private:
  std::uint64_t digest(bool of_experts) const;
  void backward(const Step& step, MicrobatchId id, bool finishes);
  void add_gradient(const Step& step, std::size_t index, std::uint64_t key);
  void add_to_history(Step& step) const;

  Job& job_;
  Variant variant_;
  Tensors model_;
  Tensors history_;  // Registered state, in the same layout: it sums the bytes of past weights.
  std::vector<Registration> kept_;
  std::optional<ReplicaOptimizer> optimizer_;
};

}  // namespace regroup::test
