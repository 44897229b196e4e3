#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "train/random.hpp"
#include "train/settings.hpp"

namespace train {

/// Every worker keeps the whole text in memory.
inline constexpr std::uintmax_t max_text_bytes = std::uintmax_t{1} << 30;

/// Throws UsageError unless `path` is a readable file with more than `context` bytes, and at most
/// max_text_bytes.
std::string read_text(const std::filesystem::path& path, std::size_t context);

/// A byte to predict, and the bytes before it.
struct Token {
  std::string_view context;
  unsigned char target = 0;
};

/// One rank's tokens of a microbatch. A microbatch with no tokens is padding.
struct Microbatch {
  Random random{0};             ///< The same on every rank that works on the microbatch.
  std::size_t first_token = 0;  ///< Where `tokens` begin in the whole microbatch.
  std::vector<Token> tokens;    ///< Their contexts point into the training text.
};

/// Draws the microbatch that `seed` stands for, and keeps this context-parallel rank's share.
Microbatch sample(std::string_view text, const Size& size, std::uint64_t seed, Axis cp);

}  // namespace train
