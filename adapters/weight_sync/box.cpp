#include "adapters/weight_sync/box.hpp"

#include <algorithm>

#include "src/kernels/checksum.hpp"
#include "src/transport/wire.hpp"

namespace regroup::sync {
namespace {

constexpr std::int64_t most_strips = 8;
constexpr std::size_t least_strip_bytes = 1024;  // Shorter runs copy slowly.

void cut(const Box& box, std::size_t most_elements, std::vector<Box>& buckets) {
  if (box.count() <= most_elements) return buckets.push_back(box);
  int axis = 0;
  while (box.size[axis] == 1) ++axis;
  const auto step = std::max<std::int64_t>(1, most_elements / (box.count() / box.size[axis]));
  for (std::int64_t at = 0; at < box.size[axis]; at += step) {
    Box part = box;
    part.begin[axis] += at;
    part.size[axis] = std::min(step, box.size[axis] - at);
    cut(part, most_elements, buckets);
  }
}

/// Describes the copy of a part between two arrays as planes. A plane is a series of contiguous
/// runs, evenly spaced in each array.
struct Planes {
  Planes(const Box& part, std::size_t element_bytes, const std::byte* from, const Box& from_frame,
         const Box& to_frame) {
    // This axis and those after it form one contiguous run in both arrays.
    int axis = part.axes - 1;
    std::size_t inner_bytes = element_bytes;
    while (axis > 0 && part.size[axis] == from_frame.size[axis] &&
           part.size[axis] == to_frame.size[axis]) {
      inner_bytes *= part.size[axis--];
    }
    outer_axes = std::max(axis - 1, 0);
    first = {from, inner_bytes * part.size[axis],
             axis == 0 ? 1 : static_cast<std::size_t>(part.size[axis - 1]),
             inner_bytes * from_frame.size[axis]};
    to_stride = inner_bytes * to_frame.size[axis];
  }

  kernels::Rows first;
  std::size_t to_stride = 0;
  int outer_axes = 0;  // Each index along the first `outer_axes` axes is another plane.
};

}  // namespace

Box Box::of(std::span<const std::int64_t> shape, int axis, IndexRange range) {
  Box box{.axes = std::max(static_cast<int>(shape.size()), 1)};
  std::ranges::copy(shape, box.size.begin());
  box.begin[axis] = range.begin;
  box.size[axis] = range.end - range.begin;
  return box;
}

std::size_t Box::count() const noexcept {
  std::size_t count = 1;
  for (int axis = 0; axis < axes; ++axis) count *= size[axis];
  return count;
}

std::size_t Box::first_of(const Box& part) const noexcept {
  std::size_t index = 0;
  for (int axis = 0; axis < axes; ++axis) {
    index = index * size[axis] + (part.begin[axis] - begin[axis]);
  }
  return index;
}

std::size_t Box::last_of(const Box& part) const noexcept {
  Box corner = part;
  for (int axis = 0; axis < axes; ++axis) corner.begin[axis] += part.size[axis] - 1;
  return first_of(corner);
}

std::optional<Box> intersect(const Box& a, const Box& b) noexcept {
  Box both{.axes = a.axes};
  for (int axis = 0; axis < a.axes; ++axis) {
    both.begin[axis] = std::max(a.begin[axis], b.begin[axis]);
    both.size[axis] =
        std::min(a.begin[axis] + a.size[axis], b.begin[axis] + b.size[axis]) - both.begin[axis];
    if (both.size[axis] <= 0) return std::nullopt;
  }
  return both;
}

std::vector<Box> cut_into_buckets(const Box& shard, int axis, std::size_t element_bytes) {
  if (shard.count() == 0) return {};
  std::size_t row_bytes = element_bytes;
  for (int inner = axis; inner < shard.axes; ++inner) row_bytes *= shard.size[inner];
  std::int64_t strips = axis == 0 ? 1 : most_strips;
  while (strips > 1 && (strips > shard.size[axis] || row_bytes / strips < least_strip_bytes)) {
    strips /= 2;
  }

  std::vector<Box> buckets;
  for (Rank strip = 0; strip < strips; ++strip) {
    const IndexRange range = split_evenly({shard.size[axis]}, strip, static_cast<int>(strips))[0];
    Box part = shard;
    part.begin[axis] += range.begin;
    part.size[axis] = range.end - range.begin;
    cut(part, transport::max_chunk_bytes / element_bytes, buckets);
  }
  std::ranges::sort(buckets, {}, &Box::begin);
  return buckets;
}

void copy_part(const Box& part, std::size_t element_bytes, const std::byte* from,
               const Box& from_frame, std::byte* to, const Box& to_frame) noexcept {
  const Planes planes(part, element_bytes, from, from_frame, to_frame);
  const kernels::Streamer streamer;
  const std::size_t first_from = from_frame.first_of(part);
  const std::size_t first_to = to_frame.first_of(part);
  Box at = part;
  for (int axis = 0; axis >= 0;) {
    kernels::Rows rows = planes.first;
    rows.first += (from_frame.first_of(at) - first_from) * element_bytes;
    streamer.spread(rows, to + (to_frame.first_of(at) - first_to) * element_bytes,
                    planes.to_stride);
    axis = planes.outer_axes - 1;
    for (; axis >= 0 && ++at.begin[axis] == part.begin[axis] + part.size[axis]; --axis) {
      at.begin[axis] = part.begin[axis];
    }
  }
}

std::uint64_t pack_part(const Box& part, std::size_t element_bytes, const std::byte* from,
                        const Box& frame, std::byte* to) noexcept {
  const std::size_t bytes = part.count() * element_bytes;
  const kernels::Rows rows = Planes(part, element_bytes, from, frame, part).first;
  if (rows.count * rows.bytes == bytes) return kernels::Streamer().pack(rows, to);
  copy_part(part, element_bytes, from, frame, to, part);
  return kernels::checksum_ahead(to, bytes);
}

}  // namespace regroup::sync
