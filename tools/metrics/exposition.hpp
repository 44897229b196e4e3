#pragma once

#include <optional>
#include <string>

#include "src/trace/status.hpp"

namespace regroup::metrics {

/// Prometheus's text format, version 0.0.4. With no status, it only says that the job is not up.
std::string expose(const std::optional<trace::Status>& status);

}  // namespace regroup::metrics
