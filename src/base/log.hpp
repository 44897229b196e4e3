#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

namespace regroup::log {

enum class Level { debug, info, warning, error };

/// Writes one line to the application's log sink or else to standard error, if REGROUP_LOG_LEVEL
/// lets it through. Any thread.
void write(Level level, std::string_view line) noexcept;

/// Escapes control characters, so that text from a user or a peer cannot break a log line.
std::string printable(std::string_view text);

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::debug, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::info, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::warning, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void error(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::error, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace regroup::log
