#include "recovery/optimizer/layout.hpp"

#include <utility>

#include "recovery/optimizer/passes.hpp"

namespace regroup::optimizer {

std::vector<std::size_t> owned_counts(Range range, std::span<const Shard> shards) {
  std::vector<std::size_t> counts;
  counts.reserve(shards.size());
  for (const Shard& shard : shards) counts.push_back(range.clipped_to(range_of(shard)).count);
  return counts;
}

std::size_t Layout::add(Parameter parameter) {
  const Range range{count(), parameter.values.count()};
  if (range.count != 0) {
    stream_ = stream_of(parameter.values);
    has_gradients_ = parameter.gradient.count() != 0;
  }
  slots_.push_back({std::move(parameter), range});
  return slots_.size() - 1;
}

std::vector<TensorInfo> Layout::contents() const {
  std::vector<TensorInfo> contents;
  contents.reserve(slots_.size());
  for (const auto& [parameter, range] : slots_) {
    contents.push_back({parameter.name, range.offset, parameter.shape});
    if (parameter.shape.empty()) contents.back().shape = {range.count};
  }
  return contents;
}

void Layout::read(Range range, Buffer values) const {
  for_each_in(range, [&](const Slot& slot, Range part) {
    passes::convert(slot.values(part), part_of(values, range, part));
  });
}

void Layout::write(Range range, ConstBuffer values) const {
  for_each_in(range, [&](const Slot& slot, Range part) {
    passes::convert(part_of(values, range, part), slot.values(part));
  });
}

}  // namespace regroup::optimizer
