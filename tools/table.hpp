#pragma once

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

}  // namespace regroup::tools
