#include "tests/unit/optimizer/model.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace regroup::test {
namespace {

/// In [-1, 1).
float noise(std::uint64_t a, std::uint64_t b, std::uint64_t c) {
  std::uint64_t z = (a * 1000003 + b) * 1000003 + c + 1;
  for (int round = 0; round < 3; ++round) z = (z ^ (z >> 31)) * 0x9e3779b97f4a7c15;
  return static_cast<float>(static_cast<std::int64_t>(z)) * 0x1p-63F;
}

using Doubles = std::vector<double>;

struct SerialTensor {
  Doubles weight;
  Doubles first;
  Doubles second;
  Doubles gradient;
};

void update(SerialTensor& tensor, const AdamW& adam, int group_index, double step_lr, double clip,
            int t) {
  const ParameterGroup group = group_index == 0 ? ParameterGroup{} : adam.groups[group_index - 1];
  const double lr = step_lr * group.lr_scale;
  for (std::size_t i = 0; i < tensor.weight.size(); ++i) {
    const double g = tensor.gradient[i] * clip;
    tensor.weight[i] -= lr * group.weight_decay.value_or(adam.weight_decay) * tensor.weight[i];
    tensor.first[i] = adam.beta1 * tensor.first[i] + (1 - adam.beta1) * g;
    tensor.second[i] = adam.beta2 * tensor.second[i] + (1 - adam.beta2) * g * g;
    const double first = tensor.first[i] / (1 - std::pow(adam.beta1, t));
    const double second = tensor.second[i] / (1 - std::pow(adam.beta2, t));
    tensor.weight[i] -= lr * first / (std::sqrt(second) + adam.epsilon);
  }
}

std::vector<float> floats(const Doubles& values) { return {values.begin(), values.end()}; }

}  // namespace

Model::Model(const std::vector<Tensor>& tensors, bool scattered, int variant) {
  std::size_t floats = 0;
  for (const Tensor& tensor : tensors) floats += tensor.count + 3;
  memory_.resize(floats);
  std::size_t offset = 0;
  for (const Tensor& tensor : tensors) {
    const std::size_t index = parameters_.size();
    offset += (scattered ? 4 : 0) + offset % size_of(tensor.type);
    const Buffer values(reinterpret_cast<std::byte*>(memory_.data()) + offset, tensor.count,
                        tensor.type);
    offset += values.bytes();
    parameters_.push_back({"w" + std::to_string(index),
                           values,
                           {},
                           tensor.group,
                           tensor.frozen,
                           tensor.expert,
                           tensor.tensor_parallel,
                           tensor.shared});
    std::vector<float> start(tensor.count);
    for (std::size_t i = 0; i < start.size(); ++i) start[i] = noise(~variant, index, i);
    set(index, start);
  }
}

std::vector<float> Model::values(std::size_t parameter) const {
  const Buffer buffer = parameters_[parameter].values;
  std::vector<float> values(buffer.count());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = buffer.type() == DataType::float32
                    ? static_cast<float*>(buffer.data())[i]
                    : static_cast<float>(static_cast<BFloat16*>(buffer.data())[i]);
  }
  return values;
}

void Model::set(std::size_t parameter, const std::vector<float>& values) {
  const Buffer buffer = parameters_[parameter].values;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (buffer.type() == DataType::float32) {
      static_cast<float*>(buffer.data())[i] = values[i];
    } else {
      static_cast<BFloat16*>(buffer.data())[i] = BFloat16(values[i]);
    }
  }
}

std::vector<float> Model::gradient(MicrobatchId id, std::size_t parameter) const {
  // A bfloat16 weight may round the other way in a reference, so its gradient ignores it.
  const float pull = parameters_[parameter].values.type() == DataType::float32 ? 0.5F : 0;
  std::vector<float> gradient = values(parameter);
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    gradient[i] = pull * gradient[i] + noise(id, parameter, i);
  }
  return gradient;
}

double Model::loss(MicrobatchId id) { return std::exp(9.0 * noise(id, 1 << 20, 0)); }

Outcome serial_adamw(const std::vector<Tensor>& tensors, const AdamW& adam, int microbatches,
                     int steps, const std::vector<int>& skipped) {
  Model model(tensors);
  std::vector<SerialTensor> state(tensors.size());
  for (std::size_t p = 0; p < tensors.size(); ++p) {
    if (tensors[p].frozen) continue;
    const std::vector<float> start = model.values(p);
    state[p] = {{start.begin(), start.end()}, Doubles(start.size()), Doubles(start.size()), {}};
  }

  Outcome outcome;
  for (int step = 1, updates = 0; step <= steps; ++step) {
    StepResult& result = outcome.steps.emplace_back();
    result.lr = adam.lr * (adam.schedule ? adam.schedule(step) : 1);
    result.skipped = std::count(skipped.begin(), skipped.end(), step) != 0;
    for (SerialTensor& tensor : state) tensor.gradient.assign(tensor.weight.size(), 0);
    for (int id = (step - 1) * microbatches; id < step * microbatches; ++id) {
      result.loss += Model::loss(id) / microbatches;
      for (std::size_t p = 0; p < state.size(); ++p) {
        const std::vector<float> term = model.gradient(id, p);
        Doubles& mean = state[p].gradient;
        for (std::size_t i = 0; i < mean.size(); ++i) mean[i] += double{term[i]} / microbatches;
      }
    }
    if (result.skipped) continue;

    double squares = 0;
    for (const SerialTensor& tensor : state) {
      for (const double g : tensor.gradient) squares += g * g;
    }
    result.gradient_norm = std::sqrt(squares);
    const double clip = adam.clip_norm > 0 ? adam.clip_norm / (result.gradient_norm + 1e-6) : 1;
    ++updates;
    for (std::size_t p = 0; p < state.size(); ++p) {
      update(state[p], adam, tensors[p].group, result.lr, std::min(clip, 1.0), updates);
      model.set(p, floats(state[p].weight));
    }
  }

  for (std::size_t p = 0; p < state.size(); ++p) {
    outcome.state.push_back(
        {floats(state[p].weight), floats(state[p].first), floats(state[p].second)});
    outcome.values.push_back(model.values(p));
  }
  return outcome;
}

}  // namespace regroup::test
