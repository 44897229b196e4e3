#include "src/collective/nccl/launch_log.hpp"

#include <algorithm>

#include "src/collective/nccl/device_engine.hpp"

namespace regroup::collective {
namespace {

using Outcome = trace::FlightRecorder::Outcome;

/// Parts a group's channels on the device from those on the host.
constexpr int device_bit = side_channel_bit >> 1;

bool has_finished(const Launch& launch) { return launch.state == Launch::State::finished; }

}  // namespace

std::shared_ptr<Launch> LaunchLog::record(std::shared_ptr<const Site> site,
                                          std::span<const Operation> operations,
                                          const Enqueue& enqueue) {
  std::vector<Call> calls = number(*site, operations);
  // Outside the lock, which the heartbeat takes, as a store to the ring can wait for the disk.
  for (std::size_t i = 0; flight_ && i < calls.size(); ++i) {
    calls[i].record = flight_->begin(flight_call(operations[i], site->name, calls[i].sequence));
  }
  std::shared_ptr<Launch> launch;
  try {
    launch = enqueue();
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

  std::vector<std::shared_ptr<Launch>> spent;  // Destroying one calls CUDA, which may block.
  const std::lock_guard lock(mutex_);
  for (; !entries_.empty() && has_finished(*entries_.front().launch); entries_.pop_front()) {
    spent.push_back(std::move(entries_.front().launch));
  }
  entries_.push_back({std::move(site), std::move(calls), launch});
  return launch;
}

std::vector<LaunchLog::Call> LaunchLog::number(const Site& site,
                                               std::span<const Operation> operations) {
  std::vector<Call> calls;
  calls.reserve(operations.size());
  const std::lock_guard lock(mutex_);
  for (const Operation& operation : operations) {
    Stall::Channel channel{site.index | device_bit};
    if (is_point_to_point(operation.kind)) {
      channel.from = site.ranks[site.self];
      channel.to = site.ranks[operation.peer];
      if (operation.kind == Kind::recv) std::swap(channel.from, channel.to);
    }
    const std::uint64_t sequence = ++counts_[channel];
    const Signature signature = Signature::of({operation}, static_cast<int>(site.ranks.size()));
    calls.push_back({channel, sequence, signature, operation.kind});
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

void LaunchLog::describe(Stall& stall, bool went_on,
                         const std::function<MemberId(int)>& member_at) const {
  const std::lock_guard lock(mutex_);
  std::map<Stall::Channel, std::uint64_t> begun = counts_;
  const Entry* head = nullptr;
  bool blocks = !went_on;
  for (const Entry& entry : entries_) {
    if (has_finished(*entry.launch)) continue;
    if (head == nullptr) {
      head = &entry;
    } else if (entry.launch->stream == head->launch->stream) {
      blocks = true;
      for (const Call& call : entry.calls) --begun[call.channel];
    }
  }
  for (const auto& [channel, count] : begun) stall.counts.push_back({channel, count});
  if (head == nullptr) return;

  const Site& site = *head->site;
  for (const Call& call : head->calls) {
    Stall::Wait wait{.channel = call.channel,
                     .sequence = call.sequence,
                     .group = site.name,
                     .call = collective::describe(call.signature, call.kind) + " on the device",
                     .waited = Clock::now() - head->launch->began,
                     .blocks = blocks};
    for (const Rank entry : site.ranks) {
      const auto [group, from, to] = call.channel;
      const bool takes_part = from < 0 || entry == from || entry == to;
      if (takes_part && entry != site.ranks[site.self] &&
          wait.awaited.size() < Stall::Wait::most_awaited) {
        wait.awaited.push_back(member_at(entry));
      }
    }
    stall.waits.push_back(std::move(wait));
  }
}

}  // namespace regroup::collective
