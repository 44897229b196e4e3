#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// What the dotted words of a parameter's name mean.
namespace regroup::sync {

/// A parameter's name, split around its layer number. That is the first number to follow "layers",
/// "layer", "blocks", "block" or "h".
struct LayerName {
  static std::optional<LayerName> parse(std::string_view name);

  std::string_view stack;  ///< As in "decoder.layers.".
  std::int64_t layer = 0;
  std::string_view rest;  ///< As in ".mlp.weight".
};

/// Adds `by` to the layer number in `name`. A name with no layer number is returned unchanged.
std::string shift_layer(std::string_view name, std::int64_t by);

/// Removes `prefixes` from the front of `name`, in any order and as often as they occur.
std::string_view strip(std::string_view name, std::span<const std::string> prefixes);

/// Whether a word of `name` is "experts" or "local_experts". Such a name may stand for different
/// tensors on different ep ranks.
bool is_of_an_expert(std::string_view name);

}  // namespace regroup::sync
