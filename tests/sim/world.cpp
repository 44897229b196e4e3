#include "tests/sim/world.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "tests/sim/process.hpp"

namespace regroup::sim {

World::World(std::uint64_t seed, bool verbose) : random_(seed), verbose_(verbose) {}
World::~World() = default;

void World::after(Duration delay, Event event) {
  timers_.push_back({now_ + delay, events_++, std::move(event)});
  std::push_heap(timers_.begin(), timers_.end());
}

bool World::step() {
  if (timers_.empty()) return false;
  std::pop_heap(timers_.begin(), timers_.end());
  const Timer timer = std::move(timers_.back());
  timers_.pop_back();
  now_ = timer.due;
  timer.event();
  return true;
}

Process& World::spawn(int host) {
  return *processes_.emplace_back(std::make_unique<Process>(*this, processes_.size(), host));
}

Process* World::find(MemberId member) const {
  for (const auto& process : processes_) {
    if (member != MemberId::none && process->member() == member) return process.get();
  }
  return nullptr;
}

World::Channel& World::control(const Process& from, const Process& to) {
  return channels_[{from.index, to.index, Traffic::control}];
}

void World::send(const Process& from, const Process& to, Event arrival, Traffic traffic) {
  Channel& channel = channels_[{from.index, to.index, traffic}];
  channel.queue.push_back({now_ + up_to(one_in(16) ? slowest_message : 1ms), std::move(arrival)});
  pump(channel, to.index);
}

void World::pump(Channel& channel, int to) {
  if (channel.queue.empty() || std::exchange(channel.pumping, true)) return;
  after(std::max({channel.queue.front().due, channel.retries_at, now_}) - now_,
        [this, &channel, to] {
          channel.pumping = false;
          if (channel.queue.empty() || channel.cuts > 0 || processes_[to]->paused()) return;
          const Event arrival = std::move(channel.queue.front().arrival);
          channel.queue.pop_front();
          arrival();
          pump(channel, to);
        });
}

void World::guarantee_delivery(const Process& from, const Process& to) {
  control(from, to).queue.back().is_guaranteed = true;
}

void World::lose_unsent(const Process& from) {
  for (auto& [ends, channel] : channels_) {
    if (std::get<0>(ends) != from.index) continue;
    std::deque<Message>& queue = channel.queue;
    const auto unsent = queue.begin() + below(static_cast<int>(queue.size()) + 1);
    queue.erase(
        std::remove_if(unsent, queue.end(), [](const Message& m) { return !m.is_guaranteed; }),
        queue.end());
  }
}

void World::cut(const Process& from, const Process& to, int change, bool rejects) {
  for (const Traffic traffic : {Traffic::control, Traffic::data}) {
    Channel& channel = channels_[{from.index, to.index, traffic}];
    if (channel.cuts == 0) channel.cut_at = now_;
    channel.cuts += change;
    if (rejects) channel.rejections += change;
    if (channel.cuts > 0) continue;
    const Duration back_off = now_ - channel.cut_at + 1ns;
    channel.retries_at = now_ + up_to(traffic == Traffic::data ? back_off : policy.redial_time());
    pump(channel, to.index);
  }
}

bool World::connected(const Process& a, const Process& b) {
  return control(a, b).cuts == 0 && control(b, a).cuts == 0;
}

bool World::rejects(const Process& a, const Process& b) {
  return control(a, b).rejections + control(b, a).rejections > 0;
}

void World::wake_channels() {
  for (auto& [ends, channel] : channels_) pump(channel, std::get<1>(ends));
}

void World::trace(const Process& process, std::string_view text) const {
  if (!verbose_) return;
  fmt::print("{:9.3f} ms  process {} (member {}): {}\n",
             std::chrono::duration<double, std::milli>(now_ - 1s).count(), process.index,
             static_cast<std::uint32_t>(process.member()), text);
}

}  // namespace regroup::sim
