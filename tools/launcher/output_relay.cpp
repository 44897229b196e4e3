#include "tools/launcher/output_relay.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "src/base/log.hpp"

namespace regroup::tools {
namespace {

/// A longer line is passed on in parts.
constexpr std::size_t max_line_bytes = std::size_t{1} << 20;

}  // namespace

OutputRelay::OutputRelay(const OutputWriter& writer, Route route)
    : writer_(writer), route_(std::move(route)) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("cannot make a pipe for a worker");
  read_end_ = Fd(ends[0]);
  write_end_ = Fd(ends[1]);
  ::fcntl(read_end_.get(), F_SETFL, O_NONBLOCK);
}

bool OutputRelay::relay(std::string_view prefix) {
  if (!read_end_) return false;
  std::array<char, 65536> chunk;
  const ssize_t bytes = ::read(read_end_.get(), chunk.data(), chunk.size());
  if (bytes > 0 && route_.file && ::write(route_.file.get(), chunk.data(), bytes) != bytes) {
    log::warning("cannot write a worker's log file, so its output goes to standard error");
    route_ = {route_.console < 0 ? STDERR_FILENO : route_.console};
  }
  if (bytes > 0 && route_.console >= 0) pending_.append(chunk.data(), bytes);
  if (bytes == 0) read_end_ = {};
  emit(prefix, bytes == 0 || pending_.size() > max_line_bytes);
  return bytes > 0;
}

void OutputRelay::close(std::string_view prefix) {
  // Bounded, since a process that has left the worker's group may still be writing.
  for (int reads = 0; reads < 64 && relay(prefix); ++reads) continue;
  read_end_ = {};
  emit(prefix, true);
}

void OutputRelay::emit(std::string_view prefix, bool to_the_end) {
  if (to_the_end && !pending_.empty() && pending_.back() != '\n') pending_ += '\n';
  std::string text;
  std::string_view rest = pending_;
  // A carriage return ends a line too, so that progress bars keep moving.
  for (std::size_t end = 0; (end = rest.find_first_of("\r\n")) != std::string_view::npos;) {
    const std::string_view line = rest.substr(0, end);
    if (!line.empty() && !(line.starts_with('{') && line.ends_with('}'))) text += prefix;
    text += rest.substr(0, end + 1);
    rest.remove_prefix(end + 1);
  }
  pending_.erase(0, pending_.size() - rest.size());
  if (!text.empty()) writer_.write(route_.console, std::move(text));
}

}  // namespace regroup::tools
