#include "tools/report/clocks.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "src/trace/clock.hpp"

namespace regroup::report {
namespace {

using namespace trace;

/// An event that all members see at about the same time: a launch, a generation, and either a
/// step's commit or the generation's start.
using Instant = std::tuple<std::int64_t, Generation, std::int64_t>;
using Readings = std::map<Instant, Seconds>;

constexpr std::int64_t generation_start = -1;

/// A shift is the median over this many instants, because a busy host may record any single one
/// late.
constexpr std::size_t instants_per_shift = 64;

/// One monotonic clock, with its reading at each instant that it has seen.
struct Clock {
  std::string name;
  Seconds wall_shift = 0;
  Readings readings = {};
};

std::vector<Clock> gather(std::span<const JournalFile> journals, Seconds epoch) {
  std::vector<Clock> clocks;
  std::map<std::string, std::size_t> indices;
  for (const JournalFile& journal : journals) {
    const Preamble& preamble = journal.preamble;
    const auto [index, is_new] = indices.emplace(preamble.clock, clocks.size());
    if (is_new)
      clocks.push_back({preamble.clock, seconds(preamble.wall) - epoch - seconds(preamble.time)});
    const auto note = [&, &readings = clocks[index->second].readings](
                          Duration time, Generation generation, std::int64_t step) {
      readings.emplace(Instant{journal.identity.launch, generation, step}, seconds(time));
    };
    journal.each<RankAssigned>(
        [&](Duration t, const RankAssigned& e) { note(t, e.generation, generation_start); });
    journal.each<Decided>(
        [&](Duration t, const Decided& e) { note(t, e.generation, generation_start); });
    journal.each<Steps>([&](Duration t, const Steps& e) {
      if (e.count > 0) note(t, e.generation, e.last);
    });
  }
  std::ranges::stable_sort(clocks, std::greater(),
                           [](const Clock& c) { return c.readings.size(); });
  return clocks;
}

/// The shifts that align `clock` with the `known` times. Empty if the two share no instant.
Clocks::Shifts fit(const Clock& clock, const Readings& known) {
  std::vector<std::pair<Seconds, Seconds>> shifts;
  for (const auto& [instant, reading] : clock.readings) {
    const auto found = known.find(instant);
    if (found != known.end()) shifts.emplace_back(reading, found->second - reading);
  }
  Clocks::Shifts fitted;
  for (std::span rest(shifts); !rest.empty();) {
    const auto part =
        rest.first(rest.size() < 2 * instants_per_shift ? rest.size() : instants_per_shift);
    rest = rest.subspan(part.size());
    const Seconds from = part.front().first;
    std::ranges::sort(part, {}, &std::pair<Seconds, Seconds>::second);
    fitted[from] = part[part.size() / 2].second;
  }
  return fitted;
}

Seconds shifted(const Clocks::Shifts& shifts, Seconds reading) {
  const auto next = shifts.upper_bound(reading);
  if (next == shifts.begin()) return reading + next->second;
  const auto& [from, shift] = *std::prev(next);
  if (next == shifts.end()) return reading + shift;
  return reading + std::lerp(shift, next->second, (reading - from) / (next->first - from));
}

}  // namespace

Clocks::Clocks(std::span<const JournalFile> journals) {
  if (journals.empty()) return;
  epoch_ = seconds(journals.front().preamble.wall);
  Readings known;
  for (std::vector<Clock> left = gather(journals, epoch_); !left.empty();) {
    Shifts shifts;
    auto next = std::ranges::find_if(left, [&](const Clock& clock) {
      shifts = fit(clock, known);
      return !shifts.empty();
    });
    if (next == left.end()) {
      next = left.begin();
      shifts = {{0, next->wall_shift}};
    }
    for (const auto& [instant, reading] : next->readings) {
      known.emplace(instant, shifted(shifts, reading));
    }
    shifts_[next->name] = std::move(shifts);
    left.erase(next);
  }

  std::vector<Seconds> starts;
  for (const JournalFile& journal : journals) starts.push_back(at(journal, journal.preamble.time));
  origin_ = std::ranges::min(starts);
}

Seconds Clocks::at(const JournalFile& journal, Duration time) const {
  return shifted(shifts_.at(journal.preamble.clock), seconds(time)) - origin_;
}

}  // namespace regroup::report
