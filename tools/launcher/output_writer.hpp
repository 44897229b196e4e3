#pragma once

#include <memory>
#include <string>
#include <thread>

namespace regroup::tools {

/// Queues text for the launcher's standard output and error, which the thread "regroup-output"
/// writes. This process's log goes through the queue too. So a stalled reader, such as a pager,
/// blocks neither the launcher nor the workers.
class OutputWriter {
 public:
  /// Once this much text waits for the reader, further text is dropped, and a line says so.
  static constexpr std::size_t max_waiting_bytes = std::size_t{64} << 20;

  OutputWriter();
  OutputWriter(const OutputWriter&) = delete;
  OutputWriter& operator=(const OutputWriter&) = delete;

  /// Waits until the queue is written, but gives up if the reader takes nothing for a minute.
  ~OutputWriter();

  /// `target` is STDOUT_FILENO or STDERR_FILENO. Any thread.
  void write(int target, std::string text) const;

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
  std::thread thread_;
};

}  // namespace regroup::tools
