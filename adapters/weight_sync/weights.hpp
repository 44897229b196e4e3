#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/weight_sync/box.hpp"
#include "regroup/weight_sync.hpp"

// The weights that either side is given.
namespace regroup::sync {

inline constexpr std::size_t max_weights = std::size_t{1} << 20;
inline constexpr std::size_t max_ranges = 4096;
inline constexpr std::size_t max_name_bytes = 1024;
inline constexpr std::int64_t max_elements = std::int64_t{1} << 40;
inline constexpr int max_chunks = 1024;

/// Collects what is wrong, so that the user can mend it all in one go.
class Problems {
 public:
  void add(std::string_view kind, std::string_view name, std::string_view detail);

  /// Throws UsageError, with a line for each, unless there are none.
  void raise(std::string_view headline) const;

 private:
  std::string lines_;
  std::size_t count_ = 0;
};

/// As in "float32[4, 8]".
std::string describe(DataType type, std::span<const std::int64_t> shape);

/// A scalar has one axis, of length 1.
std::int64_t length_of(std::span<const std::int64_t> shape, int axis);

/// Why no tensor can have this shape and these ranges, if so.
std::optional<std::string> flaw_in(std::span<const std::int64_t> shape, int axis,
                                   std::span<const IndexRange> ranges);

/// Gives a whole tensor its one range. Throws UsageError.
std::vector<Weight> checked(std::vector<Weight> weights);

/// Throws UsageError, and then changes nothing.
void rebind(std::vector<Weight>& weights, std::span<const Buffer> data);

/// The frame of `weight.data` in which the elements of one of its ranges have their true indices.
Box frame_of(const Weight& weight, std::size_t range);

}  // namespace regroup::sync
