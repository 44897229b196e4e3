#include "tools/launcher/output_writer.hpp"

#include <fmt/chrono.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "regroup/logging.hpp"
#include "src/base/posix.hpp"

namespace regroup::tools {
namespace {

constexpr auto reader_timeout = std::chrono::minutes(1);

/// Drops the text if the reader has gone, so that the job goes on.
void write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(fd, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (pollfd ready{fd, POLLOUT, 0}; errno != EAGAIN || ::poll(&ready, 1, -1) <= 0) {
      return;
    }
  }
}

/// Formats a line as the default log sink does.
std::string log_line(LogLevel level, std::string_view line) {
  constexpr std::array names{"debug", "info", "warning", "error"};
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  return fmt::format("{:%H:%M:%S}.{:03} regroup {}: {}\n", fmt::localtime(now.tv_sec),
                     now.tv_nsec / 1'000'000, names.at(static_cast<std::size_t>(level)), line);
}

}  // namespace

/// The writing thread and the log sink share ownership of the queue, so both can outlive the
/// OutputWriter.
struct OutputWriter::Queue {
  void add(int target, std::string text) {
    const std::lock_guard lock(mutex);
    if (bytes + text.size() > max_waiting_bytes) {
      dropped_bytes += text.size();
      return;
    }
    if (const std::size_t dropped = std::exchange(dropped_bytes, 0); dropped != 0) {
      text.insert(0, fmt::format("[{} bytes are left out here, as nobody was reading]\n", dropped));
    }
    bytes += text.size();
    texts.emplace_back(target, std::move(text));
    changed.notify_all();
  }

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return is_closed || !texts.empty(); });
      if (texts.empty()) return;
      const auto [target, text] = std::move(texts.front());
      texts.pop_front();
      lock.unlock();
      write_all(target, text);
      lock.lock();
      bytes -= text.size();
      changed.notify_all();
    }
  }

  /// Guards the fields below. It is never held during a write.
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<int, std::string>> texts;
  std::size_t bytes = 0;  ///< Includes the text that is being written.
  std::size_t dropped_bytes = 0;
  bool is_closed = false;
};

OutputWriter::OutputWriter()
    : queue_(std::make_shared<Queue>()),
      thread_(start_thread("regroup-output", [queue = queue_] { queue->serve(); })) {
  set_log_sink([queue = queue_](LogLevel level, std::string_view line) {
    queue->add(STDERR_FILENO, log_line(level, line));
  });
}

OutputWriter::~OutputWriter() {
  std::unique_lock lock(queue_->mutex);
  queue_->is_closed = true;
  queue_->changed.notify_all();
  for (std::size_t before = queue_->bytes; before != 0; before = queue_->bytes) {
    const auto has_moved = [&] { return queue_->bytes != before; };
    // On a timeout the log sink stays in place, because a direct write would block too.
    if (!queue_->changed.wait_for(lock, reader_timeout, has_moved)) {
      thread_.detach();
      return;
    }
  }
  lock.unlock();
  set_log_sink({});
  thread_.join();
}

void OutputWriter::write(int target, std::string text) const {
  if (!text.empty()) queue_->add(target, std::move(text));
}

}  // namespace regroup::tools
