#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>

#include "regroup/group.hpp"

namespace regroup::device {

/// NCCL has failed, or the communicator has been aborted. The communicator cannot be used again.
class NcclError : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    link,     ///< A connection failed. A new communicator may work.
    device,   ///< A CUDA call failed inside NCCL.
    refusal,  ///< NCCL rejects the call and would do so again, as for two ranks on one device.
  };

  NcclError(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

/// Owns one non-blocking NCCL communicator. Any thread may call it, and no call waits for a peer.
///
/// An abort frees NCCL's handle, so no other thread may be inside NCCL with that handle then, not
/// even to poll. Every use of the handle therefore holds a mutex, and abort() takes the handle away
/// under that mutex.
class Communicator {
 public:
  using Id = std::array<char, 128>;

  /// Throws UsageError unless NCCL and a device can be used.
  static void load();

  /// NCCL's version, as in 22809. Throws UsageError if there is no NCCL. It needs no device.
  static int version();

  /// Returns an id that serves one communicator, and only while this process lives.
  static Id fresh_id();

  /// Aborts `all` together. Aborted one by one, a communicator could hang behind the kernel of
  /// another. Aborted kernels end as if they had succeeded. This call may never return.
  static void abort(std::span<const std::shared_ptr<Communicator>> all);

  /// Starts to connect to the other ranks with the same `id`. Poll ready() for the result.
  void connect(const Id& id, int size, Rank rank, const DeviceTuning& tuning = {});

  /// Issues `calls` as one launch; they may run in any order. Each is an even all_reduce, reduce,
  /// broadcast, all_gather or reduce_scatter, or a send or recv. Call it only when ready().
  void issue(std::span<const detail::Operation> calls, CudaStream stream);

  /// Whether the communicator has connected, and all issued calls have reached their stream. Throws
  /// NcclError.
  bool ready();

  /// Whether ready() has ever been true.
  bool is_connected() const noexcept { return connected_; }

  /// Whether some issued call may not have reached its stream yet. abort() makes this false before
  /// the part of the abort that can hang.
  bool is_launching() const noexcept { return launching_; }

 private:
  std::unique_lock<std::mutex> lock_unless_aborted();

  std::mutex mutex_;  // Guards `handle_`, every NCCL call with it, and `aborted_`.
  void* handle_ = nullptr;
  bool aborted_ = false;
  std::atomic<bool> connected_ = false;
  std::atomic<bool> launching_ = false;
};

}  // namespace regroup::device
