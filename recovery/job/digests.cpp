#include "recovery/job/digests.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "src/base/checksum.hpp"
#include "src/device/device.hpp"

namespace regroup {
namespace {

/// Calls `visit` with consecutive parts of `values`, on the host.
void for_each_part(ConstBuffer values, const auto& visit) {
  constexpr std::size_t part_count = std::size_t{1} << 22;
  std::vector<std::byte> staging;
  for (std::size_t offset = 0; offset < values.count(); offset += part_count) {
    ConstBuffer part = values.slice(offset, std::min(part_count, values.count() - offset));
    if (!device::of(part).is_host_accessible()) {
      staging.resize(part.bytes());
      device::copy(part, staging);
      part = {staging.data(), part.count(), part.type()};
    }
    visit(part);
  }
}

/// Whether some element has all the bits of its `exponent` set, as infinities and NaNs do.
template <class Bits>
bool has_full(ConstBuffer values, Bits exponent) {
  const auto* bytes = static_cast<const std::byte*>(values.data());
  unsigned found = 0;
  for (std::size_t i = 0; i < values.count(); ++i) {
    Bits bits = 0;
    std::memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
    found |= static_cast<unsigned>((bits & exponent) == exponent);
  }
  return found != 0;
}

bool has_non_finite(ConstBuffer values) {
  switch (values.type()) {
    case DataType::float16: return has_full<std::uint16_t>(values, 0x7c00);
    case DataType::bfloat16: return has_full<std::uint16_t>(values, 0x7f80);
    case DataType::float32: return has_full<std::uint32_t>(values, 0x7f80'0000);
    case DataType::float64: return has_full<std::uint64_t>(values, 0x7ff0'0000'0000'0000);
    default: return false;
  }
}

}  // namespace

std::uint64_t digest(ConstBuffer values) {
  std::uint64_t whole = 0;
  for_each_part(values, [&](ConstBuffer part) {
    whole = chain_digests(whole, checksum(part.data(), part.bytes()));
  });
  return whole;
}

std::uint64_t linear_checksum(ConstBuffer values, std::uint64_t offset) {
  std::uint64_t sum = 0;
  for_each_part(values, [&](ConstBuffer part) {
    const auto* terms = static_cast<const std::uint64_t*>(part.data());
    for (std::size_t i = 0; i < part.count(); ++i) sum += terms[i] * (2 * offset++ + 1);
  });
  return sum;
}

bool is_finite(ConstBuffer values) {
  bool found = false;
  for_each_part(values, [&](ConstBuffer part) { found = found || has_non_finite(part); });
  return !found;
}

}  // namespace regroup
