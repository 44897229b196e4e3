#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "regroup/group.hpp"
#include "src/collective/signature.hpp"

namespace regroup::collective {

/// Detects that ranks have issued different device operations, which NCCL does not: it hangs, or
/// gives garbage. Each rank sends the signature of what it has issued to a peer over the group's
/// side channel, and compares the signatures that it receives with its own. No operation waits for
/// that; only DeviceEngine::drain() does, before a vote. Any thread.
class MismatchChecker {
 public:
  /// One signature to send to `peer`, or to expect from it.
  struct Check {
    std::shared_ptr<detail::GroupState> channel;  ///< The group's side channel.
    Rank peer = 0;
    bool outgoing = false;  ///< Whether `signature` is to be sent, or else expected.
    Signature signature;
  };

  /// Only queues `check` for advance(), so that the launching thread pays for no message.
  void add(Check check);

  /// Sends, receives and compares what it can without blocking. Returns whether all checks have
  /// finished. Throws MismatchError, and whatever a host operation throws.
  bool advance();

  bool idle() const;

  /// Forgets all checks. The host engine must have been halted, or dropping them would be a fault.
  void clear();

 private:
  struct Started {
    Check check;
    Signature received = {};
    Work work = {};
  };

  static void start(Started& started);
  static bool try_finish(Started& started);

  mutable std::mutex queued_mutex_;  // Guards `queued_`.
  std::vector<Check> queued_;
  /// Guards `started_`. It is taken before `queued_mutex_`, and before the engine's lock.
  mutable std::mutex started_mutex_;
  std::list<Started> started_;
};

}  // namespace regroup::collective
