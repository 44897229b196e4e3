#include "recovery/protocol/coordinator/stragglers.hpp"

#include <algorithm>
#include <numeric>

namespace regroup::protocol {
namespace {

using namespace std::chrono_literals;

// A step is late if its excess reaches all three of these: a share of the peers' own time, an
// absolute time, and a share of the whole step. The last matters when a device does the work,
// because the host's own time is then a small part of the step.
constexpr double late_ratio = 0.1;
constexpr Duration late_time = 300us;
constexpr double late_share_of_step = 0.02;

/// To be named, a rank must also be late by this share in its median step.
constexpr double naming_ratio = 0.15;
constexpr int on_time_credit = 3;
constexpr int max_score = 2 * Stragglers::naming_score;

/// Timings are lost when the coordinator changes, and their steps would stay open for ever.
constexpr std::size_t max_open_steps = 64;

Duration total(const StepTiming::Times& times) {
  return std::accumulate(times.begin(), times.end(), Duration());
}

/// For an even count, it is the lower of the two middle items.
template <class Items, class Key>
auto median(Items items, Key key) {
  const auto middle = items.begin() + (std::ssize(items) - 1) / 2;
  std::ranges::nth_element(items, middle, {}, key);
  return *middle;
}

/// An upper bound on what the step would have taken with that many microbatches. It is only a bound
/// because some of the compute time does not scale.
StepTiming::Times with_share(const StepTiming& timing, int microbatches) {
  StepTiming::Times times = timing.own;
  if (timing.microbatches >= microbatches) return times;
  const Duration each =
      std::min(times[0] / timing.microbatches, Duration::max() / 2 / microbatches);
  times[0] = each * microbatches;
  return times;
}

}  // namespace

std::vector<Stragglers::Change> Stragglers::add(MemberId member, Rank rank,
                                                const StepTiming& timing, int world,
                                                const MeshShape& shape) {
  if (open_.size() > max_open_steps) open_.erase(open_.begin());
  std::map<Rank, Sample>& samples = open_[timing.step];
  samples[rank] = {member, timing};
  if (std::ssize(samples) < world) return {};

  // Data-parallel replicas do the same work, so they are compared. If there are none, the ranks of
  // a tensor-parallel group are.
  const Mesh mesh(world, shape);
  const bool has_replicas = mesh.dp() > shape.ep;
  std::map<std::array<int, 4>, std::vector<const Sample*>> cohorts;
  for (const auto& [holder, sample] : samples) {
    const Coordinates at = mesh.coordinates(holder);
    cohorts[{at.pp, at.cp, at.ep, has_replicas ? at.tp : 0}].push_back(&sample);
  }
  std::vector<Change> changes;
  for (const auto& [work, cohort] : cohorts) compare(cohort, changes);
  open_.erase(open_.begin(), open_.upper_bound(timing.step));
  return changes;
}

/// Compares each rank with the median of the ranks that have as many microbatches, itself included.
/// That does no harm, because a late rank is above the median. A rank whose number of microbatches
/// is unique is compared with all the others, scaled to its number.
void Stragglers::compare(std::span<const Sample* const> cohort, std::vector<Change>& changes) {
  std::map<int, int> ranks_by_share;
  for (const Sample* sample : cohort) ++ranks_by_share[sample->timing.microbatches];
  for (const auto& [share, ranks] : ranks_by_share) {
    std::vector<StepTiming::Times> peers;
    for (const Sample* sample : cohort) {
      const int other = sample->timing.microbatches;
      if (other == share || (ranks == 1 && other > 0)) {
        peers.push_back(with_share(sample->timing, share));
      }
    }
    const StepTiming::Times usual = median(std::move(peers), total);
    for (const Sample* sample : cohort) {
      if (sample->timing.microbatches == share) judge(*sample, usual, changes);
    }
  }
}

void Stragglers::judge(const Sample& sample, const StepTiming::Times& usual,
                       std::vector<Change>& changes) {
  const StepTiming& timing = sample.timing;
  Excess excess;
  std::ranges::transform(timing.own, usual, excess.times.begin(), std::minus());
  const Duration time = total(excess.times);
  excess.ratio = 1.0 * time / std::max(total(usual), late_time);
  const bool is_late = excess.ratio >= late_ratio && time >= late_time &&
                       time >= late_share_of_step * (total(timing.own) + timing.waited);
  if (!is_late && !records_.contains(sample.member)) return;

  Record& record = records_[sample.member];
  record.score = std::min(record.score + (is_late ? 1 : -on_time_credit), max_score);
  if (record.score <= 0) {
    records_.erase(sample.member);
    if (named_.erase(sample.member) != 0) changes.push_back({sample.member});
    return;
  }
  record.recent.push_back(excess);
  if (std::ssize(record.recent) > naming_score) record.recent.pop_front();
  if (record.score < naming_score) return;
  const Lateness lateness = summarise(record.recent);
  if (lateness.ratio < naming_ratio) return;
  if (named_.insert_or_assign(sample.member, lateness).second) {
    changes.push_back({sample.member, lateness});
  }
}

Stragglers::Lateness Stragglers::summarise(const std::deque<Excess>& recent) {
  StepTiming::Times by_phase{};
  for (std::size_t i = 0; i < by_phase.size(); ++i) {
    by_phase[i] = median(recent, [i](const Excess& each) { return each.times[i]; }).times[i];
  }
  return {total(median(recent, [](const Excess& each) { return total(each.times); }).times),
          median(recent, &Excess::ratio).ratio,
          StepTiming::phases[std::ranges::max_element(by_phase) - by_phase.begin()]};
}

void Stragglers::adopt(const View& view) {
  open_.clear();
  const auto is_gone = [&](const auto& entry) { return !view.has_rank(entry.first); };
  std::erase_if(records_, is_gone);
  std::erase_if(named_, is_gone);
}

}  // namespace regroup::protocol
