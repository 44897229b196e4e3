#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "src/collective/group_state.hpp"
#include "src/collective/nccl/device_engine.hpp"
#include "src/collective/nccl/device_launcher.hpp"

namespace regroup::collective {

/// A group on the device, for one generation. Its communicators are built on first use. Any thread:
/// launches take turns.
class DeviceGroup {
 public:
  /// `shadow` has the same ranks on the host path. It carries NCCL's ids and the auditor's claims.
  DeviceGroup(std::shared_ptr<DeviceEngine> engine, std::string name,
              std::shared_ptr<detail::GroupState> side_channel);

  const std::string& name() const noexcept { return name_; }

  /// It has the group's ranks. They never change, so they may be read without the engine's lock.
  const detail::GroupState& side_channel() const noexcept { return *side_channel_; }

  /// Puts validated operations on `stream`, and returns when they are there. Collectives must come
  /// before messages, and a send to this rank itself must have its output. Throws UsageError
  /// with nothing sent, or StepAborted or Terminated, after which the stream may hold part of them.
  std::shared_ptr<Launch> launch(std::span<const Operation> operations, CudaStream stream);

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

  std::mutex launch_mutex_;
  std::shared_ptr<device::Communicator> group_communicator_;
  std::map<Rank, std::shared_ptr<device::Communicator>> pair_communicators_;
};

}  // namespace regroup::collective
