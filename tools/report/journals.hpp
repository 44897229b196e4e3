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
  std::string stem;  ///< Its files' path, less their suffixes.
  trace::Preamble preamble;
  trace::Joined identity;              ///< Of a coordinator, only the launch counts.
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

/// Reads what can be read, also of a job that is running or was cut off. `flaws` gains a line for
/// each file that has more wrong with it than a half-written end. Processes that never joined are
/// left out. Throws UsageError if `run_dir` is no run folder.
std::vector<JournalFile> read_journals(const std::filesystem::path& run_dir,
                                       std::vector<std::string>& flaws);

/// Empty if it is missing, damaged or of a later release; `flaw` then says which.
std::optional<trace::Flight> read_flight(const JournalFile& journal, std::string* flaw = nullptr);

}  // namespace regroup::report
