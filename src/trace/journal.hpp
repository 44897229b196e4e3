#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "src/trace/events.hpp"
#include "src/trace/flight_recorder.hpp"

namespace regroup::trace {

/// One member's or one coordinator's record of a job, in files of its own under RUN_DIR/trace.
///
/// A thread of its own does the writing, and only the start of a member's and the end wait for it,
/// for a few seconds at most. If the disk fails or fills, it warns once and the job goes on. Steps,
/// phases and operations are also NVTX ranges. Any thread.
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

  /// Stamps it with the time. Long texts are cut.
  void record(Event event);

  /// Waits until all that was recorded would outlive the process, or for `patience`.
  void flush(Duration patience);

  // For a member.

  /// Never null.
  std::shared_ptr<FlightRecorder> flight() const;

  void begin_step(std::int64_t step);
  /// These two do nothing unless a step has begun.
  void commit_step();
  void discard_step();

  /// Belongs to the step under way, and goes with it if that is discarded; between steps, to the
  /// last. Throws UsageError for an empty name, or past the limits above.
  void scalar(std::string_view name, double value);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace regroup::trace
