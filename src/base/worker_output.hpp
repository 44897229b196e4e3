#pragma once

#include <thread>
#include <vector>

#include "src/base/posix.hpp"

namespace regroup {

/// Keeps a worker's standard output and error writable if the launcher that reads them dies.
///
/// The worker opens the reading ends of the launcher's pipes too, so that a write never fails with
/// SIGPIPE. Once the launcher is gone, the worker writes directly to where the launcher wrote. A
/// thread of its own, "regroup-output", makes that switch, because any other thread may be blocked
/// on a pipe that the launcher left full.
class WorkerOutput {
 public:
  /// `launcher_socket` closes when the launcher dies, and must outlive this object. Throws
  /// std::system_error.
  WorkerOutput(int launcher_pid, const Fd& launcher_socket);
  WorkerOutput(const WorkerOutput&) = delete;
  WorkerOutput& operator=(const WorkerOutput&) = delete;
  ~WorkerOutput();

 private:
  struct Output {
    int number;  ///< 1 or 2.
    Fd pipe;     ///< The reading end of the pipe to the launcher.
    Fd target;   ///< The launcher's own descriptor of that number, opened again.
  };

  void serve(int launcher_socket);
  static void redirect(Output& output);
  static void relay(Output& output);

  std::vector<Output> outputs_;
  Fd stop_;
  std::thread thread_;
};

}  // namespace regroup
