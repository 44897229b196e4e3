#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/types.hpp"
#include "src/base/posix.hpp"

namespace regroup::trace {

/// A ring buffer of a member's latest operations. If it lies in a file's shared mapping it survives
/// the death of the process, because the kernel keeps the pages. Recording takes no lock and makes
/// no system call. Any thread.
class FlightRecorder {
 public:
  static constexpr std::size_t capacity = 2048;

  /// Only the first 24 bytes of `operation` and the first 32 of `group` are kept.
  struct Call {
    std::string_view operation;
    std::string_view group;
    std::uint64_t sequence = 0;  ///< The operation's number within its group and generation.
    std::uint64_t bytes = 0;
    int peer = -1;  ///< The root, or the other end of a send or a recv.
  };

  /// `enqueued` is for an operation that has been handed to a device, and may not have run.
  enum class Outcome : std::uint8_t { pending, done, failed, enqueued };

  /// Identifies one recorded operation, from begin() until end().
  enum class RecordId : std::uint64_t { none = 0 };

  /// Keeps the ring in this process's memory.
  FlightRecorder();

  /// Keeps the ring in a new file. Throws std::system_error.
  explicit FlightRecorder(const std::filesystem::path& file);

  /// Records the start of an operation. Also opens an NVTX range, if a profiler is attached.
  RecordId begin(const Call& call) noexcept;

  /// Does nothing for RecordId::none, or if a later operation has overwritten the entry.
  void end(RecordId ticket, Outcome outcome) noexcept;

  // For the Journal.

  void set_generation(Generation generation) noexcept;
  void set_step(std::int64_t step) noexcept;
  /// Records that the process is alive, with a pair of readings that lets a reader convert the
  /// processor's counter to the monotonic clock.
  void mark_time() noexcept;
  std::span<const std::byte> bytes() const noexcept { return {memory_.data(), memory_.size()}; }

 private:
  void format() noexcept;

  Mapping memory_;
  std::mutex mark_mutex_;  // Serialises mark_time().
};

/// The parsed contents of a ring. Times are those of the writer's monotonic clock.
struct Flight {
  struct Operation {
    std::string operation;
    std::string group;
    std::uint64_t sequence = 0;
    std::uint64_t bytes = 0;
    int peer = -1;
    Generation generation = 0;
    std::int64_t step = 0;
    Duration began{};
    std::optional<Duration> ended;
    FlightRecorder::Outcome outcome = FlightRecorder::Outcome::pending;
  };

  std::int64_t step = 0;  ///< The last step that the member had begun.
  Duration last_alive{};
  std::vector<Operation> operations;  ///< Oldest first.
};

std::string_view to_string(FlightRecorder::Outcome outcome) noexcept;

/// Leaves out entries that are half written or cut off. Throws std::runtime_error if `bytes` do not
/// begin with the header of a ring of this version.
Flight parse_flight(std::span<const std::byte> bytes);

}  // namespace regroup::trace
