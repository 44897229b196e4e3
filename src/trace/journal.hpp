#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "src/trace/events.hpp"
#include "src/trace/flight_recorder.hpp"

namespace regroup::trace {

/// One member's or one coordinator's record of a job, in files of its own under RUN_DIR/trace.
/// Steps, phases and operations also become NVTX ranges. Any thread.
///
/// A JournalWriter's thread does the writing. Only flush(), the destructor and a member's
/// constructor wait for that thread, and each wait has a timeout. If the disk fails or fills up,
/// the journal warns once and the job goes on.
class Journal {
 public:
  enum class Role : std::uint8_t { member, coordinator };

  static constexpr std::size_t max_scalars = 64;
  static constexpr std::size_t max_name_bytes = 200;

  /// With an empty `run_dir` it writes nothing, and keeps its flight ring in memory.
  Journal(const std::filesystem::path& run_dir, Role role);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  /// Stamps `event` with the time and queues it. Long texts are cut.
  void record(Event event);

  /// Waits up to `timeout` until everything recorded so far would survive the death of the process.
  void flush(Duration timeout);

  // For a member.

  /// Never null.
  std::shared_ptr<FlightRecorder> flight() const;

  void begin_step(std::int64_t step);
  /// These two do nothing unless a step has begun.
  void commit_step();
  void discard_step();

  /// Logs a value for the step that is under way, and drops the value if that step is discarded.
  /// Between steps the value belongs to the last step. Throws UsageError for an empty name, or past
  /// the limits above.
  void scalar(std::string_view name, double value);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace regroup::trace
