#include "src/collective/nccl/device_group.hpp"

#include <algorithm>

#include "src/base/check.hpp"
#include "src/device/kernels.hpp"

namespace regroup::collective {
namespace {

using device::Communicator;

/// Throws UsageError for what must not reach NCCL: a wrong pointer would cost the process its CUDA
/// context, and an argument that NCCL refuses would cost the communicator.
void check_launchable(std::span<const Operation> operations, CudaStream stream) {
  Communicator::load();
  require(!device::runtime::is_capturing(stream),
          "an operation cannot be captured in a CUDA graph, which would outlive its communicator");
  for (const Operation& operation : operations) {
    const auto check = [&](ConstBuffer buffer, std::string_view role) {
      require(buffer.count() == 0 || device::runtime::is_reachable(buffer.data()),
              "{}: the {} is not memory of this member's device", to_string(operation.kind), role);
    };
    check(operation.input, "input");
    if (operation.output.data() != operation.input.data()) check(operation.output, "output");
  }
}

}  // namespace

DeviceGroup::DeviceGroup(std::shared_ptr<DeviceEngine> engine, std::string name,
                         std::shared_ptr<detail::GroupState> side_channel)
    : engine_(std::move(engine)), name_(std::move(name)), side_channel_(std::move(side_channel)) {}

std::shared_ptr<Launch> DeviceGroup::launch(std::span<const Operation> operations,
                                            CudaStream stream) {
  auto launch = std::make_shared<Launch>();
  launch->generation = generation_;
  launch->group = name_;
  launch->operation = to_string(operations.front().kind);
  launch->stream = stream;
  launch->timeout = side_channel_->timeout;
  engine_->prepare(*launch, [&] { check_launchable(operations, stream); });

  const auto messages = std::ranges::find_if(
      operations, [](const Operation& each) { return is_point_to_point(each.kind); });
  {
    const std::lock_guard lock(launch_mutex_);
    engine_->run(launch, [&] {
      launch_collectives({operations.begin(), messages}, stream);
      launch_messages({messages, operations.end()}, stream);
    });
  }
  if (const auto& failpoint = engine_->settings().failpoint) failpoint(name_, launch->operation);
  return launch;
}

void DeviceGroup::launch_collectives(std::span<const Operation> operations, CudaStream stream) {
  const DeviceLauncher launcher(
      self_, size_, stream, engine_->settings().ordered_reductions,
      [this, stream](auto calls) { issue(*group_communicator_, calls, stream); });
  while (!operations.empty()) {
    const auto together = operations.first(launcher.coalescible(operations));
    if (size_ > 1) {
      for (const Operation& each : together) {
        check_collective(each, launcher.needs_order(each) ? 0 : together.size());
      }
      connect_group();
    }
    launcher.launch(together);
    operations = operations.subspan(together.size());
  }
}

/// The group's communicator can carry all messages in one launch, but building it takes every rank,
/// and a message involves only two. So until a collective has built it, each pair of ranks builds a
/// communicator of its own. Both ends make the same choice, because a collective comes before a
/// given message either on both ends or on neither.
void DeviceGroup::launch_messages(std::span<const Operation> operations, CudaStream stream) {
  constexpr Rank everyone = -1;
  // The stream runs the pairs' launches one after another. Every rank takes its peers in ascending
  // order, which rules out a cycle of waits.
  std::map<Rank, std::vector<Operation>> calls;
  for (const Operation& message : operations) {
    if (message.peer == self_) {
      device::convert(message.input.on(stream), message.output);
    } else {
      calls[group_communicator_ ? everyone : message.peer].push_back(message);
    }
  }
  for (auto& [peer, messages] : calls) {
    Communicator& communicator = group_communicator_ ? *group_communicator_ : pair(peer);
    for (Operation& message : messages) {
      check_message(message.peer, message.kind == Kind::send, principal(message));
      if (!group_communicator_) message.peer = peer > self_ ? 1 : 0;
    }
    std::erase_if(messages, [](const Operation& each) { return principal(each).count() == 0; });
    issue(communicator, messages, stream);
  }
}

/// NCCL launches from a thread of its own, and nothing else may go on the stream until it has. So
/// this waits for that launch.
void DeviceGroup::issue(Communicator& communicator, std::span<const Operation> calls,
                        CudaStream stream) const {
  if (calls.empty()) return;
  communicator.issue(calls, stream);
  engine_->await(communicator);
}

/// Each rank compares its signature with that of the rank before it, in a ring: if all those pairs
/// match, all ranks do. `launched_with`, the number of operations in the same NCCL launch, is mixed
/// in because ranks must also coalesce alike.
void DeviceGroup::check_collective(const Operation& operation, std::size_t launched_with) const {
  Signature signature = Signature::of(operation, size_);
  signature.layout += launched_with;
  engine_->checker().add({side_channel_, (self_ + 1) % size_, true, signature});
  engine_->checker().add({side_channel_, (self_ + size_ - 1) % size_, false, signature});
  if (operation.kind != Kind::all_to_all || !operation.uneven) return;
  for (Rank peer = 0; peer < size_; ++peer) {
    if (peer == self_) continue;
    check_message(peer, true, {nullptr, operation.input_counts[peer], signature.type});
    check_message(peer, false, {nullptr, operation.output_counts[peer], signature.type});
  }
}

void DeviceGroup::check_message(Rank peer, bool outgoing, ConstBuffer values) const {
  engine_->checker().add(
      {side_channel_, peer, outgoing, Signature::of({Kind::send, values}, size_)});
}

void DeviceGroup::connect_group() {
  if (group_communicator_) return;
  Communicator::Id id = self_ == 0 ? Communicator::fresh_id() : Communicator::Id();
  Group(side_channel_).broadcast(id, 0);
  group_communicator_ = connect(id, size_, self_);
}

Communicator& DeviceGroup::pair(Rank peer) {
  std::shared_ptr<Communicator>& known = pair_communicators_[peer];
  if (known) return *known;
  const bool leads = self_ < peer;
  Communicator::Id id = leads ? Communicator::fresh_id() : Communicator::Id();
  leads ? Group(side_channel_).send(id, peer) : Group(side_channel_).recv(id, peer);
  known = connect(id, 2, leads ? 0 : 1);
  return *known;
}

std::shared_ptr<Communicator> DeviceGroup::connect(const Communicator::Id& id, int size,
                                                   Rank rank) const {
  std::shared_ptr<Communicator> communicator = engine_->make_communicator();
  communicator->connect(id, size, rank);
  engine_->await(*communicator);
  return communicator;
}

}  // namespace regroup::collective
