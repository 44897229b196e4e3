#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "src/collective/host/engine.hpp"
#include "src/collective/host/task.hpp"

namespace regroup::collective {
class DeviceEngine;
class DeviceGroup;
}  // namespace regroup::collective

namespace regroup::detail {

/// What the handles of one group share. Whatever can change is guarded by the engine's lock.
class GroupState {
 public:
  GroupState(std::shared_ptr<collective::Engine> engine, int index, std::string name,
             std::shared_ptr<collective::DeviceEngine> device = nullptr);

  collective::Engine& engine() const noexcept { return *engine_; }
  collective::DeviceEngine& device_engine() const noexcept { return *device_engine_; }
  int index() const noexcept { return index_; }
  const std::string& name() const noexcept { return name_; }

  /// Runs one operation to its end, or puts it on its stream. Takes the lock.
  void run(const Operation& operation, collective::Form form = collective::Form::plain);

  // The rest needs the lock.

  /// `ranks` and `self` are roster indices. Forgets the group's streams.
  void assign(std::vector<Rank> ranks, int self);

  const std::vector<Rank>& ranks() const noexcept { return ranks_; }
  Rank rank() const noexcept { return rank_; }

  /// Throws unless `operation` may start now. Returns it as it should run.
  Operation admit(const Operation& operation) const;

  /// Where an admitted operation runs.
  collective::TaskQueue& stream(const Operation& operation);

  /// Where admitted operations on device buffers run, in this generation.
  std::shared_ptr<collective::DeviceGroup> device();
  /// Puts admitted operations on `stream`, and lets go of `lock`.
  std::shared_ptr<collective::Launch> launch(std::span<const Operation> operations,
                                             CudaStream stream,
                                             std::unique_lock<collective::FairMutex>& lock);
  bool has_used_device() const noexcept { return device_ != nullptr; }
  void forget_device() noexcept { device_.reset(); }

 private:
  void run_on_device(const Operation& operation);

  const std::shared_ptr<collective::Engine> engine_;
  const std::shared_ptr<collective::DeviceEngine> device_engine_;
  const int index_;
  const std::string name_;

  std::vector<Rank> ranks_;
  Rank rank_ = -1;
  std::uint32_t membership_ = 0;
  collective::TaskQueue* collectives_ = nullptr;
  std::shared_ptr<collective::DeviceGroup> device_;
  std::shared_ptr<const collective::LaunchLog::Site> site_;  // Goes with `device_`.
};

}  // namespace regroup::detail
