#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "src/collective/group_state.hpp"
#include "src/collective/nccl/device_engine.hpp"
#include "src/collective/nccl/device_launcher.hpp"

namespace regroup::collective {

/// One group's NCCL communicators, for one generation. They are built on first use. Any thread:
/// concurrent launches take turns.
class DeviceGroup {
 public:
  /// `side_channel` is a host group with the same ranks. It carries the ids of new communicators,
  /// and the signatures that the MismatchChecker compares.
  DeviceGroup(std::shared_ptr<DeviceEngine> engine, std::string name,
              std::shared_ptr<detail::GroupState> side_channel);

  const std::string& name() const noexcept { return name_; }

  /// Its ranks are the group's. They never change, so reading them needs no lock.
  const detail::GroupState& side_channel() const noexcept { return *side_channel_; }

  /// Puts validated operations on `stream`, and returns when they are there. Collectives must come
  /// before messages, and a send to this rank itself must have its output. If it throws UsageError,
  /// nothing was sent. After StepAborted or Terminated, the stream may hold some of the operations.
  std::shared_ptr<Launch> launch(std::span<const Operation> operations, CudaStream stream);

  void set_timeout(Duration timeout) noexcept { side_channel_->timeout = timeout; }

 private:
  void launch_collectives(std::span<const Operation> operations, CudaStream stream);
  void launch_messages(std::span<const Operation> operations, CudaStream stream);
  void issue(device::Communicator& communicator, std::span<const Operation> calls,
             CudaStream stream) const;

  void check_collective(const Operation& operation, std::size_t launched_with) const;
  void check_message(Rank peer, bool outgoing, ConstBuffer values) const;

  void connect_group();
  device::Communicator& pair(Rank peer);
  std::shared_ptr<device::Communicator> connect(const device::Communicator::Id& id, int size,
                                                Rank rank) const;

  const std::shared_ptr<DeviceEngine> engine_;
  const Generation generation_ = engine_->generation();
  const std::string name_;
  const std::shared_ptr<detail::GroupState> side_channel_;
  const Rank self_ = side_channel_->rank();
  const int size_ = side_channel_->size();

  /// Held for a whole launch, so that launches do not interleave. Guards the members below.
  std::mutex launch_mutex_;
  std::shared_ptr<device::Communicator> group_communicator_;
  std::map<Rank, std::shared_ptr<device::Communicator>> pair_communicators_;  // By peer.
};

}  // namespace regroup::collective
