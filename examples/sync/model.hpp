#pragma once

#include <cstdint>
#include <functional>
#include <regroup/weight_sync.hpp>
#include <string>
#include <vector>

namespace example {

/// One rank's part of a model with the tensors of a Llama. It computes nothing. Each element is a
/// function of the version and of its position in the whole model, so any rank can check any
/// version.
class Model {
 public:
  struct Partition {
    std::string prefix;
    int tp_rank = 0;
    int tp = 1;
    int stage = 0;
    int stages = 1;
    std::int64_t hidden = 128;
    int layers = 4;
  };

  explicit Model(const Partition& part) : part_(part) {
    const std::int64_t h = part.hidden;
    const regroup::IndexRange own =
        regroup::split_evenly({part.layers}, part.stage, part.stages)[0];
    first_layer_ = static_cast<int>(own.begin);
    if (part.stage == 0) add("embed_tokens.weight", -1, {2 * h, h}, 0, {2 * h});
    for (int layer = first_layer_; layer < own.end; ++layer) {
      add("input_layernorm.weight", layer, {1, h}, 0, {});
      add("self_attn.qkv_proj.weight", layer, {h + h / 4 + h / 4, h}, 0, {h, h / 4, h / 4});
      add("self_attn.o_proj.weight", layer, {h, h}, 1, {h});
      add("mlp.gate_up_proj.weight", layer, {4 * h, h}, 0, {2 * h, 2 * h});
      add("mlp.down_proj.weight", layer, {h, 2 * h}, 1, {2 * h});
    }
    if (part.stage == part.stages - 1) add("lm_head.weight", -1, {2 * h, h}, 0, {2 * h});
  }

  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const std::vector<regroup::Weight>& weights() const { return weights_; }
  int first_layer() const { return first_layer_; }

  void become(std::int64_t version) {
    visit(version, [](float& element, float value) { element = value; });
  }

  bool is(std::int64_t version) {
    bool same = true;
    visit(version, [&](float& element, float value) { same = same && element == value; });
    return same;
  }

 private:
  /// With `sections`, the tensor is split along `axis`. Each stage counts its layers from 0.
  void add(const std::string& name, int layer, const std::vector<std::int64_t>& shape, int axis,
           const std::vector<std::int64_t>& sections) {
    std::vector<regroup::IndexRange> ranges{{0, shape[axis]}};
    if (!sections.empty()) ranges = regroup::split_evenly(sections, part_.tp_rank, part_.tp);
    std::int64_t length = 0;
    for (const auto& [begin, end] : ranges) length += end - begin;
    const std::string stack =
        layer < 0 ? "" : "layers." + std::to_string(layer - first_layer_) + ".";
    weights_.push_back({part_.prefix + stack + name, memory_.emplace_back(length * shape[1 - axis]),
                        shape, axis, ranges});
    seeds_.push_back(std::hash<std::string>()(name) + 7919 * static_cast<std::uint64_t>(layer));
  }

  template <class Visit>
  void visit(std::int64_t version, const Visit& visit) {
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const regroup::Weight& weight = weights_[i];
      const std::int64_t width = weight.shape[1];
      float* element = memory_[i].data();
      const auto run = [&](std::int64_t begin, std::int64_t end) {
        for (std::int64_t index = begin; index < end; ++index) {
          visit(*element++, static_cast<float>((seeds_[i] + index + 104729 * version) & 0xffffff));
        }
      };
      for (std::int64_t row = 0; row < (weight.axis == 0 ? 1 : weight.shape[0]); ++row) {
        for (const auto& [begin, end] : weight.ranges) {
          weight.axis == 0 ? run(begin * width, end * width)
                           : run(row * width + begin, row * width + end);
        }
      }
    }
  }

  const Partition part_;
  int first_layer_ = 0;
  std::vector<std::vector<float>> memory_;
  std::vector<regroup::Weight> weights_;
  std::vector<std::uint64_t> seeds_;
};

}  // namespace example
