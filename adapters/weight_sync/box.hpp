#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "regroup/weight_sync.hpp"

namespace regroup::sync {

inline constexpr std::size_t max_axes = 8;

/// Buckets begin on cache lines, where they copy fastest.
constexpr std::size_t whole_lines(std::size_t bytes) { return (bytes + 63) / 64 * 64; }

/// A block of a tensor, in the indices of the whole. As the frame of an array, it says that the
/// array holds exactly those elements, in row-major order.
struct Box {
  /// `range` along `axis`, and all of the other axes.
  static Box of(std::span<const std::int64_t> shape, int axis, IndexRange range);

  std::size_t count() const noexcept;

  /// Where the first and the last element of `part` lie in an array with this frame.
  std::size_t first_of(const Box& part) const noexcept;
  std::size_t last_of(const Box& part) const noexcept;

  int axes = 0;
  std::array<std::int64_t, max_axes> begin{};
  std::array<std::int64_t, max_axes> size{};
};

std::optional<Box> intersect(const Box& a, const Box& b) noexcept;

/// Cuts a shard into buckets, in the order of their first elements. Each fits one message. A shard
/// that is split along an inner `axis` is cut along that too, so that a receiver with a narrower
/// part needs few buckets that it does not use whole.
std::vector<Box> cut_into_buckets(const Box& shard, int axis, std::size_t element_bytes);

/// Copies `part` between two arrays with those frames, past the caches. `from` and `to` point at
/// its first element.
void copy_part(const Box& part, std::size_t element_bytes, const std::byte* from,
               const Box& from_frame, std::byte* to, const Box& to_frame) noexcept;

/// Likewise into an array that holds only `part`. Returns the checksum of that.
std::uint64_t pack_part(const Box& part, std::size_t element_bytes, const std::byte* from,
                        const Box& frame, std::byte* to) noexcept;

}  // namespace regroup::sync
