#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "regroup/mesh.hpp"

namespace train {

inline constexpr std::size_t vocabulary = 256;

/// A model's dimensions, with a microbatch size and a learning rate that suit them.
struct Size {
  std::string_view name;
  std::size_t context;  ///< Bytes that a prediction sees. It divides `width`.
  std::size_t width;    ///< The width of the residual stream.
  std::size_t hidden;   ///< The hidden units of a block.
  std::size_t blocks;
  std::size_t tokens;  ///< The tokens in a microbatch.
  double lr;
};

inline constexpr std::array sizes{
    Size{"tiny", 4, 64, 192, 4, 48, 5e-3},
    Size{"small", 8, 384, 1536, 4, 171, 1e-3},
    Size{"large", 16, 1024, 3072, 16, 16, 1e-4},
};

/// Everything that decides what is computed. The number of ranks is not part of that.
struct Settings {
  Size size = sizes.front();
  regroup::MeshShape mesh;
  std::size_t experts = 0;  ///< In every second block. With 0, all blocks are dense.
  std::int64_t steps = 1;
  int microbatches = 12;
  std::int64_t ramp = 0;  ///< Microbatches to consume before the batch is at its full size.
  std::uint64_t seed = 1;
  bool exact = false;
  bool bf16 = false;
  bool cuda = false;  ///< The optimizer works on a device. The model's passes stay on the host.
};

/// Throws UsageError, with the arithmetic, if the model cannot be split as the mesh asks.
void check_split(const Settings& settings);

/// One rank's position along an axis of the mesh.
struct Axis {
  std::size_t rank = 0;
  std::size_t size = 1;

  /// This rank takes items [first, first + share) of `total`. Shares differ by one at most.
  std::size_t first(std::size_t total) const { return total * rank / size; }
  std::size_t share(std::size_t total) const { return total * (rank + 1) / size - first(total); }
};

/// Which part of the model a member holds; by default, all of it. No recovery changes this.
struct ModelCoordinates {
  Axis tp;
  Axis ep;
  Axis pp;
};

}  // namespace train
