#include "adapters/weight_sync/weights.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "src/base/check.hpp"
#include "src/base/log.hpp"

namespace regroup {

std::vector<IndexRange> split_evenly(const std::vector<std::int64_t>& sections, Rank rank,
                                     int ranks) {
  require(rank >= 0 && rank < ranks, "there is no rank {} among {}", rank, ranks);
  std::vector<IndexRange> ranges;
  std::int64_t start = 0;
  for (const std::int64_t size : sections) {
    require(size >= 0 && size <= sync::max_elements - start,
            "a section has the size {}; none may be negative, and their sum is at most 2^40", size);
    const auto edge = [&](std::int64_t at) {
      return start + at * (size / ranks) + std::min(at, size % ranks);
    };
    ranges.push_back({edge(rank), edge(rank + 1)});
    start += size;
  }
  return ranges;
}

namespace sync {
namespace {

std::int64_t total_length(std::span<const IndexRange> ranges) {
  std::int64_t length = 0;
  for (const IndexRange& range : ranges) length += range.end - range.begin;
  return length;
}

std::optional<std::string> complete(Weight& weight) {
  if (weight.name.empty() || weight.name.size() > max_name_bytes) {
    return fmt::format("a name has 1 to {} bytes", max_name_bytes);
  }
  if (weight.chunk < 0 || weight.chunk >= max_chunks) {
    return fmt::format("its chunk is {}, not 0 to {}", weight.chunk, max_chunks - 1);
  }
  if (auto flaw = flaw_in(weight.shape, weight.axis, weight.ranges)) return flaw;
  if (weight.ranges.empty()) weight.ranges = {{0, length_of(weight.shape, weight.axis)}};
  if (const std::size_t count = frame_of(weight, 0).count(); count != weight.data.count()) {
    return fmt::format("its part of {} has {} elements, but its buffer has {}",
                       describe(weight.data.type(), weight.shape), count, weight.data.count());
  }
  if (weight.data.data() == nullptr && weight.data.count() != 0) return "its buffer is null";
  return std::nullopt;
}

}  // namespace

void Problems::add(std::string_view kind, std::string_view name, std::string_view detail) {
  lines_ += fmt::format("\n  {}: {}: {}", kind, log::printable(name.substr(0, max_name_bytes)),
                        log::printable(detail));
  ++count_;
}

void Problems::raise(std::string_view headline) const {
  require(count_ == 0, "{} ({} problem{}):{}", headline, count_, count_ == 1 ? "" : "s", lines_);
}

std::string describe(DataType type, std::span<const std::int64_t> shape) {
  return fmt::format("{}[{}]", to_string(type), fmt::join(shape, ", "));
}

std::int64_t length_of(std::span<const std::int64_t> shape, int axis) {
  return shape.empty() ? 1 : shape[axis];
}

std::optional<std::string> flaw_in(std::span<const std::int64_t> shape, int axis,
                                   std::span<const IndexRange> ranges) {
  if (shape.size() > max_axes) return fmt::format("it has more than {} axes", max_axes);
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) return "its shape has a negative size";
    if (size > max_elements / count) return "it has more than 2^40 elements";
    count *= std::max<std::int64_t>(size, 1);
  }
  if (axis < 0 || axis >= std::max<int>(static_cast<int>(shape.size()), 1)) {
    return fmt::format("it has no axis {}", axis);
  }
  if (ranges.size() > max_ranges) return fmt::format("it has more than {} ranges", max_ranges);
  for (const auto& [begin, end] : ranges) {
    if (begin < 0 || begin > end || end > length_of(shape, axis)) {
      return fmt::format("{}:{} is not within axis {}, which is {} long", begin, end, axis,
                         length_of(shape, axis));
    }
  }
  return std::nullopt;
}

std::vector<Weight> checked(std::vector<Weight> weights) {
  require(weights.size() <= max_weights, "a rank can sync at most {} weights, not {}", max_weights,
          weights.size());
  Problems problems;
  for (Weight& weight : weights) {
    if (const auto flaw = complete(weight)) problems.add("invalid", weight.name, *flaw);
  }
  problems.raise("these weights cannot be synced");
  return weights;
}

void rebind(std::vector<Weight>& weights, std::span<const Buffer> data) {
  require(data.size() == weights.size(), "there are {} weights, but {} buffers", weights.size(),
          data.size());
  Problems problems;
  for (std::size_t i = 0; i < data.size(); ++i) {
    const Buffer& old = weights[i].data;
    if (data[i].type() != old.type() || data[i].count() != old.count()) {
      problems.add("misshapen", weights[i].name,
                   fmt::format("it had {} {}, and now has {} {}", old.count(),
                               to_string(old.type()), data[i].count(), to_string(data[i].type())));
    } else if (data[i].data() == nullptr && data[i].count() != 0) {
      problems.add("invalid", weights[i].name, "its buffer is null");
    }
  }
  problems.raise("these weights have changed");
  for (std::size_t i = 0; i < data.size(); ++i) weights[i].data = data[i];
}

Box frame_of(const Weight& weight, std::size_t range) {
  const std::span ranges(weight.ranges);
  const std::int64_t begin = ranges[range].begin - total_length(ranges.first(range));
  return Box::of(weight.shape, weight.axis, {begin, begin + total_length(ranges)});
}

}  // namespace sync
}  // namespace regroup
