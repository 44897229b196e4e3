#include "recovery/protocol/coordinator/stragglers.hpp"

#include <algorithm>
#include <numeric>

namespace regroup::protocol {
namespace {

using namespace std::chrono_literals;

// A step is late by at least these: a share of the peers' own time, a time, and a share of the
// whole step, of which the host's own time is little if a device does the work.
constexpr double late_ratio = 0.1;
constexpr Duration late_time = 300us;
constexpr double late_share_of_step = 0.02;

/// To be named, a rank's median step must be late by this too.
constexpr double naming_ratio = 0.15;
constexpr int forgiveness = 3;
constexpr int most_score = 2 * Stragglers::naming_score;

/// Laps are lost when the coordinator changes, and their steps stay open.
constexpr std::size_t most_open_steps = 64;

Duration total(const StepTiming::Times& times) {
  return std::accumulate(times.begin(), times.end(), Duration());
}

/// The lower of the two middle ones.
template <class Items, class Key>
auto median(Items items, Key key) {
  const auto middle = items.begin() + (std::ssize(items) - 1) / 2;
  std::ranges::nth_element(items, middle, {}, key);
  return *middle;
}

/// At most what `lap` would have taken with that many microbatches, as some time does not scale.
StepTiming::Times with_share(const StepTiming& lap, int microbatches) {
  StepTiming::Times times = lap.own;
  if (lap.microbatches >= microbatches) return times;
  const Duration each = std::min(times[0] / lap.microbatches, Duration::max() / 2 / microbatches);
  times[0] = each * microbatches;
  return times;
}

}  // namespace

std::vector<Stragglers::News> Stragglers::hear(MemberId member, Rank rank, const StepTiming& lap,
                                               int world, const MeshShape& shape) {
  if (open_.size() > most_open_steps) open_.erase(open_.begin());
  std::map<Rank, Sample>& samples = open_[lap.step];
  samples[rank] = {member, lap};
  if (std::ssize(samples) < world) return {};

  // Data-parallel twins do the same work. Failing those, so do the slices of a tensor.
  const Mesh mesh(world, shape);
  const bool has_twins = mesh.dp() > shape.ep;
  std::map<std::array<int, 4>, std::vector<const Sample*>> cohorts;
  for (const auto& [holder, sample] : samples) {
    const Coordinates at = mesh.coordinates(holder);
    cohorts[{at.pp, at.cp, at.ep, has_twins ? at.tp : 0}].push_back(&sample);
  }
  std::vector<News> news;
  for (const auto& [model_coords, cohort] : cohorts) compare(cohort, news);
  open_.erase(open_.begin(), open_.upper_bound(lap.step));
  return news;
}

/// A rank is among those whose median it is held to. If it is late, that is a peer's time. Only
/// one whose share no other has is held to ranks with other shares.
void Stragglers::compare(std::span<const Sample* const> cohort, std::vector<News>& news) {
  std::map<int, int> ranks_by_share;
  for (const Sample* sample : cohort) ++ranks_by_share[sample->lap.microbatches];
  for (const auto& [share, ranks] : ranks_by_share) {
    std::vector<StepTiming::Times> peers;
    for (const Sample* sample : cohort) {
      const int other = sample->lap.microbatches;
      if (other == share || (ranks == 1 && other > 0)) {
        peers.push_back(with_share(sample->lap, share));
      }
    }
    const StepTiming::Times usual = median(std::move(peers), total);
    for (const Sample* sample : cohort) {
      if (sample->lap.microbatches == share) judge(*sample, usual, news);
    }
  }
}

void Stragglers::judge(const Sample& sample, const StepTiming::Times& usual,
                       std::vector<News>& news) {
  const StepTiming& lap = sample.lap;
  Excess excess;
  std::ranges::transform(lap.own, usual, excess.times.begin(), std::minus());
  const Duration time = total(excess.times);
  excess.ratio = 1.0 * time / std::max(total(usual), late_time);
  const bool is_late = excess.ratio >= late_ratio && time >= late_time &&
                       time >= late_share_of_step * (total(lap.own) + lap.waited);
  if (!is_late && !records_.contains(sample.member)) return;

  Record& record = records_[sample.member];
  record.score = std::min(record.score + (is_late ? 1 : -forgiveness), most_score);
  if (record.score <= 0) {
    records_.erase(sample.member);
    if (named_.erase(sample.member) != 0) news.push_back({sample.member});
    return;
  }
  record.recent.push_back(excess);
  if (std::ssize(record.recent) > naming_score) record.recent.pop_front();
  if (record.score < naming_score) return;
  const Lateness lateness = summarise(record.recent);
  if (lateness.ratio < naming_ratio) return;
  if (named_.insert_or_assign(sample.member, lateness).second) {
    news.push_back({sample.member, lateness});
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
  const auto is_gone = [&](const auto& entry) {
    return view.index_of(entry.first).value_or(view.world()) >= view.world();
  };
  std::erase_if(records_, is_gone);
  std::erase_if(named_, is_gone);
}

}  // namespace regroup::protocol
