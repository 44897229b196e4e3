#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "src/trace/events.hpp"

/// The format of a journal's files: JSON lines, of which the first is a Preamble and the rest are
/// events. A later release may add events and fields without changing the version.
namespace regroup::trace {

inline constexpr std::string_view folder_name = "trace";
inline constexpr std::string_view journal_suffix = ".jsonl";
inline constexpr std::string_view older_journal_suffix = ".old";
inline constexpr std::string_view flight_suffix = ".flight";

inline constexpr std::size_t max_text_bytes = 2000;
inline constexpr std::size_t max_stack_bytes = 64 << 10;
inline constexpr std::size_t max_line_bytes = 1 << 20;
/// A journal that grows past this is renamed to the older suffix, and a new file begins.
inline constexpr std::size_t max_journal_bytes = 16 << 20;

struct Preamble {
  std::string role;  ///< "member" or "coordinator".
  std::string host;
  int pid = 0;
  std::string clock;  ///< Equal for processes that read the same monotonic clock.
  Duration time{};
  Duration wall{};  ///< The wall clock's reading at `time`, counted from 1970.
};

struct Stamped {
  Duration time{};
  Event event;
};

/// The result has no line break. Texts are cut at the limits above, and bytes that are not UTF-8
/// are replaced.
std::string to_line(const Preamble& preamble);
std::string to_line(const Stamped& stamped);

/// Throws std::runtime_error unless `line` is a preamble of this version.
Preamble parse_preamble(std::string_view line);

/// Empty for an event of a later release. Throws std::runtime_error for a damaged line.
std::optional<Stamped> parse_event(std::string_view line);

}  // namespace regroup::trace
