#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/weight_sync/box.hpp"
#include "regroup/weight_sync.hpp"

// Validation of the weights that a sender or a receiver is given.
namespace regroup::sync {

inline constexpr std::size_t max_weights = std::size_t{1} << 20;
inline constexpr std::size_t max_ranges = 4096;
inline constexpr std::size_t max_name_bytes = 1024;
inline constexpr std::int64_t max_elements = std::int64_t{1} << 40;
inline constexpr int max_chunks = 1024;

/// Collects problems, so that one error can list them all and the user can fix them in one go.
class Problems {
 public:
  void add(std::string_view kind, std::string_view name, std::string_view detail);

  /// If there are any problems, throws UsageError with a line for each.
  void raise(std::string_view headline) const;

 private:
  std::string lines_;
  std::size_t count_ = 0;
};

/// As in "float32[4, 8]".
std::string describe(DataType type, std::span<const std::int64_t> shape);

/// The length of `axis`. A scalar counts as having one axis, of length 1.
std::int64_t length_of(std::span<const std::int64_t> shape, int axis);

/// The reason why no tensor can have this shape and these ranges. Empty if they are valid.
std::optional<std::string> flaw_in(std::span<const std::int64_t> shape, int axis,
                                   std::span<const IndexRange> ranges);

/// Validates the weights, and gives each that has no ranges one for the whole axis. Throws
/// UsageError.
std::vector<Weight> checked(std::vector<Weight> weights);

/// Points the weights at new memory. If it throws UsageError, it has changed nothing.
void rebind(std::vector<Weight>& weights, std::span<const Buffer> data);

/// A frame for `weight.data` that is shifted along the split axis, so that the elements of
/// `weight.ranges[range]` have their indices in the whole tensor.
Box frame_of(const Weight& weight, std::size_t range);

}  // namespace regroup::sync
