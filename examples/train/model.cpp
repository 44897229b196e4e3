#include "train/model.hpp"

#include <string>
#include <utility>

#include "train/experts.hpp"

namespace train {
namespace {

std::unique_ptr<Layer> make_block(Weights& weights, const Settings& settings, Axis ep,
                                  std::size_t number) {
  const Size& size = settings.size;
  const std::string name = "blocks." + std::to_string(number);
  RmsNorm norm(weights, name + ".norm", size.width);
  std::unique_ptr<Layer> body;
  if (settings.experts > 0 && number % 2 == 1) {
    body = std::make_unique<MixtureOfExperts>(weights, name, size, settings.experts, ep);
  } else {
    body = std::make_unique<Mlp>(weights, name, size);
  }
  return std::make_unique<Block>(std::move(norm), std::move(body), Dropout(name));
}

}  // namespace

Model::Model(Weights& weights, const Settings& settings, const ModelCoordinates& coordinates)
    : weights_(weights), width_(settings.size.width) {
  const Size& size = settings.size;
  if (coordinates.pp.rank == 0) add(std::make_unique<Embedding>(weights, "embedding", size));
  for (std::size_t i = 0; i < coordinates.pp.share(size.blocks); ++i) {
    add(make_block(weights, settings, coordinates.ep, coordinates.pp.first(size.blocks) + i));
  }
  if (coordinates.pp.rank == coordinates.pp.size - 1) {
    add(std::make_unique<RmsNorm>(weights, "norm", size.width));
    add(std::make_unique<Linear>(weights, "head", size.width, vocabulary));
    add(std::make_unique<CrossEntropy>(size.tokens));
  }
}

/// Appends a layer, which owns the weights that were declared since the previous layer was added.
void Model::add(std::unique_ptr<Layer> layer) {
  const std::size_t first = entries_.empty() ? 0 : entries_.back().end_weight;
  entries_.push_back({std::move(layer), first, weights_.all().size()});
}

Matrix Model::forward(Matrix x, const Pass& pass, Tape& tape) const {
  for (const Entry& entry : entries_) {
    if (pass.last) {
      // This entry runs just after the layer's backward pass. The layer's gradients can then be
      // reduced while those of earlier layers are still being computed.
      tape.record([this, &entry, pass](Matrix dx) {
        for (std::size_t i = entry.end_weight; i > entry.first_weight; --i) {
          pass.sink.finish(weights_.all()[i - 1]);
        }
        return dx;
      });
    }
    x = entry.layer->forward(std::move(x), pass, tape);
  }
  return x;
}

}  // namespace train
