#include "regroup/buffer.hpp"

#include <bit>
#include <cmath>

namespace regroup {

Float16::Float16(float value) noexcept {
  const auto raw = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = raw & 0x7fffffff;
  std::uint32_t half = 0;
  if (magnitude > 0x7f800000) {
    half = 0x7e00;
  } else if (magnitude >= 0x477ff000) {  // 65520, the first value that rounds to infinity
    half = 0x7c00;
    // The result is subnormal. Adding 0.5 makes the hardware round to a half's last place.
  } else if (magnitude < 0x38800000) {
    half = std::bit_cast<std::uint32_t>(std::fabs(value) + 0.5F) - 0x3f000000;
  } else {
    half = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  }
  bits = static_cast<std::uint16_t>(((raw >> 16) & 0x8000) | half);
}

Float16::operator float() const noexcept {
  const std::uint32_t magnitude = bits & 0x7fffU;
  const float value = magnitude >= 0x7c00 ? std::bit_cast<float>(0x7f800000 | (magnitude << 13))
                      : magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F
                                          : std::bit_cast<float>((magnitude << 13) + 0x38000000);
  return (bits & 0x8000) != 0 ? -value : value;
}

BFloat16::BFloat16(float value) noexcept {
  const auto raw = std::bit_cast<std::uint32_t>(value);
  bits = std::isnan(value) ? 0x7fc0
                           : static_cast<std::uint16_t>((raw + 0x7fff + ((raw >> 16) & 1)) >> 16);
}

BFloat16::operator float() const noexcept {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
}

std::string_view to_string(DataType type) noexcept {
  switch (type) {
    case DataType::float32: return "float32";
    case DataType::float64: return "float64";
    case DataType::float16: return "float16";
    case DataType::bfloat16: return "bfloat16";
    case DataType::int8: return "int8";
    case DataType::uint8: return "uint8";
    case DataType::int32: return "int32";
    case DataType::int64: return "int64";
  }
  return "unknown";
}

std::string_view to_string(ReduceOp op) noexcept {
  switch (op) {
    case ReduceOp::sum: return "sum";
    case ReduceOp::prod: return "prod";
    case ReduceOp::min: return "min";
    case ReduceOp::max: return "max";
    case ReduceOp::avg: return "avg";
  }
  return "unknown";
}

}  // namespace regroup
