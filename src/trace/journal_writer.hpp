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

/// The files of a Journal, and the thread, "regroup-journal", that writes them. Only that thread
/// touches the disk. It shares ownership of this object, so it can be left behind if the disk
/// stalls. Any thread.
class JournalWriter : public std::enable_shared_from_this<JournalWriter> {
 public:
  /// Throws std::system_error. Call start() next.
  JournalWriter(const std::filesystem::path& run_dir, bool is_member);

  /// Starts the thread. close() must be called later.
  void start();

  /// Returns a member's flight ring. If the ring's file is not ready within `timeout`, the ring
  /// stays in memory, and the thread copies it to the file once it can.
  std::shared_ptr<FlightRecorder> await_flight(Duration timeout);

  /// Writes the remaining events. If that takes longer than `timeout`, detaches the thread.
  void close(Duration timeout);

  /// Queues an event. Unless it is `urgent`, it may be written a fifth of a second later.
  void append(Stamped stamped, bool urgent);
  void flush(Duration timeout);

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
  const std::string stem_;  ///< The path of the files, without their suffixes.

  // Only the writer's thread uses these.
  Fd folder_lock_;
  Fd file_;
  std::size_t file_bytes_ = 0;
  bool is_mid_line_ = false;  ///< A write has failed in the middle of a line.
  bool has_warned_ = false;
  std::optional<Stamped> joined_event_;  ///< Repeated at the start of each new file.
  Fd ring_copy_;                         ///< Open only if the ring's file is not mapped.

  std::mutex mutex_;  // Guards the fields below, except the thread.
  std::condition_variable changed_;
  std::shared_ptr<FlightRecorder> flight_;  ///< Set once.
  std::vector<Stamped> queue_;
  std::uint64_t requested_ = 0;  ///< Counts the requests for an immediate write.
  std::uint64_t served_ = 0;
  bool has_overflowed_ = false;
  bool closing_ = false;
  bool done_ = false;  ///< The thread has finished.
  std::thread thread_;
};

}  // namespace regroup::trace
