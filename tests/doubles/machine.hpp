#pragma once

// What the test doubles of the CUDA driver, NCCL and NVML share. The three are one library under
// three file names. Tests on the doubles show that Regroup keeps the rules that we have read in
// those libraries' manuals and source. They do not show that a real GPU follows the same rules.

#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "tests/doubles/counts.hpp"

namespace doubles {

/// Ends the process, for what would be undefined behaviour with the real libraries.
[[noreturn]] void misuse(const std::string& what);

/// Prints a line for a test to find.
void print_line(const std::string& what);

/// Once set, every CUDA call returns it and no stream runs any more.
inline std::atomic<CUresult> sticky_error = CUDA_SUCCESS;

inline thread_local Counts counts;

/// For Counts::waits: whether this thread has put work on a stream since it last waited.
inline thread_local bool has_new_work = false;

/// While set, allocations of more than 64 KiB fail.
inline std::atomic<bool> is_memory_full = false;

/// The host cannot access a device address, so a stray access crashes. This returns the real memory
/// behind such an address, or null if the range is not inside one allocation.
std::byte* backing(const void* address, std::size_t bytes);

/// Like backing(), for work on a stream: an address that is not the device's ends the process.
template <class T>
T* device_memory(T* address, std::size_t bytes) {
  if (bytes == 0) return address;
  void* const memory = backing(address, bytes);
  if (memory == nullptr) misuse("the device touched memory that is not its own");
  return static_cast<T*>(memory);
}

void* allocate(std::size_t bytes);
void release(void* address);

/// Pinned memory is the host's, but kernels may access it, and copies of it do not wait.
void* allocate_pinned(std::size_t bytes);
bool is_pinned(const void* address);

/// A CUDA stream, which runs its work in order on a thread of its own. Any thread may call it. It
/// lives as long as the process.
class Stream {
 public:
  static constexpr std::uint64_t depth = 1024;

  Stream();

  static Stream& of(CUstream handle);
  static void synchronize_all();

  /// Returns the position to ask has_reached() for.
  std::uint64_t push(std::function<void()> work);
  std::uint64_t end() const { return pushed_; }
  bool has_reached(std::uint64_t position) const { return finished_ >= position; }
  /// Whether a launch would block. Like the driver, a stream queues only `depth` pieces of work.
  bool is_full() const { return !has_reached(std::max(end(), depth) - depth); }
  void synchronize() { wait_for(end()); }
  void wait_for(std::uint64_t position);

 private:
  void run();

  std::mutex mutex_;  // Guards `queue_`, and changes of the two counters.
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::atomic<std::uint64_t> pushed_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
};

/// Injects the faults that DOUBLES_ACTS lists, as NAME:RANK:LAUNCH[:VALUE] with spaces between
/// them. A fault fires when the process that started as RANK makes its NCCL launch number LAUNCH.
/// It fires only once, even across restarts: a file in the working directory records it.
///
///     sticky       every CUDA call fails with error VALUE
///     garbage      the launch fails here, but only after a peer has finished it, with garbage
///     hang_abort   the next abort never returns, nor does the kernel that it was to end
///     slow_abort   the next abort takes VALUE milliseconds
///     bad_link     from now on, every launch of this process gives garbage
///     full         from now on, is_memory_full
///     xid          NVML reports Xid VALUE
///     event        NVML reports an event of type VALUE
///     advice       NVML's recovery action becomes VALUE
struct FaultInjector {
  std::atomic<bool> hang_abort = false;
  std::atomic<unsigned> abort_milliseconds = 0;
  std::atomic<bool> has_bad_link = false;

  /// Counts a launch, and fires the faults that are due. Returns whether the launch must give
  /// garbage.
  bool launch();
};
inline FaultInjector injector;

void post_nvml_event(std::uint64_t type, std::uint64_t data);
void advise(unsigned recovery_action);

}  // namespace doubles
