#pragma once

#include <string>
#include <string_view>

#include "tools/report/history.hpp"

namespace regroup::report {

/// One HTML page that loads nothing and has no script.
std::string make_page(const History& history);

// Its parts.

/// Makes any bytes text, in an element or in a quoted attribute.
std::string html(std::string_view text);

/// The charts and the lanes, over one axis of time.
std::string make_timeline(const History& history);

extern const std::string_view page_style;

}  // namespace regroup::report
