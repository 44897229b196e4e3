#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "regroup/export.h"

namespace regroup {

enum class LogLevel : std::uint8_t { debug, info, warning, error };

/// Takes one line of Regroup's log, with no time, level or line break in it.
using LogSink = std::function<void(LogLevel level, std::string_view line)>;

/// Sends this process's lines to `sink` in place of standard error; an empty sink undoes that.
/// REGROUP_LOG_LEVEL still decides which lines are logged. Any thread, at any time.
///
/// The sink runs on whichever thread logs, and may run on several at once. The thread that sends
/// heartbeats is one of them, so the sink must not block for long, nor use a Job. If the sink
/// throws, the line goes to standard error. A call of the sink may still be under way after the
/// sink has been replaced, so the sink should own what it uses.
REGROUP_API void set_log_sink(LogSink sink);

}  // namespace regroup
