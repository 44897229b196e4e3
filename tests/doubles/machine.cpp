#include "tests/doubles/machine.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <vector>

#include "src/base/posix.hpp"
#include "src/device/verdicts.hpp"

namespace doubles {
namespace {

struct Tables {
  std::mutex mutex;  // Guards the tables.
  std::map<const std::byte*, std::size_t> allocations;
  std::map<const std::byte*, std::vector<std::byte>> pinned;
  std::vector<Stream*> streams;
};

Tables& tables() {
  static Tables& instance = *new Tables;  // Never destroyed: streams run until the process ends.
  return instance;
}

/// An allocation maps twice this size: inaccessible device addresses, and then the memory behind
/// them.
std::size_t span_of(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  return (bytes / page + 1) * page;
}

struct InjectedFault {
  std::string name;
  std::string rank;
  long launch = 0;
  unsigned value = 0;
};

std::vector<InjectedFault> read_faults() {
  const char* text = std::getenv("DOUBLES_ACTS");
  std::istringstream list(text == nullptr ? "" : text);
  std::vector<InjectedFault> all;
  for (std::string entry; list >> entry;) {
    std::ranges::replace(entry, ':', ' ');
    InjectedFault& fault = all.emplace_back();
    std::istringstream(entry) >> fault.name >> fault.rank >> fault.launch >> fault.value;
  }
  return all;
}

/// Whether this process is the first to fire the fault with that index.
bool claim(std::size_t index) {
  const std::string marker = "acted-" + std::to_string(index);
  return static_cast<bool>(
      regroup::Fd(::open(marker.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600)));
}

}  // namespace

void misuse(const std::string& what) {
  print_line("MISUSE: " + what);
  std::abort();
}

void print_line(const std::string& what) { std::fprintf(stderr, "double: %s\n", what.c_str()); }

std::byte* backing(const void* address, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(address);
  const std::lock_guard lock(tables().mutex);
  const auto after = tables().allocations.upper_bound(first);
  if (after == tables().allocations.begin()) return nullptr;
  const auto [start, size] = *std::prev(after);
  return first + bytes <= start + size ? const_cast<std::byte*>(first) + span_of(size) : nullptr;
}

void* allocate(std::size_t bytes) {
  if (bytes > std::size_t{4} << 30 || (is_memory_full && bytes > 65536)) return nullptr;
  const std::size_t span = span_of(bytes);
  void* const mapped = ::mmap(nullptr, 2 * span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* const start = static_cast<std::byte*>(mapped);
  ::mprotect(start + span, span, PROT_READ | PROT_WRITE);
  std::memset(start + span, 0xcd, bytes);
  const std::lock_guard lock(tables().mutex);
  tables().allocations[start] = bytes;
  return start;
}

void release(void* address) {
  const std::lock_guard lock(tables().mutex);
  const auto entry = tables().allocations.extract(static_cast<std::byte*>(address));
  if (entry.empty()) misuse("freed what is not an allocation");
  ::munmap(address, 2 * span_of(entry.mapped()));
}

void* allocate_pinned(std::size_t bytes) {
  std::vector<std::byte> memory(bytes, std::byte{0xcd});
  const std::byte* const start = memory.data();
  const std::lock_guard lock(tables().mutex);
  return (tables().pinned[start] = std::move(memory)).data();
}

bool is_pinned(const void* address) {
  const auto* first = static_cast<const std::byte*>(address);
  const std::lock_guard lock(tables().mutex);
  const auto after = tables().pinned.upper_bound(first);
  if (after == tables().pinned.begin()) return false;
  const auto& [start, memory] = *std::prev(after);
  return first < start + memory.size();
}

Stream::Stream() {
  regroup::start_thread("double-stream", [this] { run(); }).detach();
  const std::lock_guard lock(tables().mutex);
  tables().streams.push_back(this);
}

Stream& Stream::of(CUstream handle) {
  if (handle != nullptr) return *reinterpret_cast<Stream*>(handle);
  static Stream& default_stream = *new Stream;
  return default_stream;
}

void Stream::synchronize_all() {
  std::unique_lock lock(tables().mutex);
  const std::vector<Stream*> all = tables().streams;
  lock.unlock();
  for (Stream* stream : all) stream->synchronize();
}

std::uint64_t Stream::push(std::function<void()> work) {
  has_new_work = true;
  const std::lock_guard lock(mutex_);
  queue_.push_back(std::move(work));
  changed_.notify_all();
  return ++pushed_;
}

void Stream::wait_for(std::uint64_t position) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_reached(position); });
}

void Stream::run() {
  for (std::unique_lock lock(mutex_);; ++finished_, changed_.notify_all()) {
    changed_.wait(lock, [this] { return !queue_.empty(); });
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    if (sticky_error == CUDA_SUCCESS) work();
    work = nullptr;
    lock.lock();
  }
}

bool FaultInjector::launch() {
  static const std::vector<InjectedFault>& all = *new std::vector(read_faults());
  static std::atomic<long> launches = 0;
  const long now = ++launches;
  const char* rank = std::getenv("RANK");
  bool garbage = false;
  for (std::size_t i = 0; i < all.size(); ++i) {
    const InjectedFault& fault = all[i];
    if (fault.launch != now || rank == nullptr || fault.rank != rank || !claim(i)) continue;
    print_line("acts " + fault.name);
    if (fault.name == "sticky") {
      sticky_error = static_cast<CUresult>(fault.value);
    } else if (fault.name == "garbage") {
      garbage = true;
    } else if (fault.name == "hang_abort") {
      hang_abort = true;
    } else if (fault.name == "slow_abort") {
      abort_milliseconds = fault.value;
    } else if (fault.name == "bad_link") {
      has_bad_link = true;
    } else if (fault.name == "full") {
      is_memory_full = true;
    } else if (fault.name == "xid") {
      post_nvml_event(regroup::device::nvml_event::xid, fault.value);
    } else if (fault.name == "event") {
      post_nvml_event(fault.value, 0);
    } else if (fault.name == "advice") {
      advise(fault.value);
    } else {
      misuse("there is no act called " + fault.name);
    }
  }
  return garbage || has_bad_link;
}

}  // namespace doubles
