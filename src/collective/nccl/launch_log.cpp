#include "src/collective/nccl/launch_log.hpp"

namespace regroup::collective {
namespace {

using Outcome = trace::FlightRecorder::Outcome;

/// Set in a Stall::Channel's group to keep a group's device operations apart from its host ones.
constexpr int device_bit = side_channel_bit >> 1;

}  // namespace

std::shared_ptr<Launch> LaunchLog::launch(std::shared_ptr<DeviceGroup> group,
                                          std::span<const Operation> operations,
                                          DeviceGroup::Manner manner) {
  std::vector<Call> calls = number(group->side_channel(), operations);
  // A store to the flight ring can wait for the disk, so it must not happen under the mutex.
  for (std::size_t i = 0; flight_ && i < calls.size(); ++i) {
    calls[i].record = flight_->begin(flight_call(operations[i], group->name(), calls[i].sequence));
  }
  std::shared_ptr<Launch> launch;
  try {
    launch = group->launch(operations, manner);
  } catch (const UsageError&) {
    end(calls, Outcome::failed);
    const std::lock_guard lock(mutex_);
    for (const Call& call : calls) --counts_[call.channel];  // Nothing was sent.
    throw;
  } catch (...) {
    end(calls, Outcome::failed);
    throw;
  }
  end(calls, Outcome::enqueued);

  // Destroying a launch calls CUDA, which may block. `spent` delays that until after the unlock.
  std::vector<std::shared_ptr<Launch>> spent;
  const std::lock_guard lock(mutex_);
  for (; !entries_.empty() && entries_.front().launch->is_finished(); entries_.pop_front()) {
    spent.push_back(std::move(entries_.front().launch));
  }
  entries_.push_back({std::move(group), std::move(calls), launch});
  return launch;
}

std::vector<LaunchLog::Call> LaunchLog::number(const detail::GroupState& group,
                                               std::span<const Operation> operations) {
  std::vector<Call> calls;
  calls.reserve(operations.size());
  const std::lock_guard lock(mutex_);
  for (const Operation& operation : operations) {
    const auto [index, from, to] = group.channel_of(operation);
    const Stall::Channel channel{(index & ~side_channel_bit) | device_bit, from, to};
    calls.push_back(
        {channel, ++counts_[channel], Signature::of(operation, group.size()), operation.kind});
  }
  return calls;
}

void LaunchLog::end(std::span<const Call> calls, Outcome outcome) const {
  if (!flight_) return;
  for (const Call& call : calls) flight_->end(call.record, outcome);
}

void LaunchLog::clear() {
  std::deque<Entry> spent;
  const std::lock_guard lock(mutex_);
  spent.swap(entries_);
  counts_.clear();
}

Stall LaunchLog::stall(bool program_continued, const transport::Fabric& fabric) const {
  const std::lock_guard lock(mutex_);
  std::map<Stall::Channel, std::uint64_t> begun = counts_;
  const Entry* head = nullptr;
  bool blocks = !program_continued;
  for (const Entry& entry : entries_) {
    if (entry.launch->is_finished()) continue;
    if (head == nullptr) {
      head = &entry;
    } else if (entry.launch->stream == head->launch->stream) {
      blocks = true;
      for (const Call& call : entry.calls) --begun[call.channel];
    }
  }
  Stall stall;
  for (const auto& [channel, count] : begun) stall.counts.push_back({channel, count});
  if (head == nullptr) return stall;

  const detail::GroupState& members = head->group->side_channel();
  for (const Call& call : head->calls) {
    Stall::Wait wait{.channel = call.channel,
                     .sequence = call.sequence,
                     .group = head->group->name(),
                     .call = describe(call.signature, call.kind) + " on the device",
                     .waited = Clock::now() - head->launch->began,
                     .blocks = blocks};
    for (const Rank entry : members.ranks()) {
      const auto [group, from, to] = call.channel;
      const bool takes_part = from < 0 || entry == from || entry == to;
      if (takes_part && entry != members.ranks()[members.rank()] &&
          wait.awaited.size() < Stall::Wait::most_awaited) {
        wait.awaited.push_back(fabric.member(entry));
      }
    }
    stall.waits.push_back(std::move(wait));
  }
  return stall;
}

}  // namespace regroup::collective
