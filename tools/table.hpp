#pragma once

#include <map>
#include <string>
#include <vector>

namespace regroup::tools {

using Row = std::vector<std::string>;

/// Prints aligned columns to standard output. The last cell of a row may be of any length.
void print_table(const std::vector<Row>& rows);

/// Appends `item` to a list that is separated by commas.
inline void append_item(std::string& list, const std::string& item) {
  list += (list.empty() ? "" : ", ") + item;
}

/// As in "2 died, 1 hung", or "none".
std::string format_counts(const std::map<std::string, std::int64_t>& counts);

}  // namespace regroup::tools
