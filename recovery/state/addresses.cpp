#include "recovery/state/addresses.hpp"

#include "src/device/device.hpp"

namespace regroup {

using protocol::Range;

Range addresses_of(ConstBuffer memory) noexcept {
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  return {address, address + memory.bytes()};
}

Range elements_in(ConstBuffer values, std::uint64_t first, ConstBuffer memory) noexcept {
  const Range own = addresses_of(values);
  const Range hit = protocol::overlap(own, addresses_of(memory));
  if (hit.empty()) return {};
  const std::size_t size = size_of(values.type());
  return {first + (hit.begin - own.begin) / size, first + (hit.end - own.begin + size - 1) / size};
}

PoisonGuard guard_for(Buffer memory) {
  if (memory.data() == nullptr || !device::of(memory).is_host_accessible()) return {};
  return PoisonGuard({static_cast<std::byte*>(memory.data()), memory.bytes()});
}

}  // namespace regroup
