#include "tools/report/history.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "tools/report/launch.hpp"

namespace regroup::report {
namespace {

using namespace trace;

std::int64_t launch_of(const Source& source) { return source.identity.launch; }

/// `sources` are sorted by launch.
std::vector<std::span<const Source>> split_launches(std::span<const Source> sources) {
  std::vector<std::span<const Source>> launches;
  while (!sources.empty()) {
    const auto end = std::ranges::upper_bound(sources, launch_of(sources.front()), {}, launch_of);
    launches.push_back(sources.first(end - sources.begin()));
    sources = sources.subspan(launches.back().size());
  }
  return launches;
}

/// Whether its first step was not the job's.
bool has_resumed(std::span<const Source> launch) {
  std::optional<std::int64_t> first;
  for (const Source& source : launch) {
    const auto note = [&](std::int64_t step) { first = std::min(first.value_or(step), step); };
    source.each<Discarded>([&](Duration, const Discarded& attempt) { note(attempt.step); });
    source.each<Steps>([&](Duration, const Steps& steps) {
      if (steps.count > 0) note(steps.last - steps.count + 1);
    });
  }
  return first > 1;
}

/// Returns how many launches it has dropped.
std::size_t drop_other_jobs(std::vector<Source>& sources) {
  std::vector<std::span<const Source>> earlier = split_launches(sources);
  while (earlier.size() > 1 && has_resumed(earlier.back())) earlier.pop_back();
  if (earlier.empty()) return 0;
  sources.erase(sources.begin(), sources.begin() + (earlier.back().data() - sources.data()));
  return earlier.size() - 1;
}

/// In each generation, the member that has seen most of it speaks for the job.
void add_progress(const Launch& launch, std::vector<Progress>& progress) {
  std::map<Generation, int> worlds;
  launch.each<RankAssigned>([&](const Source&, Seconds, const RankAssigned& seated) {
    worlds[seated.generation] = seated.world;
  });
  const auto steps_in = [](const std::vector<Progress>& runs) {
    return runs.empty() ? -1 : runs.back().last_step - runs.front().first_step;
  };
  std::map<Generation, std::vector<Progress>> longest;
  for (const Lane& lane : launch.lanes) {
    std::map<Generation, std::vector<Progress>> own;
    for (const Segment& segment : lane.segments) {
      if (segment.kind != Segment::Kind::steps) continue;
      std::vector<Progress>& runs = own[segment.generation];
      // Between two steps the job publishes the first, which is work too.
      runs.push_back({runs.empty() ? segment.begin : runs.back().end, segment.end,
                      segment.first_step, segment.last_step, worlds[segment.generation],
                      runs.empty()});
    }
    for (auto& [generation, runs] : own) {
      if (steps_in(runs) > steps_in(longest[generation])) longest[generation] = std::move(runs);
    }
  }
  for (const auto& [generation, runs] : longest) {
    progress.insert(progress.end(), runs.begin(), runs.end());
  }
}

void add_scalars(const Launch& launch, std::map<std::string, std::vector<Sample>>& scalars) {
  std::map<std::string, std::map<std::pair<Generation, std::int64_t>, Sample>> found;
  launch.each<Steps>([&](const Source&, Seconds time, const Steps& steps) {
    for (const auto& [name, summary] : steps.scalars) {
      found[name]
          .try_emplace({steps.generation, steps.last}, Sample{time, steps.last})
          .first->second.summary.add(summary);
    }
  });
  for (const auto& [name, samples] : found) {
    for (const auto& [when, sample] : samples) scalars[name].push_back(sample);
  }
}

std::optional<double> goodput_of(const History& history) {
  if (history.progress.empty()) return std::nullopt;
  Seconds kept = 0;
  std::int64_t redone_from = std::numeric_limits<std::int64_t>::max();
  for (auto run = history.progress.rbegin(); run != history.progress.rend(); ++run) {
    const auto steps = static_cast<double>(run->last_step - run->first_step) + 1;
    const double share = static_cast<double>(redone_from - run->first_step) / steps;
    kept += (run->end - run->begin) * std::clamp(share, 0.0, 1.0);
    redone_from = std::min(redone_from, run->first_step);
  }
  Seconds end = history.progress.back().end;
  for (const Incident& incident : history.incidents) end = std::max(end, incident.end);
  const Seconds whole = end - history.progress.front().begin;
  return whole > 0 ? std::optional(std::clamp(kept / whole, 0.0, 1.0)) : std::nullopt;
}

}  // namespace

std::optional<std::pair<Seconds, Ended>> Launch::ending() const {
  std::optional<std::pair<Seconds, Ended>> of_job;
  std::optional<std::pair<Seconds, Ended>> of_last_rank;
  each<Ended>([&](const Source& source, Seconds time, const Ended& ended) {
    if (!source.is_member()) of_job = {time, ended};
    // With no coordinator left, members stop by themselves. Other ends are one member's alone.
    const Lane* lane = lane_of(source.identity.member);
    const bool is_shared = ended.reason != "evicted" && ended.reason != "drained" &&
                           ended.reason != "refused" && lane != nullptr && !lane->ranks.empty();
    // That one rank has finished says nothing of the others.
    const auto weight = [](Seconds at, const Ended& end) {
      return std::pair(end.reason != "finished", at);
    };
    if (is_shared && (!of_last_rank ||
                      weight(time, ended) > weight(of_last_rank->first, of_last_rank->second))) {
      of_last_rank = {time, ended};
    }
  });
  const auto outlives = [&](const Lane& lane) {
    return lane.source != nullptr && !lane.ending && lane.end > of_last_rank->first;
  };
  if (of_last_rank && std::ranges::any_of(lanes, outlives)) of_last_rank.reset();
  // A member's words say whether the checkpoint was whole.
  return of_last_rank && (!of_job || of_job->second.reason == "stopped") ? of_last_rank : of_job;
}

History::History(const std::filesystem::path& run_dir, bool all)
    : folder(run_dir), sources(read_sources(run_dir, flaws)) {
  name = std::filesystem::canonical(run_dir).filename();
  std::ranges::stable_sort(sources, {}, launch_of);
  if (const std::size_t others = all ? 0 : drop_other_jobs(sources); others > 0) {
    flaws.push_back(
        fmt::format("earlier launches in this folder are left out ({}); --all shows them", others));
  }
  clocks = Clocks(sources);

  std::vector<Launch> found;
  for (const std::span<const Source> own : split_launches(sources)) {
    found.push_back({++launches, own, clocks});
    std::ranges::move(make_lanes(found.back()), std::back_inserter(lanes));
  }
  for (Launch& launch : found) {
    launch.lanes = {std::ranges::lower_bound(lanes, launch.number, {}, &Lane::launch),
                    std::ranges::upper_bound(lanes, launch.number, {}, &Lane::launch)};
    find_incidents(launch, *this);
    add_progress(launch, progress);
    add_scalars(launch, scalars);
    const auto end = launch.ending();
    ending = end ? std::optional(end->second) : std::nullopt;
  }

  std::ranges::stable_sort(incidents, {}, &Incident::time);
  std::ranges::stable_sort(changes, {}, &Change::time);
  for (auto& [scalar, samples] : scalars) std::ranges::stable_sort(samples, {}, &Sample::time);
  for (const Lane& lane : lanes) duration = std::max(duration, lane.end);
  for (const Incident& incident : incidents) duration = std::max(duration, incident.end);
  goodput = goodput_of(*this);
}

}  // namespace regroup::report
