#pragma once

#include <string>
#include <string_view>

#include "tools/report/history.hpp"

namespace regroup::report {

/// One HTML page that loads nothing and has no script.
std::string make_page(const History& history);

// The parts of the page.

/// Escapes any bytes for use as text, in an element or in a quoted attribute.
std::string html(std::string_view text);

/// The charts and one row for each member, over one time axis.
std::string make_timeline(const History& history);

extern const std::string_view page_style;

}  // namespace regroup::report
