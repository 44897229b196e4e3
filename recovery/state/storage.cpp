#include "recovery/state/storage.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "src/base/check.hpp"
#include "src/base/pages.hpp"

namespace regroup {

using protocol::Range;

namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20;

/// Where in its mapping an array begins. An update streams through several at the same index. If
/// all began on a huge page they would compete for the same cache sets, and AdamW would run at
/// little more than half its speed. So each lies another page and five cache lines in.
std::size_t next_lead(std::size_t bytes) {
  constexpr std::size_t leads = 11;
  thread_local std::size_t turn = 0;
  return bytes < huge_page ? 0 : (1 + turn++ % leads) * (4096 + 5 * 64);
}

}  // namespace

void copy(ConstBuffer from, Buffer to) {
  REGROUP_CHECK(from.bytes() == to.bytes());
  if (from.bytes() == 0) return;
  if (from.on_device() || to.on_device()) return device::copy(from, to);
  std::memcpy(to.data(), from.data(), from.bytes());
}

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

Storage Storage::allocate(std::size_t count, DataType type, std::optional<CudaStream> device) {
  const std::size_t bytes = count * size_of(type);
  if (device) {
    const std::shared_ptr<void> memory = count != 0 ? device::allocate(bytes, *device) : nullptr;
    return {memory, Buffer(memory.get(), count, type).on(*device)};
  }
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t lead = next_lead(bytes);
  const auto pages =
      std::make_shared<Mapping>(allocate_pages((lead + bytes + page - 1) / page * page));
#ifdef MADV_POPULATE_WRITE
  // It is about to be filled, and one call costs less than a fault for each small page.
  if (bytes < huge_page) ::madvise(pages->data(), pages->size(), MADV_POPULATE_WRITE);
#endif
  return {pages, Buffer(pages->data() + lead, count, type),
          PoisonGuard({pages->data(), pages->size()})};
}

void Storage::give_back(Buffer values) noexcept {
  const std::size_t lead = -addresses_of(values).begin % huge_page;
  if (values.bytes() < lead + huge_page) return;
  ::madvise(static_cast<std::byte*>(values.data()) + lead,
            (values.bytes() - lead) / huge_page * huge_page, MADV_DONTNEED);
}

Workspace::Workspace(ConstBuffer like, std::uint64_t length) {
  const std::size_t count = std::min<std::uint64_t>(like.count(), length);
  const std::size_t bytes = count * size_of(like.type());
  if (like.on_device()) {
    device_.emplace(bytes, like.stream());
    room_ = Buffer(device_->data(), count, like.type()).on(like.stream());
  } else {
    host_.resize(bytes);
    room_ = Buffer(host_.data(), count, like.type());
  }
}

}  // namespace regroup
