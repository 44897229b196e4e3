#include "src/health/poison_guard.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <mutex>

#include "src/base/posix.hpp"

namespace regroup {

/// The record of one guard. Slots are reused and never freed, so that the handler can walk them
/// without a lock.
struct PoisonGuard::Slot {
  std::atomic<std::byte*> begin = nullptr;
  std::atomic<std::size_t> bytes = 0;
  /// The lost pages, counted from `begin`. The upper 32 bits hold the first, and the lower 32 bits
  /// hold one past the last. It is 0 if no page is lost.
  std::atomic<std::uint64_t> lost = 0;
  Slot* next = nullptr;
  Slot* next_free = nullptr;
};

namespace {

using Slot = PoisonGuard::Slot;

const auto page_bytes = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
std::atomic<Slot*> slots = nullptr;
std::mutex free_mutex;  // Guards `free_slots`, and the addition of a slot to `slots`.
Slot* free_slots = nullptr;
struct sigaction previous;

std::byte* round_down(void* address, std::size_t unit) {
  return static_cast<std::byte*>(address) - reinterpret_cast<std::uintptr_t>(address) % unit;
}

void note_loss(Slot& slot, std::uint64_t first, std::uint64_t end) {
  std::uint64_t known = slot.lost;
  const auto widened = [&] {
    return known == 0 ? first << 32 | end
                      : std::min(first, known >> 32) << 32 | std::max(end, known & 0xffffffff);
  };
  while (!slot.lost.compare_exchange_weak(known, widened())) continue;
}

bool replace_page(const siginfo_t& info) {
  const bool by_hardware = info.si_code == BUS_MCEERR_AR || info.si_code == BUS_MCEERR_AO;
  if (!by_hardware && info.si_code != BUS_ADRERR) return false;
  const std::size_t bytes =
      by_hardware ? std::max(page_bytes, std::size_t{1} << info.si_addr_lsb) : page_bytes;
  std::byte* page = round_down(info.si_addr, bytes);

  bool guarded = false;
  for (Slot* slot = slots; slot != nullptr; slot = slot->next) {
    std::byte* begin = slot->begin;
    if (begin == nullptr || page < begin || page + bytes > begin + slot->bytes) continue;
    note_loss(*slot, (page - begin) / page_bytes, (page + bytes - begin) / page_bytes);
    guarded = true;
  }
  return guarded && ::mmap(page, bytes, PROT_READ | PROT_WRITE,
                           MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const bool replaced = replace_page(*info);
  errno = saved_errno;
  if (replaced) return;
  if ((previous.sa_flags & SA_SIGINFO) != 0) {
    previous.sa_sigaction(signal, info, context);
  } else if (previous.sa_handler != SIG_DFL && previous.sa_handler != SIG_IGN) {
    previous.sa_handler(signal);
  } else if (previous.sa_handler == SIG_DFL || info->si_code > 0) {
    // SIG_IGN holds only for a signal that a process has sent. A faulting access would repeat.
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

void install_handler() {
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  ::sigaction(SIGBUS, &action, &previous);
}

}  // namespace

PoisonGuard::PoisonGuard(std::span<std::byte> memory) {
  if (memory.size() < page_bytes) return;
  std::byte* begin = round_down(memory.data() + page_bytes - 1, page_bytes);
  std::byte* end = round_down(memory.data() + memory.size(), page_bytes);

  const std::lock_guard lock(free_mutex);
  if (slots == nullptr) install_handler();
  if (free_slots == nullptr) slots = free_slots = new Slot{.next = slots};
  slot_.reset(std::exchange(free_slots, free_slots->next_free));
  slot_->lost = 0;
  slot_->bytes = end - begin;
  slot_->begin = begin;
}

void PoisonGuard::Release::operator()(Slot* slot) const noexcept {
  slot->begin = nullptr;
  const std::lock_guard lock(free_mutex);
  slot->next_free = std::exchange(free_slots, slot);
}

std::span<std::byte> PoisonGuard::take_lost() noexcept {
  if (!slot_ || slot_->lost.load() == 0) return {};
  const std::uint64_t lost = slot_->lost.exchange(0);
  return {slot_->begin + (lost >> 32) * page_bytes,
          slot_->begin + (lost & 0xffffffff) * page_bytes};
}

bool PoisonGuard::covers(const void* address) noexcept {
  for (const Slot* slot = slots; slot != nullptr; slot = slot->next) {
    const std::byte* begin = slot->begin;
    if (begin != nullptr && address >= begin && address < begin + slot->bytes) return true;
  }
  return false;
}

void PoisonGuard::poison(void* address) {
  // MADV_HWPOISON needs privileges and a kernel option. So this maps a page that lies past the end
  // of its file, which raises SIGBUS too.
  const Fd empty(::memfd_create("regroup-poison", MFD_CLOEXEC));
  if (!empty || ::mmap(round_down(address, page_bytes), page_bytes, PROT_READ | PROT_WRITE,
                       MAP_FIXED | MAP_SHARED, empty.get(), 0) == MAP_FAILED) {
    throw_errno("cannot poison a page");
  }
}

}  // namespace regroup
