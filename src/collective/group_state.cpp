#include "src/collective/group_state.hpp"

#include <algorithm>

#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/collective/nccl/device_group.hpp"
#include "src/collective/validate.hpp"

namespace regroup::detail {

GroupState::GroupState(std::shared_ptr<collective::Engine> engine, int index, std::string name,
                       std::shared_ptr<collective::DeviceEngine> device)
    : engine_(std::move(engine)),
      device_engine_(std::move(device)),
      index_(index),
      name_(std::move(name)) {}

void GroupState::run(const Operation& operation, collective::Form form) {
  if (operation.input.on_device() || operation.output.on_device()) return run_on_device(operation);
  const auto lock = engine_->lock();
  collective::Task task{admit(operation), form};
  require(!collective::is_point_to_point(operation.kind) || operation.peer != rank_,
          "rank {} can only send to itself in a Batch that also holds the recv", rank_);
  task.queue = &stream(operation);
  collective::Completion completion;
  engine_->start({&task, 1}, completion);
  engine_->wait(completion, name_);
}

void GroupState::run_on_device(const Operation& operation) {
  auto lock = engine_->lock();
  const Operation admitted = admit(operation);
  require(!collective::is_point_to_point(operation.kind) || operation.peer != rank_,
          "rank {} can only send to itself in a Batch that also holds the recv", rank_);
  const CudaStream stream = collective::device_stream(operation, admitted).value();
  launch({&admitted, 1}, stream, lock);
}

std::shared_ptr<collective::Launch> GroupState::launch(
    std::span<const Operation> operations, CudaStream stream,
    std::unique_lock<collective::FairMutex>& lock) {
  const auto group = device();
  auto site = site_;
  lock.unlock();
  return engine_->launches().record(std::move(site), operations,
                                    [&] { return group->launch(operations, stream); });
}

std::shared_ptr<collective::DeviceGroup> GroupState::device() {
  if (!device_) {
    auto shadow = std::make_shared<GroupState>(engine_, index_ | collective::side_channel_bit,
                                               name_ + " (device)");
    shadow->assign(ranks_, ranks_[rank_]);
    device_ = std::make_shared<collective::DeviceGroup>(device_engine_, name_, std::move(shadow),
                                                        rank_, static_cast<int>(ranks_.size()));
    using Site = collective::LaunchLog::Site;
    site_ = std::make_shared<const Site>(Site{index_, name_, ranks_, rank_});
  }
  return device_;
}

void GroupState::assign(std::vector<Rank> ranks, int self) {
  ranks_ = std::move(ranks);
  const auto place = std::find(ranks_.begin(), ranks_.end(), self);
  rank_ = place == ranks_.end() ? -1 : static_cast<Rank>(place - ranks_.begin());
  membership_ = static_cast<std::uint32_t>(checksum(ranks_.data(), ranks_.size() * sizeof(Rank)));
  collectives_ = nullptr;
}

Operation GroupState::admit(const Operation& operation) const {
  const std::string_view name = collective::to_string(operation.kind);
  engine_->admit(name_, name);
  require(rank_ >= 0, "{}: this member is not in group {}", name, name_);
  return collective::validated(operation, rank_, static_cast<int>(ranks_.size()));
}

collective::TaskQueue& GroupState::stream(const Operation& operation) {
  if (!collective::is_point_to_point(operation.kind)) {
    if (collectives_ == nullptr) {
      collectives_ = &engine_->open({name_, {.group = index_}, ranks_, membership_});
    }
    return *collectives_;
  }
  // A stream for each pair and direction, so that no message waits behind an unrelated one.
  transport::ChannelKey key{index_, ranks_[rank_], ranks_[operation.peer]};
  if (operation.kind == Kind::recv) std::swap(key.from, key.to);
  if (collective::TaskQueue* known = engine_->find(key)) return *known;
  std::vector<int> entries{key.from, key.to};
  if (key.from == key.to) entries.pop_back();
  return engine_->open({name_, key, std::move(entries), membership_});
}

}  // namespace regroup::detail
