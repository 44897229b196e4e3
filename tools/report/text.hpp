#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tools/report/history.hpp"

// The phrases that `regroup explain`, the page and the trace share. Text from a job passes through
// unchanged, so the caller must escape the result.

namespace regroup::report {

/// "1 step", "1,024 steps".
std::string count_of(std::int64_t count, std::string_view noun);
std::string with_commas(std::int64_t number);

std::string format_seconds(Seconds seconds);

/// "2026-03-01T12:30:00.250Z", for a time in the run.
std::string format_date(const History& history, Seconds time);

/// "rank 2 died in step 80".
std::string headline(const Incident& incident);

/// The strategy of the last decision. With no decision, "unknown" if the job recovered, else
/// "none".
std::string strategy_of(const Incident& incident);

/// Labelled lines: each culprit and its evidence, the strategy and the cost.
std::vector<std::pair<std::string, std::string>> details_of(const Incident& incident);

/// "member 3", with its launch if there are several.
std::string name_of(const History& history, const MemberRecord& record);

/// "rank 2", "rank 3 → 2", "spare".
std::string ranks_of(const MemberRecord& record);

/// "process 4711 on node1, device 0".
std::string location_of(const trace::Joined& identity);

/// "step 7", "steps 8–15", "recovery: repair".
std::string title_of(const Segment& segment);

/// "finished", "stopped: ...", or a note that the journals have no ending.
std::string outcome_of(const History& history);

}  // namespace regroup::report
