#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "regroup/group.hpp"
#include "src/collective/signature.hpp"

namespace regroup::collective {

/// NCCL does not check that ranks agree on an operation: it hangs, or gives garbage. So each rank
/// tells a neighbour over the host path what it has issued, and compares what it hears with what it
/// has issued itself. Nobody waits for that until a vote. Any thread.
class MismatchChecker {
 public:
  struct Check {
    std::shared_ptr<detail::GroupState> channel;  ///< The group's shadow.
    Rank peer = 0;
    bool outgoing = false;  ///< To be told to the peer, or else to be heard from it.
    Signature signature;
  };

  /// Only takes note, so that the caller's thread pays for no message.
  void add(Check check);

  /// Sends, receives and compares what it can. Returns whether all claims are settled. Throws
  /// Disagreement, and what a host operation does.
  bool advance();

  bool idle() const;

  /// Forgets everything. The host path must have been halted.
  void clear();

 private:
  struct Started {
    Check check;
    Signature received = {};
    Work work = {};
  };

  static void start(Started& started);
  static bool try_finish(Started& started);

  mutable std::mutex queued_mutex_;
  std::vector<Check> queued_;
  mutable std::mutex started_mutex_;  // Taken first.
  std::list<Started> started_;
};

}  // namespace regroup::collective
