#include "recovery/optimizer/parameter_layout.hpp"

#include <utility>

namespace regroup::optimizer {

std::size_t ParameterLayout::add(Parameter parameter) {
  const Range range{count(), count() + parameter.values.count()};
  if (!range.empty()) {
    location_ = device::location_of(parameter.values);
    has_gradients_ = parameter.gradient.count() != 0;
  }
  slots_.push_back({std::move(parameter), range});
  return slots_.size() - 1;
}

std::vector<TensorInfo> ParameterLayout::contents() const {
  std::vector<TensorInfo> contents;
  contents.reserve(slots_.size());
  for (const auto& [parameter, range] : slots_) {
    contents.push_back({parameter.name, range.begin, parameter.shape});
    if (parameter.shape.empty()) contents.back().shape = {range.size()};
  }
  return contents;
}

void ParameterLayout::read(std::size_t offset, Buffer values) const {
  const Range range{offset, offset + values.count()};
  for_each_in(range, [&](const Slot& slot, Range part) {
    device().convert(slot.values(part), part_of(values, range, part));
  });
}

void ParameterLayout::write(std::size_t offset, ConstBuffer values) const {
  const Range range{offset, offset + values.count()};
  for_each_in(range, [&](const Slot& slot, Range part) {
    device().convert(part_of(values, range, part), slot.values(part));
  });
}

}  // namespace regroup::optimizer
