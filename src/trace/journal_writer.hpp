#pragma once

#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "src/base/posix.hpp"
#include "src/trace/flight_recorder.hpp"
#include "src/trace/format.hpp"

namespace regroup::trace {

/// The files of a Journal, and the thread that writes them. Only that thread touches the disk, and
/// it has a share in this object, so nobody need wait for it. Any thread.
class JournalWriter : public std::enable_shared_from_this<JournalWriter> {
 public:
  /// Throws std::system_error. Follow with start().
  JournalWriter(const std::filesystem::path& run_dir, bool is_member);

  /// Follow with close().
  void start();

  /// For a member. If the ring's file is not ready in time, the ring is in memory, and is copied
  /// out once that is possible.
  std::shared_ptr<FlightRecorder> await_flight(Duration patience);

  /// Writes what is left. A thread that has not done so in time is left behind.
  void close(Duration patience);

  /// What is not urgent may wait a fifth of a second.
  void append(Stamped stamped, bool urgent);
  void flush(Duration patience);

 private:
  void run();
  void open_files();
  void serve();
  void write(const std::vector<Stamped>& batch);
  void begin_file();
  void put(const std::string& lines);
  void copy_ring();

  const Preamble preamble_;
  const bool is_member_;
  const std::filesystem::path run_dir_;
  const std::string stem_;  ///< The files' path, less their suffixes.

  // The thread's alone.
  Fd folder_lock_;
  Fd file_;
  std::size_t file_bytes_ = 0;
  bool is_in_line_ = false;  ///< A write has failed half way.
  bool has_warned_ = false;
  std::optional<Stamped> identity_;  ///< Repeated in each new file.
  Fd ring_copy_;                     ///< Only where the ring cannot be mapped safely.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<FlightRecorder> flight_;  ///< Set once.
  std::vector<Stamped> queue_;
  std::uint64_t asked_ = 0;  ///< Counts the wishes for a write.
  std::uint64_t served_ = 0;
  bool has_overflowed_ = false;
  bool closing_ = false;
  bool done_ = false;  ///< The thread has finished.
  std::thread thread_;
};

}  // namespace regroup::trace
