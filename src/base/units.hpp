#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/options.hpp"

// Parsing of the text that people type, and formatting of the text that they read.

namespace regroup {

/// Drops white space at both ends, including the no-break spaces that pasted text may have.
std::string_view trim(std::string_view text) noexcept;

/// The parts between the separators, each trimmed, without the empty ones.
std::vector<std::string_view> split(std::string_view text, char separator);

/// Lowers ASCII letters, whatever the locale.
std::string to_lower(std::string_view text);

/// Quotes untrusted text for a message. The text is escaped, and cut short if it is long.
std::string quote(std::string_view text);

/// Reads a decimal whole number from `min` to `max`. Throws UsageError.
std::int64_t parse_integer(std::string_view text, std::int64_t min, std::int64_t max);

/// Reads "250ms", "1.5 s", "10min", "2h" or "1m30s"; a bare number is seconds. Throws UsageError.
Duration parse_duration(std::string_view text);

/// Reads "64M", "1.5 GiB" or "10kB"; a bare number is bytes. K, M and G alone, or with "iB", are
/// powers of 1024; with "B" they are powers of 1000. Throws UsageError.
std::uint64_t parse_size(std::string_view text);

/// Formats to about three digits: "3.2 ms", "1.5 s", "10 min". parse_duration() accepts the result.
std::string format_duration(Duration duration);

/// Formats to about three digits: "512 B", "1.5 GiB". parse_size() accepts the result.
std::string format_size(std::uint64_t bytes);

}  // namespace regroup
