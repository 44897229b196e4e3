#pragma once

#include <string>
#include <vector>

#include "bench/perf/measure.hpp"

// Each function here returns one or more whole lines.

namespace perf {

/// The columns of nccl-tests.
std::string table_header(const Collective& collective, int ranks);

/// `forms` holds the case's measurement out of place, in place, or both.
std::string table_line(const Case& test, const std::vector<Measurement>& forms);

std::string json_line(const Case& test, const Measurement& measurement);

}  // namespace perf
