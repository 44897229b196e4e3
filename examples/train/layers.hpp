#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "train/pass.hpp"
#include "train/settings.hpp"
#include "train/weights.hpp"

namespace train {

/// A layer declares its weights when it is made, and never changes afterwards.
class Layer {
 public:
  virtual ~Layer() = default;

  /// Computes the output, and records the backward pass on `tape`. What `pass` refers to must live
  /// until the tape has run.
  virtual Matrix forward(Matrix x, const Pass& pass, Tape& tape) const = 0;
};

/// Gives each token the vectors of its context's bytes, side by side. It ignores its input.
class Embedding final : public Layer {
 public:
  Embedding(Weights& weights, const std::string& name, const Size& size);
  Matrix forward(Matrix x, const Pass& pass, Tape& tape) const override;

 private:
  std::size_t width_;
  const Weight& table_;
};

/// Scales each row to a root mean square of 1, then each column by a gain.
class RmsNorm final : public Layer {
 public:
  RmsNorm(Weights& weights, const std::string& name, std::size_t width);
  Matrix forward(Matrix x, const Pass& pass, Tape& tape) const override;

 private:
  const Weight& gain_;
};

/// y = x W + b. Split by columns, it takes the whole x and gives this rank's columns of y. Split by
/// rows, it takes this rank's columns of x and gives the whole y.
class Linear final : public Layer {
 public:
  Linear(Weights& weights, const std::string& name, std::size_t inputs, std::size_t outputs,
         Split split = Split::none, bool expert = false);
  Matrix forward(Matrix x, const Pass& pass, Tape& tape) const override;

 private:
  const Weight& weight_;
  const Weight& bias_;
};

/// A column-parallel layer, a squared ReLU and a row-parallel layer: one all_reduce in each
/// direction, as in Megatron.
class Mlp final : public Layer {
 public:
  Mlp(Weights& weights, const std::string& name, const Size& size, bool expert = false);
  Matrix forward(Matrix x, const Pass& pass, Tape& tape) const override;

 private:
  Linear up_;
  Linear down_;
};

/// Zeroes a tenth of the elements. The choice depends on the microbatch, the layer's name and the
/// position in the whole microbatch. It does not depend on the rank that computes the element.
class Dropout final : public Layer {
 public:
  explicit Dropout(std::string name);
  Matrix forward(Matrix x, const Pass& pass, Tape& tape) const override;

 private:
  std::string name_;
};

/// y = x + dropout(body(norm(x))).
class Block final : public Layer {
 public:
  Block(RmsNorm norm, std::unique_ptr<Layer> body, Dropout dropout);
  Matrix forward(Matrix x, const Pass& pass, Tape& tape) const override;

 private:
  RmsNorm norm_;
  std::unique_ptr<Layer> body_;
  Dropout dropout_;
};

/// Gives the sink this rank's part of the mean loss over a microbatch of `tokens`. It has no
/// output, and its backward pass needs no input.
class CrossEntropy final : public Layer {
 public:
  explicit CrossEntropy(std::size_t tokens) : tokens_(tokens) {}
  Matrix forward(Matrix logits, const Pass& pass, Tape& tape) const override;

 private:
  std::size_t tokens_;
};

}  // namespace train
