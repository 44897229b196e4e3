#pragma once

#include <string>
#include <string_view>

#include "src/base/posix.hpp"
#include "tools/launcher/output_writer.hpp"

namespace regroup::tools {

/// Relays one of a worker's output streams, a whole line at a time, with a prefix. A line that is a
/// JSON object gets no prefix, so that programs can still parse it. Only the launcher's thread uses
/// it.
class OutputRelay {
 public:
  struct Route {
    int console = -1;  ///< The launcher's descriptor for the stream, or -1 for none.
    Fd file = {};      ///< If open, it gets the stream too, with no prefix.
  };

  /// Makes a pipe that leads along `route`.
  OutputRelay(const OutputWriter& writer, Route route);

  /// The end that the worker writes to. Close it once the worker has started.
  Fd take_write_end() noexcept { return std::move(write_end_); }

  /// Readable when there is something to relay; -1 once the stream has ended.
  int fd() const noexcept { return read_end_.get(); }

  /// Relays some of what has arrived, and says whether there may be more. Never waits for the
  /// worker.
  bool relay(std::string_view prefix);

  /// Relays the rest, a last unfinished line included.
  void close(std::string_view prefix);

 private:
  void emit(std::string_view prefix, bool to_the_end);

  const OutputWriter& writer_;
  Route route_;
  Fd read_end_;
  Fd write_end_;
  std::string pending_;
};

}  // namespace regroup::tools
