#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string_view>
#include <type_traits>

#include "regroup/export.h"

namespace regroup {

enum class DataType : std::uint8_t {
  float32,
  float64,
  float16,
  bfloat16,
  int8,
  uint8,
  int32,
  int64
};

/// `avg` is the sum divided by the group's current size; integers round toward zero.
/// Integer sums and products wrap. `min` and `max` return NaN if any term is NaN.
enum class ReduceOp : std::uint8_t { sum, prod, min, max, avg };

/// Storage for an IEEE 754 half. Converting from float rounds to nearest, ties to even.
struct REGROUP_API Float16 {
  Float16() = default;
  explicit Float16(float value) noexcept;
  explicit operator float() const noexcept;
  std::uint16_t bits;
};

/// Storage for the upper half of a float. Converting from float rounds to nearest, ties to even.
struct REGROUP_API BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) noexcept;
  explicit operator float() const noexcept;
  std::uint16_t bits;
};

constexpr std::size_t size_of(DataType type) noexcept {
  switch (type) {
    case DataType::int8:
    case DataType::uint8: return 1;
    case DataType::float16:
    case DataType::bfloat16: return 2;
    case DataType::float32:
    case DataType::int32: return 4;
    case DataType::float64:
    case DataType::int64: return 8;
  }
  return 0;
}

REGROUP_API std::string_view to_string(DataType type) noexcept;
REGROUP_API std::string_view to_string(ReduceOp op) noexcept;

namespace detail {
// clang-format off
constexpr DataType type_of(const float*) { return DataType::float32; }
constexpr DataType type_of(const double*) { return DataType::float64; }
constexpr DataType type_of(const Float16*) { return DataType::float16; }
constexpr DataType type_of(const BFloat16*) { return DataType::bfloat16; }
constexpr DataType type_of(const std::int8_t*) { return DataType::int8; }
constexpr DataType type_of(const std::uint8_t*) { return DataType::uint8; }
constexpr DataType type_of(const std::byte*) { return DataType::uint8; }
constexpr DataType type_of(const char*) { return DataType::uint8; }
constexpr DataType type_of(const std::int32_t*) { return DataType::int32; }
constexpr DataType type_of(const std::int64_t*) { return DataType::int64; }
// clang-format on
}  // namespace detail

/// A cudaStream_t of the member's device. Null is the default stream. cudaStreamPerThread is not
/// allowed.
struct CudaStream {
  void* handle = nullptr;

  bool operator==(const CudaStream&) const = default;
};

/// A typed view of memory that the caller owns: `Buffer` if Regroup may write it, else
/// `ConstBuffer`. Vectors, arrays and spans convert to one. It is host memory unless on() says
/// otherwise.
template <class Void>
class BasicBuffer {
 public:
  BasicBuffer() = default;
  BasicBuffer(Void* data, std::size_t count, DataType type) noexcept
      : data_(data), count_(count), type_(type) {}

  template <class T>
  requires std::convertible_to<T*, Void*> BasicBuffer(T* data, std::size_t count)
  noexcept : BasicBuffer(data, count, detail::type_of(data)) {}

  template <class Range>
  requires requires(Range& range) {
    { std::data(range) } -> std::convertible_to<Void*>;
    detail::type_of(std::data(range));
  }
  BasicBuffer(Range&& range) noexcept  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicBuffer(std::data(range), std::size(range)) {}

  template <class Other>
  requires(std::is_const_v<Void> && !std::is_const_v<Other>) BasicBuffer(BasicBuffer<Other> other)
  noexcept : BasicBuffer(other.data(), other.count(), other.type()) {
    if (other.on_device()) *this = on(other.stream());
  }

  Void* data() const noexcept { return data_; }
  std::size_t count() const noexcept { return count_; }
  DataType type() const noexcept { return type_; }
  std::size_t bytes() const noexcept { return count_ * size_of(type_); }

  bool on_device() const noexcept { return on_device_; }
  CudaStream stream() const noexcept { return stream_; }

  /// Returns a view of the same addresses, marked as device memory that Regroup uses in the order
  /// of `stream`. Nothing is copied.
  BasicBuffer on(CudaStream stream) const noexcept {
    BasicBuffer device = *this;
    device.on_device_ = true;
    device.stream_ = stream;
    return device;
  }

  /// `count` elements from `offset` on. The range must lie inside this buffer.
  BasicBuffer slice(std::size_t offset, std::size_t count) const noexcept {
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    BasicBuffer part = *this;
    part.data_ = static_cast<Byte*>(data_) + offset * size_of(type_);
    part.count_ = count;
    return part;
  }

 private:
  Void* data_ = nullptr;
  std::size_t count_ = 0;
  DataType type_ = DataType::uint8;
  bool on_device_ = false;
  CudaStream stream_;
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

}  // namespace regroup
