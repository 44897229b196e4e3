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

/// Buckets begin on cache lines, because aligned copies are fastest.
constexpr std::size_t padded_to_cache_line(std::size_t bytes) { return (bytes + 63) / 64 * 64; }

/// A block of a tensor, in the whole tensor's indices. A box is the *frame* of an array if the
/// array holds exactly the box's elements, in row-major order.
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

/// Cuts a shard into buckets that each fit one network message, sorted by their first elements. A
/// shard that is split along an inner `axis` is also cut into strips along that axis. A receiver
/// that wants a narrower part then fetches little that it does not use.
std::vector<Box> cut_into_buckets(const Box& shard, int axis, std::size_t element_bytes);

/// Copies `part` between two arrays with the given frames, bypassing the caches. `from` and `to`
/// point at the first element of `part`.
void copy_part(const Box& part, std::size_t element_bytes, const std::byte* from,
               const Box& from_frame, std::byte* to, const Box& to_frame) noexcept;

/// Like copy_part(), into an array that holds only `part`. Returns the checksum of that array.
std::uint64_t pack_part(const Box& part, std::size_t element_bytes, const std::byte* from,
                        const Box& frame, std::byte* to) noexcept;

}  // namespace regroup::sync
