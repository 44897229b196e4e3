#pragma once

#include <memory>
#include <string>
#include <thread>

namespace regroup::tools {

/// The launcher's standard output and error. While it lives, a thread of its own writes to them,
/// also what this process logs. So a reader that has stalled, as a pager does, holds up nobody.
class OutputWriter {
 public:
  /// Past this much that waits for a reader, further text is dropped, and a line says so.
  static constexpr std::size_t max_waiting_bytes = std::size_t{64} << 20;

  OutputWriter();
  OutputWriter(const OutputWriter&) = delete;
  OutputWriter& operator=(const OutputWriter&) = delete;

  /// Waits for the rest to be written, unless nothing is read for a minute.
  ~OutputWriter();

  /// `target` is STDOUT_FILENO or STDERR_FILENO. Any thread.
  void write(int target, std::string text) const;

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
  std::thread thread_;
};

}  // namespace regroup::tools
