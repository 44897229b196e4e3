// Regroup's log, for Python to collect. The thread that sends heartbeats logs too, and must never
// wait for the GIL. So lines are queued here, and a Python thread takes them.

#include "regroup/logging.hpp"

#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "bindings.hpp"

namespace regroup::python {
namespace {

constexpr std::size_t most_lines = 10'000;

struct Queue {
  std::mutex mutex;  // Guards `lines`.
  std::vector<std::pair<LogLevel, std::string>> lines;
};

Queue& queue() {
  static Queue& shared = *new Queue;  // Threads may log while the process exits.
  return shared;
}

void enqueue(LogLevel level, std::string_view line) {
  const std::lock_guard lock(queue().mutex);
  // If a sink throws, the line goes to standard error instead.
  if (queue().lines.size() >= most_lines) throw std::length_error("the log's queue is full");
  queue().lines.emplace_back(level, line);
}

List<nb::typed<nb::tuple, int, nb::str>> take() {
  std::unique_lock lock(queue().mutex);
  const auto lines = std::exchange(queue().lines, {});
  lock.unlock();
  nb::list taken;
  for (const auto& [level, line] : lines) {
    taken.append(nb::make_tuple(10 * (static_cast<int>(level) + 1), decode(line)));
  }
  return taken;
}

}  // namespace

void bind_logging(nb::module_& module) {
  module.def("_queue_logs", [](bool on) { set_log_sink(on ? LogSink(enqueue) : LogSink()); });
  module.def("_take_logs", take);
}

}  // namespace regroup::python
