#pragma once

// The passes over memory that exist for the host and for the device. The first buffer picks which.

#include <cstring>
#include <span>

#include "src/device/kernels.hpp"
#include "src/kernels/optimizer.hpp"

namespace regroup::optimizer::passes {

inline void zero(Buffer values) {
  if (values.on_device()) return device::zero(values);
  std::memset(values.data(), 0, values.bytes());
}

inline void convert(ConstBuffer from, Buffer to) {
  from.on_device() ? device::convert(from, to) : kernels::convert(from, to);
}

inline void accumulate(ConstBuffer terms, float* sums, kernels::Term term) {
  terms.on_device() ? device::accumulate(terms, sums, term)
                    : kernels::accumulate(terms, sums, term);
}

inline void add_squares(std::span<const device::Squared> parts) {
  if (!parts.empty() && parts.front().values.on_device()) return device::add_squares(parts);
  for (const auto& [values, offset, sum] : parts) kernels::add_squares(values, offset, *sum);
}

inline void adamw(const kernels::AdamWFactors& factors, ConstBuffer gradients,
                  kernels::AdamWArrays state, Buffer parameters) {
  gradients.on_device() ? device::adamw(factors, gradients, state, parameters)
                        : kernels::adamw(factors, gradients, state, parameters);
}

}  // namespace regroup::optimizer::passes
