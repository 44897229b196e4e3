#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "tools/report/history.hpp"

namespace regroup::report {

/// A list of objects, as `regroup explain --json` prints it.
std::string incidents_to_json(const History& history);

/// One line of `regroup flight --json`. The lane has a source.
std::string flight_to_json(const History& history, const MemberRecord& record,
                           const trace::Flight& flight);

/// Chrome's trace event format, which Perfetto opens. It comes in pieces, as it may be large.
void write_trace(const History& history, const std::function<void(std::string_view)>& write);

/// With U+FFFD for each byte that is not UTF-8.
std::string valid_utf8(std::string_view text);

}  // namespace regroup::report
