#pragma once

#include <deque>
#include <functional>

#include "recovery/job/session.hpp"
#include "recovery/state/transfer.hpp"

namespace regroup {

/// The part of a recovery that only a job on devices has: it gives the new generation its
/// communicators, and sends away a member whose device or links keep failing. Such a member leaves
/// as if it had been asked to, so it still hands its state over. For the training thread.
class DeviceRecovery {
 public:
  /// Moves the state, and waits until all participants have. `before_barrier` must run first.
  using Repair = std::function<void(const std::optional<DeviceRoute>& route,
                                    const std::function<void()>& before_barrier)>;

  DeviceRecovery(MemberRuntime& runtime, MemberSession& session)
      : runtime_(runtime), session_(session) {}

  /// Call it with the fault that has begun a recovery, before the member reports.
  void note_fault(const Fault& fault);

  /// Runs `repair`, and meanwhile rebuilds the communicators if the decision asks for that. If the
  /// new layout does not fit the device of a member that `holds_state`, the job saves and stops.
  void around_repair(const protocol::Decision& decision, bool holds_state, const Repair& repair);

  /// Rebuilds the communicators in a recovery that has no repair, because it loads its state.
  void before_reload(const protocol::Decision& decision);

 private:
  void repair_and_reconnect(const protocol::Decision& decision, const Repair& repair);
  void test_links(collective::Reconnector& reconnector);
  void give_up_device(std::string_view why);

  MemberRuntime& runtime_;
  MemberSession& session_;
  std::deque<std::int64_t> failed_at_;  // The steps of this device's recent faults.
};

}  // namespace regroup
