#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// What the dotted words of a parameter's name mean.
namespace regroup::sync {

/// A name around its layer's number, which is the first to follow "layers", "layer", "blocks",
/// "block" or "h".
struct LayerName {
  static std::optional<LayerName> parse(std::string_view name);

  std::string_view stack;  ///< As in "decoder.layers.".
  std::int64_t layer = 0;
  std::string_view rest;  ///< As in ".mlp.weight".
};

/// A name with no layer stays as it is.
std::string shift_layer(std::string_view name, std::int64_t by);

/// Takes any run of `prefixes` off the front.
std::string_view strip(std::string_view name, std::span<const std::string> prefixes);

/// Whether one of its words is "experts" or "local_experts", so that it may differ by ep rank.
bool is_of_an_expert(std::string_view name);

}  // namespace regroup::sync
