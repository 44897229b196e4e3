#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "src/trace/flight_recorder.hpp"
#include "src/trace/format.hpp"

namespace regroup::report {

/// The journal of one member or coordinator.
struct JournalFile {
  std::string stem;  ///< The path of its files, without their suffixes.
  trace::Preamble preamble;
  trace::Joined identity;              ///< For a coordinator, only `launch` is meaningful.
  std::vector<trace::Stamped> events;  ///< In the order of writing.

  bool is_member() const { return preamble.role == "member"; }

  /// Calls `visit(time, event)` for each event of that type.
  template <class Event>
  void each(auto visit) const {
    for (const trace::Stamped& stamped : events) {
      if (const auto* event = std::get_if<Event>(&stamped.event)) visit(stamped.time, *event);
    }
  }
};

/// Reads as much as it can, also of a job that is still running or was cut off. Adds a line to
/// `flaws` for each file that has worse damage than a half-written end. Leaves out processes that
/// never joined. Throws UsageError if `run_dir` is not a run folder.
std::vector<JournalFile> read_journals(const std::filesystem::path& run_dir,
                                       std::vector<std::string>& flaws);

/// Reads a member's flight ring. Returns nothing if the ring is missing, damaged or from a later
/// release, and `flaw` then says which.
std::optional<trace::Flight> read_flight(const JournalFile& journal, std::string* flaw = nullptr);

}  // namespace regroup::report
