#pragma once

#include <cstdint>
#include <type_traits>

#include "regroup/buffer.hpp"

namespace regroup::kernels {

/// The type that elements of type T are computed in.
template <class T>
using Computed = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

/// Returns Kernel<T>::run<op>(args...), where T stores `type`. `Kernel` is a class and not a
/// lambda because compilers disagree on whether a lambda inherits its function's instruction set.
template <template <class> class Kernel, class... Args>
auto dispatch(DataType type, ReduceOp op, Args... args) {
  const auto as = [&]<class T>(std::type_identity<T> /*type*/) {
    switch (op) {
      case ReduceOp::prod: return Kernel<T>::template run<ReduceOp::prod>(args...);
      case ReduceOp::min: return Kernel<T>::template run<ReduceOp::min>(args...);
      case ReduceOp::max: return Kernel<T>::template run<ReduceOp::max>(args...);
      case ReduceOp::avg: return Kernel<T>::template run<ReduceOp::avg>(args...);
      case ReduceOp::sum: break;
    }
    return Kernel<T>::template run<ReduceOp::sum>(args...);
  };
  switch (type) {
    case DataType::float64: return as(std::type_identity<double>());
    case DataType::float16: return as(std::type_identity<Float16>());
    case DataType::bfloat16: return as(std::type_identity<BFloat16>());
    case DataType::int8: return as(std::type_identity<std::int8_t>());
    case DataType::uint8: return as(std::type_identity<std::uint8_t>());
    case DataType::int32: return as(std::type_identity<std::int32_t>());
    case DataType::int64: return as(std::type_identity<std::int64_t>());
    case DataType::float32: break;
  }
  return as(std::type_identity<float>());
}

}  // namespace regroup::kernels
