// The back end for device memory. It hands operations to their DeviceGroup, which gives them to
// NCCL, and the DeviceEngine then watches them.

#include "src/base/log.hpp"
#include "src/collective/batch_state.hpp"
#include "src/collective/nccl/launch_log.hpp"
#include "src/collective/nccl/reconnector.hpp"
#include "src/collective/validate.hpp"

namespace regroup::collective {
namespace {

class NcclBackend final : public DeviceBackend {
 public:
  NcclBackend(std::shared_ptr<Engine> engine, std::shared_ptr<Backend> host)
      : host_engine_(std::move(engine)), host_(std::move(host)) {}

  void run(detail::GroupState& group, const Operation& operation, Form /*form*/) override {
    auto lock = host_engine_->lock();
    const Operation admitted = group.admit_single(operation);
    launch(group, {&admitted, 1}, {device_stream(operation, admitted).value()}, lock);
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
  bool is_used() const noexcept override { return engine_->used(); }
  bool has_aborted() const noexcept override { return engine_->has_aborted(); }
  bool is_stuck() const noexcept override { return engine_->hung(); }
  Clock::time_point abort_deadline() const noexcept override { return engine_->abort_deadline(); }
  bool has_detached_operations() const override { return engine_->has_detached(); }
  void order_after_operations(CudaStream stream) override { engine_->order_all(stream); }

  void keep_communicators() override {
    engine_->drain();
    engine_->keep();
    const auto lock = host_engine_->lock();
    kept_ranks_ = ranks_;
  }

  std::unique_ptr<Reconnector> reconnect(std::map<int, std::shared_ptr<detail::GroupState>> groups,
                                         int repair) override {
    auto lock = host_engine_->lock();
    Reconnector::Context context{engine_, device_group(*groups.at(repair)),
                                 static_cast<int>(ranks_.size()), kept_ranks_ == ranks_};
    for (const auto& [index, group] : groups) {
      if (group->rank() >= 0) context.groups[index] = group->ranks();
    }
    lock.unlock();
    context.group = [this, groups = std::move(groups)](int index) {
      const auto held = host_engine_->lock();
      return device_group(*groups.at(index));
    };
    return std::make_unique<Reconnector>(std::move(context));
  }

  void extend_deadlines(Clock::time_point until) noexcept override {
    engine_->extend_deadlines(until);
  }

  void install(const Roster& roster) override {
    groups_.clear();
    ranks_.clear();
    for (Rank rank = 0; rank < roster.mesh.world(); ++rank) {
      ranks_.push_back(roster.entries[rank].member);
    }
  }

  bool has_used(int group) const override { return groups_.contains(group); }

  Stall stall() const override {
    return log_.stall(host_engine_->stalls().program_continued(), host_engine_->fabric());
  }

 private:
  /// A batch on the device. Destroying it cancels nothing: the CUDA streams keep the operations.
  class DeviceBatch final : public detail::BatchState {
   public:
    DeviceBatch(std::shared_ptr<detail::GroupState> group, NcclBackend& backend)
        : BatchState(std::move(group)), backend_(backend) {}

    ~DeviceBatch() override {
      if (!launch_ || is_awaited_) return;
      try {
        backend_.engine_->order(*launch_, stream_);
      } catch (const std::exception& error) {
        log::warning("cannot order a stream after a dropped operation: {}", error.what());
      }
    }

    void run() override { begin(/*overlaps=*/false); }
    void start() override { begin(/*overlaps=*/true); }

    void wait() override {
      backend_.engine_->wait(*launch_);
      is_awaited_ = true;
    }

    void wait_on(CudaStream stream) override {
      backend_.engine_->wait(*launch_, stream);
      is_awaited_ = true;
    }

    bool done() override { return backend_.engine_->done(*launch_); }
    std::optional<CudaStream> stream() const override { return launch_->stream; }

   private:
    void begin(bool overlaps) {
      auto lock = group_->engine().lock();
      stream_ = admit().value();
      launch_ = backend_.launch(*group_, operations_,
                                {stream_, overlaps, is_ordered_with_collectives}, lock);
    }

    NcclBackend& backend_;  // `group_` keeps it alive.
    CudaStream stream_;     // That of the buffers.
    std::shared_ptr<Launch> launch_;
    std::atomic<bool> is_awaited_ = false;
  };

  /// Launches admitted operations. It first releases `lock`, the engine's lock, because CUDA and
  /// NCCL can block and because the side channels take that lock too.
  std::shared_ptr<Launch> launch(const detail::GroupState& group,
                                 std::span<const Operation> operations, DeviceGroup::Manner manner,
                                 std::unique_lock<FairMutex>& lock) {
    std::shared_ptr<DeviceGroup> on_device = device_group(group);
    lock.unlock();
    return log_.launch(std::move(on_device), operations, manner);
  }

  /// Needs the engine's lock. The result outlives an install().
  std::shared_ptr<DeviceGroup> device_group(const detail::GroupState& group) {
    const auto side_channel = [&](int bits) {
      auto channel = std::make_shared<detail::GroupState>(host_engine_, group.index() | bits,
                                                          group.name() + " (device)", host_);
      channel->assign(group.ranks(), group.ranks()[group.rank()]);
      return channel;
    };
    std::shared_ptr<DeviceGroup>& known = groups_[group.index()];
    if (!known) {
      known = std::make_shared<DeviceGroup>(
          engine_, group.index(), group.name(),
          DeviceGroup::SideChannels{side_channel(side_channel_bit),
                                    side_channel(side_channel_bit | pair_channel_bit)},
          group.tuning);
    }
    known->set_timeout(group.timeout);
    return known;
  }

  const std::shared_ptr<Engine> host_engine_;
  const std::shared_ptr<Backend> host_;
  LaunchLog log_{host_engine_->settings().flight};
  const std::shared_ptr<DeviceEngine> engine_ = std::make_shared<DeviceEngine>(host_engine_);

  // The rest needs the engine's lock.
  std::map<int, std::shared_ptr<DeviceGroup>> groups_;  // Those used in this generation, by index.
  std::vector<MemberId> ranks_;                         // The member that has each rank.
  std::vector<MemberId> kept_ranks_;                    // The same, at keep_communicators().
};

}  // namespace

std::shared_ptr<DeviceBackend> make_nccl_backend(std::shared_ptr<Engine> engine,
                                                 std::shared_ptr<Backend> host) {
  return std::make_shared<NcclBackend>(std::move(engine), std::move(host));
}

}  // namespace regroup::collective
