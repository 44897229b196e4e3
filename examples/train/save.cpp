#include "train/save.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>
#include <utility>

#include "regroup/safetensors.hpp"
#include "train/model.hpp"

namespace train {
namespace {

/// Joins the tensor-parallel ranks' parts of `weight` on the first of them.
std::vector<float> join_parts(const regroup::Group& tp, const Weight& weight,
                              std::vector<float> part) {
  if (weight.whole.split == Split::none) return part;
  std::vector<float> parts(tp.rank() == 0 ? part.size() * tp.size() : 0);
  tp.gather(part, parts, 0);
  if (weight.whole.split == Split::rows) return parts;

  std::vector<float> whole(parts.size());
  for (std::size_t i = 0; i < parts.size() / weight.cols; ++i) {
    const std::size_t rank = i / weight.rows;
    const std::size_t row = i % weight.rows;
    std::copy_n(&parts[i * weight.cols], weight.cols,
                &whole[row * weight.whole.cols + rank * weight.cols]);
  }
  return whole;
}

regroup::Rank lowest_rank_where(bool condition, const regroup::Group& world) {
  std::array<std::int32_t, 1> rank{condition ? world.rank() : world.size()};
  world.all_reduce(rank, regroup::ReduceOp::min);
  return rank[0];
}

}  // namespace

std::vector<Tensor> gather_tensors(const regroup::Group& world, const regroup::Group& tp,
                                   const Settings& settings, const Weights& weights,
                                   const regroup::ReplicaOptimizer& optimizer) {
  // The unsplit model's weights, declared but given no memory, are a list that all ranks agree on.
  Weights unsplit;
  const Model model(unsplit, settings, ModelCoordinates{});

  std::vector<Tensor> tensors;
  for (const Weight& wanted : unsplit.all()) {
    const Weight* held = weights.find(wanted.whole.name);
    const regroup::Rank sender = lowest_rank_where(held != nullptr, world);

    const auto collect = [&](const char* suffix, std::vector<float> values) {
      if (tp.source_rank() == sender) values = join_parts(tp, *held, std::move(values));
      if (world.rank() == 0) {
        values.resize(wanted.rows * wanted.cols);
        if (sender != 0) world.recv(values, sender);
        tensors.push_back({wanted.whole.name + suffix, wanted.shape(), std::move(values)});
      } else if (world.rank() == sender) {
        world.send(values, 0);
      }
    };
    regroup::ParameterState state;
    if (held != nullptr) state = optimizer.gather(held->index);
    collect("", std::move(state.master));
    collect(".exp_avg", std::move(state.exp_avg));
    collect(".exp_avg_sq", std::move(state.exp_avg_sq));
  }
  return tensors;
}

void check_save_path(const std::filesystem::path& path, const std::filesystem::path& data) {
  const auto refusal = [&](std::string_view why) {
    return regroup::UsageError(fmt::format("cannot save to '{}': {}", path.string(), why));
  };
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (error && error != std::errc::no_such_file_or_directory) throw refusal(error.message());
  if (is_directory(status) || !path.has_filename()) throw refusal("it names a folder");
  if (exists(status) && !is_regular_file(status)) throw refusal("it is not a regular file");
  if (equivalent(path, data, error)) throw refusal("it is the training text");

  const std::filesystem::path folder = absolute(path).parent_path();
  if (access(folder.c_str(), W_OK | X_OK) != 0) {
    const std::string why = std::generic_category().message(errno);
    throw refusal(fmt::format("folder '{}': {}", folder.string(), why));
  }
}

void save(const std::filesystem::path& path, const std::vector<Tensor>& tensors) {
  std::vector<regroup::NamedTensor> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) views.push_back({tensor.name, tensor.values, tensor.shape});
  regroup::save_safetensors(path, views);
}

}  // namespace train
