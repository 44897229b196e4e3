#pragma once

#include <fmt/core.h>

#include <utility>

#include "regroup/errors.hpp"

/// Aborts the process, in release builds too, if one of Regroup's own invariants is broken.
#define REGROUP_CHECK(condition) \
  ((condition) ? void() : ::regroup::check_failed(#condition, __FILE__, __LINE__))

namespace regroup {

[[noreturn]] void check_failed(const char* condition, const char* file, int line) noexcept;

/// Throws UsageError with the formatted message unless `condition` holds. It is for a caller's
/// mistakes.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) [[unlikely]] {
    throw UsageError(fmt::format(format, std::forward<Args>(args)...));
  }
}

}  // namespace regroup
