#include "src/collective/host/task_queue.hpp"

#include <algorithm>
#include <cstring>

namespace regroup::collective {
namespace {

void pack(Bundle& bundle) {
  std::byte* at = bundle.packed.data();
  for (const Operation& part : bundle.parts) at = std::ranges::copy(bytes_of(part.input), at).out;
}

void unpack(const Bundle& bundle) {
  const std::byte* at = bundle.packed.data();
  for (const Operation& part : bundle.parts) {
    std::copy_n(at, part.output.bytes(), bytes_of(part.output).begin());
    at += part.output.bytes();
  }
}

}  // namespace

TaskQueue::TaskQueue(transport::Fabric& fabric, Spec spec, bool has_failpoint)
    : fabric_(fabric), spec_(std::move(spec)), has_failpoint_(has_failpoint) {}

void TaskQueue::push(Task& task) noexcept {
  ++pushed_;
  task.next = nullptr;
  (head_ == nullptr ? head_ : tail_->next) = &task;
  tail_ = &task;
}

Task& TaskQueue::pop() noexcept {
  ++finished_;
  state_ = State::fresh;
  started_at_.reset();
  stalled_at_.reset();
  return *std::exchange(head_, head_->next);
}

/// The network calls this from inside UCX, which no exception may pass through. It does nothing
/// unless a task is running, and pop() ends that state, so the buffers of a failed task are safe.
void TaskQueue::read(int member) noexcept {
  if (state_ != State::running || is_in_tree_ || failure_) return;
  stalled_at_.reset();
  try {
    schedule_->receive_from(member);
  } catch (...) {
    failure_ = std::current_exception();
  }
}

TaskQueue::Status TaskQueue::advance() {
  if (failure_) std::rethrow_exception(failure_);
  if (state_ == State::paused) return Status::waiting;
  const bool fresh = state_ == State::fresh;
  if (fresh) begin();
  const Status status = is_in_tree_ ? advance_tree()
                        : schedule_ ? advance_schedule()
                                    : advance_copy();
  if (status == Status::waiting) return fresh ? Status::moved : status;
  stalled_at_.reset();
  if (status == Status::at_failpoint) state_ = State::paused;
  if (status == Status::finished && head_->bundle != nullptr) unpack(*head_->bundle);
  return status;
}

Signature TaskQueue::signature() const noexcept {
  return Signature::of(head_->operation, static_cast<int>(spec_.entries.size()), head_->form,
                       head_->bundle != nullptr ? head_->bundle->parts : std::span<Operation>());
}

void TaskQueue::begin() {
  if (!topology_ && fabric_.network() != nullptr) topology_.emplace(fabric_, spec_.entries);
  if (!tree_ && topology_ && topology_->is_hierarchical()) {
    tree_.emplace(fabric_, spec_.key.group, spec_.entries, spec_.membership, *topology_);
  }
  if (head_->bundle != nullptr) pack(*head_->bundle);
  is_in_tree_ = tree_.has_value();
  if (tree_) {
    tree_->begin(head_->operation, signature());
  } else if (spec_.entries.size() > 1) {
    schedule().begin(head_->operation, signature());
  }
  copied_ = 0;
  state_ = has_failpoint_ ? State::before_failpoint : State::running;
}

/// Builds the channel on first use.
Schedule& TaskQueue::schedule() {
  if (!schedule_) {
    schedule_.emplace(channel_.emplace(fabric_, spec_.key, spec_.entries, spec_.membership,
                                       static_cast<Consumer&>(*this)),
                      tree_ ? &topology_.value() : nullptr);
  }
  return *schedule_;
}

bool TaskQueue::has_message() try {
  if (head_ != nullptr) return false;
  schedule();
  transport::Channel& channel = channel_.value();
  return channel.writable() && channel.arrived(0);  // The sender is the channel's first member.
} catch (const transport::PeerError&) {
  return true;  // The caller's recv meets the same error, which the engine then raises as a fault.
}

TaskQueue::Status TaskQueue::advance_tree() {
  Tree& tree = tree_.value();
  if (state_ == State::before_failpoint && tree.carries_operation() && tree.has_sent()) {
    return tree.flushed() ? Status::at_failpoint : Status::waiting;
  }
  const bool moved = tree.send() || tree.receive();
  if (!tree.done() || !tree.flushed()) return moved ? Status::moved : Status::waiting;
  if (tree.carries_operation()) return Status::finished;
  schedule().begin(head_->operation, signature());
  is_in_tree_ = false;
  return Status::moved;
}

TaskQueue::Status TaskQueue::advance_schedule() {
  if (state_ == State::before_failpoint) {
    if (!schedule_->has_sent()) return schedule_->send() ? Status::moved : Status::waiting;
    return channel_->flushed() ? Status::at_failpoint : Status::waiting;
  }
  // Over the network, take as many rounds as possible. Then the messages of the next poll find
  // their rounds ready, and are used without a copy. The loop ends because nothing arrives between
  // polls: it stops at the next round that needs a message from every peer, if not before.
  const auto take_round = [&] {
    const bool sent = schedule_->send();
    return schedule_->receive() || sent;
  };
  const bool moved = take_round();
  while (moved && !channel_->all_local() && take_round()) continue;
  if (schedule_->done() && channel_->flushed()) return Status::finished;
  return moved ? Status::moved : Status::waiting;
}

/// In a group of one, every operation copies its input to its output. A large copy takes several
/// calls, so that the engine can check the fault latch in between.
TaskQueue::Status TaskQueue::advance_copy() {
  if (state_ == State::before_failpoint) return Status::at_failpoint;
  constexpr std::size_t most_bytes_at_once = std::size_t{4} << 20;
  const Operation& operation = head_->operation;
  const std::size_t bytes = std::min(operation.input.bytes() - copied_, most_bytes_at_once);
  if (bytes == 0 || operation.input.data() == operation.output.data()) return Status::finished;
  std::memcpy(&bytes_of(operation.output)[copied_], &bytes_of(operation.input)[copied_], bytes);
  copied_ += bytes;
  return copied_ == operation.input.bytes() ? Status::finished : Status::moved;
}

std::vector<int> TaskQueue::awaited() const {
  if (state_ == State::fresh || state_ == State::paused) return {};
  if (is_in_tree_) return tree_.value().awaited();
  return channel_ ? channel_->awaited() : std::vector<int>();
}

Stall::Wait TaskQueue::describe_wait(Clock::time_point now) const {
  Stall::Wait wait{.channel = {key().group, key().from, key().to},
                   .sequence = sequence(),
                   .group = group(),
                   .call = describe(signature(), head_->operation.kind),
                   .waited = now - started_at_.value_or(now),
                   .blocks = false};
  for (const int entry : awaited()) {
    if (wait.awaited.size() < Stall::Wait::most_awaited) {
      wait.awaited.push_back(fabric_.member(entry));
    }
  }
  for (const Task* task = head_; task != nullptr; task = task->next) {
    wait.blocks = wait.blocks || task->completion->waiter != std::thread::id();
  }
  return wait;
}

void TaskQueue::note_time(Clock::time_point now) noexcept {
  if (!started_at_) started_at_ = now;
  if (!stalled_at_) stalled_at_ = now;
}

}  // namespace regroup::collective
