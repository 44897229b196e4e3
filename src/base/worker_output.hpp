#pragma once

#include <thread>
#include <vector>

#include "src/base/posix.hpp"

namespace regroup {

/// Keeps a worker's standard output and error writable when the launcher that reads them dies.
///
/// The worker holds the reading ends of the launcher's pipes too, so that no write fails. When the
/// launcher is gone it writes where the launcher did. That takes a thread of its own, as any other
/// may be blocked on a pipe that the launcher has left full.
class WorkerOutput {
 public:
  /// `line` is a socket to the launcher, which must outlive this. Throws std::system_error.
  WorkerOutput(int launcher_pid, const Fd& line);
  WorkerOutput(const WorkerOutput&) = delete;
  WorkerOutput& operator=(const WorkerOutput&) = delete;
  ~WorkerOutput();

 private:
  struct Stream {
    int number;  ///< 1 or 2.
    Fd pipe;
    Fd target;
  };

  void serve(int line);
  static void take_over(Stream& stream);
  static void relay(Stream& stream);

  std::vector<Stream> streams_;
  Fd stop_;
  std::thread thread_;
};

}  // namespace regroup
