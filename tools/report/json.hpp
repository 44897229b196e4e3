#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "tools/report/history.hpp"

namespace regroup::report {

/// A list of objects, as `regroup explain --json` prints it.
std::string incidents_to_json(const History& history);

/// One line of `regroup flight --json`. The member must have a journal.
std::string flight_to_json(const History& history, const MemberRecord& record,
                           const trace::Flight& flight);

/// Writes Chrome's trace event format, which Perfetto opens. The trace may be large, so `write`
/// gets it in chunks.
void write_trace(const History& history, const std::function<void(std::string_view)>& write);

/// Replaces each byte that is not valid UTF-8 with U+FFFD.
std::string valid_utf8(std::string_view text);

}  // namespace regroup::report
