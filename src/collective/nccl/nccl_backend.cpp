// The back end for device memory. It hands operations to their DeviceGroup, which gives them to
// NCCL, and the DeviceEngine then watches them.

#include "src/collective/batch_state.hpp"
#include "src/collective/nccl/launch_log.hpp"
#include "src/collective/validate.hpp"

namespace regroup::collective {
namespace {

class NcclBackend final : public Backend {
 public:
  NcclBackend(std::shared_ptr<Engine> engine, std::shared_ptr<Backend> host)
      : host_engine_(std::move(engine)), host_(std::move(host)) {}

  void run(detail::GroupState& group, const Operation& operation, Form /*form*/) override {
    auto lock = host_engine_->lock();
    const Operation admitted = group.admit_single(operation);
    launch(group, {&admitted, 1}, device_stream(operation, admitted).value(), lock);
  }

  std::unique_ptr<detail::BatchState> make_batch(
      std::shared_ptr<detail::GroupState> group) override {
    return std::make_unique<DeviceBatch>(std::move(group), *this);
  }

  void prepare_install(Generation next) override {
    quiesce();
    engine_->install(next);
    log_.clear();
  }

  void close() override {
    quiesce();
    engine_->close();
    log_.clear();
  }

  void quiesce() override {
    if (!engine_->used()) return;
    // A launch may be waiting on a side channel, and the abort waits for every launch to return.
    host_->quiesce();
    engine_->quiesce();
  }

  void drain() override { engine_->drain(); }
  bool idle() const override { return engine_->idle(); }
  bool is_stuck() const noexcept override { return engine_->hung(); }

  void extend_deadlines(Clock::time_point until) noexcept override {
    engine_->extend_deadlines(until);
  }

  void install(const Roster& /*roster*/) override { groups_.clear(); }
  bool has_used(int group) const override { return groups_.contains(group); }

  Stall stall() const override {
    return log_.stall(host_engine_->stalls().program_continued(), host_engine_->fabric());
  }

 private:
  /// A batch on the device. Destroying it cancels nothing: the CUDA stream keeps the operations.
  class DeviceBatch final : public detail::BatchState {
   public:
    DeviceBatch(std::shared_ptr<detail::GroupState> group, NcclBackend& backend)
        : BatchState(std::move(group)), backend_(backend) {}

    void run() override { start(); }

    void start() override {
      auto lock = group_->engine().lock();
      const CudaStream stream = admit().value();
      launch_ = backend_.launch(*group_, operations_, stream, lock);
    }

    void wait() override { backend_.engine_->wait(*launch_); }
    bool done() override { return backend_.engine_->done(*launch_); }

   private:
    NcclBackend& backend_;  // `group_` keeps it alive.
    std::shared_ptr<Launch> launch_;
  };

  /// Puts admitted operations on `stream`. It first releases `lock`, the engine's lock, because
  /// CUDA and NCCL can block and because the side channel takes that lock too.
  std::shared_ptr<Launch> launch(const detail::GroupState& group,
                                 std::span<const Operation> operations, CudaStream stream,
                                 std::unique_lock<FairMutex>& lock) {
    std::shared_ptr<DeviceGroup>& known = groups_[group.index()];
    if (!known) {
      auto side_channel = std::make_shared<detail::GroupState>(
          host_engine_, group.index() | side_channel_bit, group.name() + " (device)", host_);
      side_channel->assign(group.ranks(), group.ranks()[group.rank()]);
      known = std::make_shared<DeviceGroup>(engine_, group.name(), std::move(side_channel));
    }
    known->set_timeout(group.timeout);
    std::shared_ptr<DeviceGroup> device_group = known;  // install() may clear `groups_` meanwhile.
    lock.unlock();
    return log_.launch(std::move(device_group), operations, stream);
  }

  const std::shared_ptr<Engine> host_engine_;
  const std::shared_ptr<Backend> host_;
  LaunchLog log_{host_engine_->settings().flight};
  const std::shared_ptr<DeviceEngine> engine_ = std::make_shared<DeviceEngine>(host_engine_);
  /// The groups that have used the device in this generation, by index. Needs the engine's lock.
  std::map<int, std::shared_ptr<DeviceGroup>> groups_;
};

}  // namespace

std::shared_ptr<Backend> make_nccl_backend(std::shared_ptr<Engine> engine,
                                           std::shared_ptr<Backend> host) {
  return std::make_shared<NcclBackend>(std::move(engine), std::move(host));
}

}  // namespace regroup::collective
