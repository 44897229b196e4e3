#include "recovery/state/memory_tier.hpp"

#include <algorithm>
#include <array>

#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/health/resources.hpp"

namespace regroup {
namespace {

using namespace std::chrono_literals;

/// Snapshots take 0.8% of the time, which leaves room for costs that are not measured, such as the
/// launcher's freeing of the last one.
constexpr int interval_over_cost = 125;
constexpr Duration least_interval = 1s;
/// How far ahead of their schedule the snapshots at the starts of calls may get.
constexpr Duration least_credit = 1min;
constexpr Duration retry_interval = 1min;

std::uint64_t bytes_of(const checkpoint::Part& part) {
  std::uint64_t bytes = 0;
  for (const checkpoint::Piece& piece : part.pieces) bytes += piece.values.bytes();
  return bytes;
}

}  // namespace

MemoryTier::MemoryTier(const Options& options, Group world, Group copies,
                       std::function<void(std::int64_t)> writing)
    : options_(options),
      world_(std::move(world)),
      storage_([this](const auto& path, const Fd& file) { client_.put(path, file); }),
      copier_(std::move(copies)),
      writer_(
          store_,
          [this](const checkpoint::Part& part, bool is_written) {
            has_failed_ = !copier_.copy(store_, part.id, is_written && !part.arrays.empty());
          },
          [writing = std::move(writing)](const checkpoint::Id& id) { writing(id.step); }) {}

MemoryTier::Readiness MemoryTier::readiness() {
  if (pending_ && is_writing()) return Readiness::writing;
  if (pending_) return has_failed_ ? Readiness::failed : Readiness::early;
  const Duration ahead = due_ - Clock::now();
  if (ahead > std::max(least_credit, 2 * interval_)) return Readiness::overdrawn;
  return ahead > Duration::zero() ? Readiness::early : Readiness::due;
}

void MemoryTier::note_vote(Readiness all) {
  if (!pending_ || all == Readiness::writing) return;
  const checkpoint::Id id = std::exchange(pending_, std::nullopt).value();
  const Clock::time_point now = Clock::now();
  if (all == Readiness::failed) {
    due_ = now + retry_interval;
    return;
  }
  best_ = id;
  storage_.prune(id, pinned_step_, !client_.prune(id, pinned_step_));
  writer_.reserve(share_);

  // The writer competes with a training that runs on the host, but not with one on a device.
  const auto is_on_device = [](const checkpoint::Piece& piece) { return piece.values.on_device(); };
  const Duration work = writer_.take_work_time();
  const Duration cost = pause_ + (Clock::now() - now) +
                        (std::ranges::any_of(share_.pieces, is_on_device) ? Duration() : work);
  interval_ = interval_over_cost * cost;
  due_ = std::max(std::max(due_, now) + interval_, now + least_interval);
  log::debug("{} is complete in memory: it took {}, of which {} held up the training",
             to_string(id), format_duration(cost), format_duration(pause_));
}

/// How much more free memory this host would need, or 0. At its peak a rank holds its share three
/// times: staged, and in the old and the new snapshot. With copies it holds two old and two new.
/// A pinned snapshot comes on top.
std::uint64_t MemoryTier::shortage(const StateHolder& holder, bool makes_copies) const {
  const auto is_local = [&](const protocol::View::Slot& slot) {
    return slot.peer.host == options_.host;
  };
  const std::uint64_t share = bytes_of(share_) * std::ranges::count_if(holder.view.ranks, is_local);
  const std::uint64_t pinned = pinned_step_ < 0 ? 0 : share * (makes_copies ? 2 : 1);
  const std::uint64_t peak = share * (makes_copies ? 4 : 3) + pinned;
  const std::uint64_t held = best_ ? peak - share - pinned : 0;
  const std::uint64_t needed = peak * 100 / options_.checkpoint_memory;
  return needed - std::min(needed, available_memory() + held);
}

void MemoryTier::begin(const StateHolder& holder, protocol::Position position) {
  finish();
  drain();  // An interrupted snapshot may still be being written.
  const protocol::View& view = holder.view;
  share_ = outline_share(holder);
  const bool spans_hosts = std::ranges::any_of(view.ranks, [&](const protocol::View::Slot& slot) {
    return slot.peer.host != options_.host;
  });
  const bool wants_copies = view.world() > 1 && (spans_hosts || !has_launcher());
  std::array<std::int64_t, 2> facts{wants_copies,
                                    static_cast<std::int64_t>(shortage(holder, wants_copies))};
  world_.all_reduce(facts, ReduceOp::max);
  const auto [makes_copies, missing] = facts;
  const Clock::time_point began = Clock::now();
  if (missing > 0) {
    due_ = began + retry_interval;
    if (std::exchange(has_warned_, true) || world_.rank() != 0) return;
    return log::warning(
        "no checkpoints are taken in memory, as a host would need {} more of it free; "
        "--checkpoint-memory gives them {}%",
        format_size(missing), options_.checkpoint_memory);
  }

  if (veto_()) return;
  if (makes_copies != 0) copier_.prepare(view, holder.member);
  pending_ = id_of(view, position);
  submit_share_or_nothing(writer_, holder, position);
  pause_ = Clock::now() - began;
}

void MemoryTier::finish() {
  if (!pending_) return;
  const Clock::time_point began = Clock::now();
  drain();
  pause_ += Clock::now() - began;
  auto all = static_cast<std::int32_t>(std::min(readiness(), Readiness::failed));
  world_.all_reduce({&all, 1}, ReduceOp::max);
  note_vote(static_cast<Readiness>(all));
}

void MemoryTier::interrupt() {
  copier_.cancel();
  if (std::exchange(pending_, std::nullopt)) hurry();
}

}  // namespace regroup
