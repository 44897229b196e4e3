#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "src/base/stall.hpp"
#include "src/collective/nccl/device_group.hpp"

namespace regroup::collective {

/// Gives each of a member's device operations a sequence number and an entry in the flight ring,
/// and keeps the unfinished ones. NCCL reports nothing of the kind, so after a timeout this is the
/// only account of which operation the device is blocked in. Any thread.
class LaunchLog {
 public:
  /// `flight` may be null.
  explicit LaunchLog(std::shared_ptr<trace::FlightRecorder> flight) : flight_(std::move(flight)) {}

  /// Calls DeviceGroup::launch(), and records the operations and whether they were enqueued.
  std::shared_ptr<Launch> launch(std::shared_ptr<DeviceGroup> group,
                                 std::span<const Operation> operations, DeviceGroup::Manner manner);

  /// Forgets every launch and restarts the numbering, for a new generation. May block in CUDA.
  void clear();

  /// Describes the oldest unfinished launch as a wait. Launches behind it on the same CUDA stream
  /// are counted as not begun. If `program_continued` (see StallTracker), the wait counts as
  /// blocking only if there are such launches. `fabric` turns roster indices into member ids.
  Stall stall(bool program_continued, const transport::Fabric& fabric) const;

 private:
  /// One operation of a launch.
  struct Call {
    Stall::Channel channel;
    std::uint64_t sequence = 0;
    Signature signature;
    Kind kind = Kind::barrier;
    trace::FlightRecorder::RecordId record = {};
  };

  struct Entry {
    std::shared_ptr<const DeviceGroup> group;
    std::vector<Call> calls;
    std::shared_ptr<Launch> launch;
  };

  std::vector<Call> number(const detail::GroupState& group, std::span<const Operation> operations);
  void end(std::span<const Call> calls, trace::FlightRecorder::Outcome outcome) const;

  const std::shared_ptr<trace::FlightRecorder> flight_;
  /// Guards the members below. The heartbeat thread takes it, so nothing may block under it.
  mutable std::mutex mutex_;
  std::map<Stall::Channel, std::uint64_t> counts_;  // How many operations each channel has had.
  std::deque<Entry> entries_;                       // Oldest first.
};

}  // namespace regroup::collective
