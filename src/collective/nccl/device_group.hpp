#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "src/collective/group_state.hpp"
#include "src/collective/nccl/device_engine.hpp"
#include "src/collective/nccl/device_launcher.hpp"

namespace regroup::collective {

/// Launches one group's operations, for one generation. Collectives use the group's communicator.
/// Messages use one for each pair of ranks, because NCCL runs a communicator's kernels in turn, and
/// an early recv would hold up everything after it. Each is built on first use, unless a recovery
/// has built or kept it. Any thread: concurrent launches take turns.
class DeviceGroup {
 public:
  /// Two host groups with the same ranks. They carry the ids of new communicators, and the
  /// signatures that the MismatchChecker compares.
  struct SideChannels {
    std::shared_ptr<detail::GroupState> group;
    std::shared_ptr<detail::GroupState> pairs;
  };

  /// How a batch is to run.
  struct Manner {
    CudaStream stream;      ///< That of its buffers.
    bool overlaps = false;  ///< It runs on Regroup's own streams, and `stream` does not wait.
    bool is_ordered_with_collectives = false;
  };

  /// A communicator whose id is on its way.
  struct Request {
    CommunicatorKey key;
    int size = 0;
    Rank rank = 0;
    DeviceTuning tuning;
    device::Communicator::Id id = {};
    Work exchange = {};
  };

  DeviceGroup(std::shared_ptr<DeviceEngine> engine, int index, std::string name,
              SideChannels channels, DeviceTuning tuning);

  int index() const noexcept { return index_; }
  const std::string& name() const noexcept { return name_; }

  /// Its ranks are the group's. They never change, so reading them needs no lock.
  const detail::GroupState& side_channel() const noexcept { return *channels_.group; }
  Group on_host() const noexcept { return Group(channels_.group); }

  /// Puts validated operations on streams, and returns when they are there. Collectives must come
  /// before messages, and a send to this rank itself must have its output. If it throws UsageError,
  /// nothing was sent. After StepAborted or Terminated, `manner.stream` may wait for some of them.
  std::shared_ptr<Launch> launch(std::span<const Operation> operations, Manner manner);

  /// A launch of this group that has yet to run.
  std::shared_ptr<Launch> new_launch(std::string_view operation, CudaStream stream) const;

  // These two are for the `enqueue` of DeviceEngine::run().

  /// Unless the communicator with `peer` exists, starts to exchange an id for it.
  void request(Rank peer, std::list<Request>& requests) const;
  /// Waits for the id, and starts to connect.
  static void connect(DeviceEngine& engine, Request& request);

  void set_timeout(Duration timeout) noexcept {
    channels_.group->timeout = timeout;
    channels_.pairs->timeout = timeout;
  }

 private:
  using Calls = std::vector<Operation>;

  CudaStream own_stream(std::span<const Operation> operations, bool is_ordered) const;
  void enqueue(std::span<const Operation> operations, Manner manner, CudaStream stream) const;
  void launch_collectives(std::span<const Operation> operations, CudaStream stream) const;
  void launch_together(Calls messages, device::Communicator& communicator, CudaStream stream) const;
  void launch_by_pairs(const Calls& messages, CudaStream after, CudaStream stream) const;
  Calls calls_for_pair(Rank peer, Calls messages) const;
  void issue(device::Communicator& communicator, std::span<const Operation> calls,
             CudaStream stream) const;
  std::shared_ptr<device::Communicator> connect_group() const;

  void check_collective(const Operation& operation, std::size_t launched_with) const;
  void check_message(const std::shared_ptr<detail::GroupState>& channel, Rank peer, bool outgoing,
                     ConstBuffer values) const;

  const std::shared_ptr<DeviceEngine> engine_;
  const Generation generation_ = engine_->generation();
  const int index_;
  const std::string name_;
  const SideChannels channels_;
  const DeviceTuning tuning_;
  const Rank self_ = channels_.group->rank();
  const int size_ = channels_.group->size();

  std::mutex launch_mutex_;  // Held for a whole launch, so that launches do not interleave.
};

}  // namespace regroup::collective
