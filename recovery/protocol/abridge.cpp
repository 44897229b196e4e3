#include "recovery/protocol/abridge.hpp"

#include <algorithm>
#include <utility>

namespace regroup::protocol {

void abridge(Report& report, const std::vector<StateDeclaration>& known) {
  std::vector<StateDeclaration>& states = report.declaration.states;
  std::vector<Range>& runs = report.whole_states;
  std::erase_if(report.holdings, [&](const Holding& holding) {
    if (holding.stable_id != no_stable_id ||
        holding.range != Range{0, states.at(holding.state).count}) {
      return false;
    }
    if (runs.empty() || runs.back().end != holding.state) runs.push_back({holding.state, 0});
    runs.back().end = holding.state + 1;
    return true;
  });
  report.has_same_states = states == known;
  if (report.has_same_states) states = {};
}

bool expand(Report& report, const std::vector<StateDeclaration>& known) {
  std::vector<StateDeclaration>& states = report.declaration.states;
  if (std::exchange(report.has_same_states, false)) states = known;
  std::uint64_t next = 0;
  for (const Range run : std::exchange(report.whole_states, {})) {
    if (run.begin < next || run.end > states.size()) return false;
    for (next = run.begin; next < run.end; ++next) {
      report.holdings.push_back(
          {static_cast<std::uint32_t>(next), no_stable_id, {0, states[next].count}});
    }
  }
  std::ranges::stable_sort(report.holdings, {}, &Holding::state);
  return std::ranges::all_of(report.holdings, [&](const Holding& holding) {
    return holding.state < states.size() && holding.range.begin <= holding.range.end &&
           holding.range.end <= states[holding.state].count;
  });
}

}  // namespace regroup::protocol
