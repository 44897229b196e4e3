#pragma once

#include <cstdint>

namespace doubles {

/// What one thread has asked of the doubles. doubles_counts() returns the calling thread's.
struct Counts {
  /// How often it has put work on the device and then asked whether work has finished. Polling on,
  /// for whatever stream or event, is part of the same wait.
  std::int64_t waits = 0;
  std::int64_t checksum_launches = 0;
  std::int64_t communicators = 0;
  /// How often it has begun a communicator after asking whether the previous one was ready.
  std::int64_t communicator_rounds = 0;
  std::int64_t bytes_through_host = 0;  ///< Copied between the host and the device.
  std::int64_t nccl_messages = 0;       ///< Calls of ncclSend and ncclRecv.
  std::int64_t nccl_launches = 0;
  std::int64_t high_priority_streams = 0;
  int max_ctas = 0;  ///< Of the last communicator that had a limit.
};

}  // namespace doubles
