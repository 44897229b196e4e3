#pragma once

#include <vector>

#include "base/posix.hpp"

namespace regroup {

/// Keeps a worker's standard output and error writable when the launcher that reads them dies.
///
/// The worker holds the reading ends of the launcher's pipes too, so that no write fails. When the
/// launcher is gone it writes where the launcher did.
class WorkerOutput {
 public:
  explicit WorkerOutput(int launcher_pid);

  /// Once the launcher is gone, call it every so often. It never blocks.
  void take_over();

 private:
  struct Stream {
    int number;  ///< 1 or 2.
    Fd pipe;
    Fd target;
  };

  std::vector<Stream> streams_;
  bool has_taken_over_ = false;
};

}  // namespace regroup
