#include "tools/report/history.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "tools/report/launch.hpp"

namespace regroup::report {
namespace {

using namespace trace;

std::int64_t launch_of(const JournalFile& journal) { return journal.identity.launch; }

/// `journals` must be sorted by launch.
std::vector<std::span<const JournalFile>> split_launches(std::span<const JournalFile> journals) {
  std::vector<std::span<const JournalFile>> launches;
  while (!journals.empty()) {
    const auto end = std::ranges::upper_bound(journals, launch_of(journals.front()), {}, launch_of);
    launches.push_back(journals.first(end - journals.begin()));
    journals = journals.subspan(launches.back().size());
  }
  return launches;
}

/// Whether the launch began at a later step than 1, and so from a checkpoint.
bool has_resumed(std::span<const JournalFile> launch) {
  std::optional<std::int64_t> first;
  for (const JournalFile& journal : launch) {
    const auto note = [&](std::int64_t step) { first = std::min(first.value_or(step), step); };
    journal.each<Discarded>([&](Duration, const Discarded& attempt) { note(attempt.step); });
    journal.each<Steps>([&](Duration, const Steps& steps) {
      if (steps.count > 0) note(steps.last - steps.count + 1);
    });
  }
  return first > 1;
}

/// Keeps only the last launch and those that it has resumed from. Returns how many launches were
/// dropped.
std::size_t drop_other_jobs(std::vector<JournalFile>& journals) {
  std::vector<std::span<const JournalFile>> earlier = split_launches(journals);
  while (earlier.size() > 1 && has_resumed(earlier.back())) earlier.pop_back();
  if (earlier.empty()) return 0;
  journals.erase(journals.begin(), journals.begin() + (earlier.back().data() - journals.data()));
  return earlier.size() - 1;
}

/// For each generation, the job's progress is taken from the member that recorded the most steps.
void add_progress(const Launch& launch, std::vector<StepRun>& progress) {
  std::map<Generation, int> worlds;
  launch.each<RankAssigned>([&](const JournalFile&, Seconds, const RankAssigned& assigned) {
    worlds[assigned.generation] = assigned.world;
  });
  const auto steps_in = [](const std::vector<StepRun>& runs) {
    return runs.empty() ? -1 : runs.back().last_step - runs.front().first_step;
  };
  std::map<Generation, std::vector<StepRun>> longest;
  for (const MemberRecord& record : launch.records) {
    std::map<Generation, std::vector<StepRun>> own;
    for (const Segment& segment : record.segments) {
      if (segment.kind != Segment::Kind::steps) continue;
      std::vector<StepRun>& runs = own[segment.generation];
      // The gap between two steps counts as work, because the job publishes the first step then.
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
  launch.each<Steps>([&](const JournalFile&, Seconds time, const Steps& steps) {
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
    const double share = static_cast<double>(redone_from - run->first_step) / run->steps();
    kept += (run->end - run->begin) * std::clamp(share, 0.0, 1.0);
    redone_from = std::min(redone_from, run->first_step);
  }
  Seconds end = history.progress.back().end;
  for (const Incident& incident : history.incidents) end = std::max(end, incident.end);
  const Seconds whole = end - history.progress.front().begin;
  return whole > 0 ? std::optional(std::clamp(kept / whole, 0.0, 1.0)) : std::nullopt;
}

}  // namespace

Seconds Incident::duration() const {
  Seconds sum = 0;
  for (const auto& [name, seconds] : phases) sum += seconds;
  return sum;
}

const MemberRecord* Launch::record_of(MemberId member) const {
  const auto found = std::ranges::lower_bound(
      records, member, {}, [](const MemberRecord& each) { return each.identity.member; });
  return found != records.end() && found->identity.member == member ? &*found : nullptr;
}

std::optional<std::pair<Seconds, Ended>> Launch::ending() const {
  std::optional<std::pair<Seconds, Ended>> of_job;
  std::optional<std::pair<Seconds, Ended>> of_last_rank;
  each<Ended>([&](const JournalFile& journal, Seconds time, const Ended& ended) {
    if (!journal.is_member()) of_job = {time, ended};
    // With no coordinator left, members stop by themselves, and their endings stand for the job's.
    // An eviction, a drain or a refusal ends only that member.
    const MemberRecord* record = record_of(journal.identity.member);
    const bool is_shared = ended.reason != "evicted" && ended.reason != "drained" &&
                           ended.reason != "refused" && record != nullptr && !record->ranks.empty();
    // One rank's finish says nothing about the other ranks, so any other ending outweighs it.
    const auto weight = [](Seconds at, const Ended& end) {
      return std::pair(end.reason != "finished", at);
    };
    if (is_shared && (!of_last_rank ||
                      weight(time, ended) > weight(of_last_rank->first, of_last_rank->second))) {
      of_last_rank = {time, ended};
    }
  });
  const auto outlives = [&](const MemberRecord& record) {
    return record.journal != nullptr && !record.ending && record.end > of_last_rank->first;
  };
  if (of_last_rank && std::ranges::any_of(records, outlives)) of_last_rank.reset();
  // For a stop, a member's message is preferred, because it says whether the checkpoint is
  // complete.
  return of_last_rank && (!of_job || of_job->second.reason == "stopped") ? of_last_rank : of_job;
}

History::History(const std::filesystem::path& run_dir, bool all)
    : folder(run_dir), journals(read_journals(run_dir, flaws)) {
  name = std::filesystem::canonical(run_dir).filename();
  std::ranges::stable_sort(journals, {}, launch_of);
  if (const std::size_t others = all ? 0 : drop_other_jobs(journals); others > 0) {
    flaws.push_back(
        fmt::format("earlier launches in this folder are left out ({}); --all shows them", others));
  }
  clocks = Clocks(journals);

  std::vector<Launch> found;
  for (const std::span<const JournalFile> own : split_launches(journals)) {
    found.push_back({++launches, own, clocks});
    std::ranges::move(make_member_records(found.back()), std::back_inserter(records));
  }
  for (Launch& launch : found) {
    launch.records = {std::ranges::lower_bound(records, launch.number, {}, &MemberRecord::launch),
                      std::ranges::upper_bound(records, launch.number, {}, &MemberRecord::launch)};
    find_incidents(launch, *this);
    add_progress(launch, progress);
    add_scalars(launch, scalars);
    const auto end = launch.ending();
    ending = end ? std::optional(end->second) : std::nullopt;
  }

  std::ranges::stable_sort(incidents, {}, &Incident::time);
  std::ranges::stable_sort(changes, {}, &Change::time);
  for (auto& [scalar, samples] : scalars) std::ranges::stable_sort(samples, {}, &Sample::time);
  for (const MemberRecord& record : records) duration = std::max(duration, record.end);
  for (const Incident& incident : incidents) duration = std::max(duration, incident.end);
  goodput = goodput_of(*this);
}

}  // namespace regroup::report
