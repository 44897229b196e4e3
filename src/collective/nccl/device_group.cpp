#include "src/collective/nccl/device_group.hpp"

#include <algorithm>

#include "src/base/check.hpp"
#include "src/device/backoff.hpp"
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

bool is_message(const Operation& operation) { return is_point_to_point(operation.kind); }
bool is_empty(const Operation& operation) { return principal(operation).count() == 0; }

/// Makes later work on `later` wait for what `earlier` holds now.
void join(CudaStream earlier, CudaStream later) {
  if (earlier != later) device::Event(earlier).precede(later);
}

}  // namespace

DeviceGroup::DeviceGroup(std::shared_ptr<DeviceEngine> engine, int index, std::string name,
                         SideChannels channels, DeviceTuning tuning)
    : engine_(std::move(engine)),
      index_(index),
      name_(std::move(name)),
      channels_(std::move(channels)),
      tuning_(tuning) {}

std::shared_ptr<Launch> DeviceGroup::new_launch(std::string_view operation,
                                                CudaStream stream) const {
  auto launch = std::make_shared<Launch>();
  launch->generation = generation_;
  launch->group = name_;
  launch->operation = operation;
  launch->stream = stream;
  launch->timeout = channels_.group->timeout;
  return launch;
}

std::shared_ptr<Launch> DeviceGroup::launch(std::span<const Operation> operations, Manner manner) {
  const auto launch = new_launch(to_string(operations.front().kind), manner.stream);
  launch->waiters = {manner.stream};
  engine_->prepare(*launch, [&] {
    check_launchable(operations, manner.stream);
    if (!manner.overlaps) return;
    launch->is_detached = true;
    launch->stream = own_stream(operations, manner.is_ordered_with_collectives);
  });
  {
    const std::lock_guard lock(launch_mutex_);
    engine_->run(launch, [&] {
      join(manner.stream, launch->stream);
      try {
        enqueue(operations, manner, launch->stream);
      } catch (...) {
        join(launch->stream, manner.stream);  // The caller gets no handle to wait for.
        throw;
      }
    });
  }
  if (const auto& failpoint = engine_->settings().failpoint) failpoint(name_, launch->operation);
  return launch;
}

/// The stream on which an overlapping batch ends: that of its first communicator.
CudaStream DeviceGroup::own_stream(std::span<const Operation> operations, bool is_ordered) const {
  const Operation& first = operations.front();
  const bool is_of_pair = is_message(first) && !is_ordered;
  return engine_->stream_for({index_, is_of_pair ? first.peer : CommunicatorKey::everyone},
                             tuning_.high_priority);
}

void DeviceGroup::enqueue(std::span<const Operation> operations, Manner manner,
                          CudaStream stream) const {
  const auto first_message = std::ranges::find_if(operations, is_message);
  launch_collectives({operations.begin(), first_message}, stream);
  Calls messages;
  for (const Operation& message : std::span(first_message, operations.end())) {
    if (message.peer == self_) {
      device::convert(message.input.on(stream), message.output);
    } else {
      messages.push_back(message);
    }
  }
  if (messages.empty()) return;
  // Building the group's communicator takes every rank, so messages use it only if it is there.
  // Both ends see the same, since they have had the same collectives.
  const auto of_group = manner.is_ordered_with_collectives ? engine_->find({index_}) : nullptr;
  if (of_group) return launch_together(std::move(messages), *of_group, stream);
  launch_by_pairs(messages, first_message == operations.begin() ? manner.stream : stream, stream);
}

void DeviceGroup::launch_collectives(std::span<const Operation> operations,
                                     CudaStream stream) const {
  std::shared_ptr<Communicator> communicator;
  const DeviceLauncher launcher(self_, size_, stream, engine_->settings().ordered_reductions,
                                [&](auto calls) { issue(*communicator, calls, stream); });
  while (!operations.empty()) {
    const auto together = operations.first(launcher.coalescible(operations));
    if (size_ > 1) {
      for (const Operation& each : together) {
        check_collective(each, launcher.needs_order(each) ? 0 : together.size());
      }
      if (!communicator) communicator = connect_group();
    }
    launcher.launch(together);
    operations = operations.subspan(together.size());
  }
}

void DeviceGroup::launch_together(Calls messages, Communicator& communicator,
                                  CudaStream stream) const {
  for (const Operation& each : messages) {
    check_message(channels_.group, each.peer, each.kind == Kind::send, principal(each));
  }
  std::erase_if(messages, is_empty);
  if (!communicator.is_connected()) engine_->await(communicator);
  issue(communicator, messages, stream);
}

/// Launches each pair's messages as soon as its communicator is ready, so that no peer waits for
/// another. With several peers they run on their pairs' streams, after what `after` holds now, and
/// `stream` waits for them all.
void DeviceGroup::launch_by_pairs(const Calls& messages, CudaStream after,
                                  CudaStream stream) const {
  std::map<Rank, Calls> left;
  for (const Operation& message : messages) left[message.peer].push_back(message);
  const std::optional<device::Event> fork =
      left.size() > 1 ? std::optional<device::Event>(after) : std::nullopt;
  std::list<Request> requests;
  for (const auto& [peer, calls] : left) request(peer, requests);

  std::vector<std::pair<std::shared_ptr<Communicator>, CudaStream>> issued;
  const auto try_connect = [&](Request& request) {
    if (!request.exchange.done()) return false;
    connect(*engine_, request);
    return true;
  };
  const auto try_issue = [&](const auto& entry) {
    const CommunicatorKey key{index_, entry.first};
    const auto communicator = engine_->find(key);
    if (!communicator || !(communicator->is_connected() || communicator->ready())) return false;
    const Calls calls = calls_for_pair(key.peer, entry.second);
    if (calls.empty()) return true;
    const CudaStream own = fork ? engine_->stream_for(key, tuning_.high_priority) : stream;
    if (fork) fork->precede(own);
    issued.emplace_back(communicator, own);
    communicator->issue(calls, own);
    return true;
  };
  const auto join_all = [&] {
    for (const auto& [communicator, own] : issued) engine_->await_launch(*communicator);
    for (const auto& [communicator, own] : issued) join(own, stream);
  };
  try {
    for (const device::Backoff backoff;; backoff.pause()) {
      requests.remove_if(try_connect);
      std::erase_if(left, try_issue);
      if (left.empty()) break;
      engine_->check_running();
    }
    for (const auto& [communicator, own] : issued) engine_->await(*communicator);
  } catch (...) {
    // Only the abort is sure to end the other pairs' launches, and only a fault begins the abort.
    engine_->latch_current_error();
    join_all();
    throw;
  }
  join_all();
}

/// Queues the checks of the `messages` with `peer`, and returns them as calls of that pair's
/// communicator.
DeviceGroup::Calls DeviceGroup::calls_for_pair(Rank peer, Calls messages) const {
  engine_->note_use({index_, size_, std::min(self_, peer), std::max(self_, peer)});
  for (Operation& message : messages) {
    check_message(channels_.pairs, peer, message.kind == Kind::send, principal(message));
    message.peer = peer > self_ ? 1 : 0;
  }
  std::erase_if(messages, is_empty);
  return messages;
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
  engine_->checker().add({channels_.group, (self_ + 1) % size_, true, signature});
  engine_->checker().add({channels_.group, (self_ + size_ - 1) % size_, false, signature});
  if (operation.kind != Kind::all_to_all || !operation.uneven) return;
  for (Rank peer = 0; peer < size_; ++peer) {
    if (peer == self_) continue;
    check_message(channels_.group, peer, true,
                  {nullptr, operation.input_counts[peer], signature.type});
    check_message(channels_.group, peer, false,
                  {nullptr, operation.output_counts[peer], signature.type});
  }
}

void DeviceGroup::check_message(const std::shared_ptr<detail::GroupState>& channel, Rank peer,
                                bool outgoing, ConstBuffer values) const {
  engine_->checker().add({channel, peer, outgoing, Signature::of({Kind::send, values}, size_)});
}

std::shared_ptr<Communicator> DeviceGroup::connect_group() const {
  std::list<Request> requests;
  request(CommunicatorKey::everyone, requests);
  for (Request& each : requests) connect(*engine_, each);
  auto communicator = engine_->find({index_});
  engine_->check_running();  // Otherwise an abort may have taken the communicator.
  if (!communicator->is_connected()) engine_->await(*communicator);
  engine_->note_use({index_});
  return communicator;
}

void DeviceGroup::request(Rank peer, std::list<Request>& requests) const {
  const CommunicatorKey key{index_, peer};
  if (engine_->find(key)) return;
  const bool is_of_group = peer == CommunicatorKey::everyone;
  Request& added =
      requests.emplace_back(is_of_group ? Request{key, size_, self_, tuning_}
                                        : Request{key, 2, self_ < peer ? 0 : 1, tuning_});
  if (added.rank == 0) added.id = Communicator::fresh_id();
  Batch batch(is_of_group ? channels_.group : channels_.pairs);
  added.exchange = (is_of_group       ? batch.broadcast(added.id, 0)
                    : added.rank == 0 ? batch.send(added.id, peer)
                                      : batch.recv(added.id, peer))
                       .start();
}

void DeviceGroup::connect(DeviceEngine& engine, Request& request) {
  request.exchange.wait();
  engine.make_communicator(request.key)
      ->connect(request.id, request.size, request.rank, request.tuning);
}

}  // namespace regroup::collective
