#include "src/base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <strings.h>

#include <cstdlib>
#include <memory>
#include <mutex>

#include "regroup/logging.hpp"
#include "src/base/check.hpp"

namespace regroup {
namespace {

spdlog::logger* make_logger() {
  auto* logger = new spdlog::logger("regroup", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%H:%M:%S.%e regroup %l: %v");
  const char* wanted = std::getenv("REGROUP_LOG_LEVEL");
  if (wanted == nullptr || *wanted == '\0') return logger;
  for (const char* name : {"debug", "info", "warn", "warning", "error", "off"}) {
    if (::strcasecmp(wanted, name) != 0) continue;
    logger->set_level(spdlog::level::from_str(name));
    return logger;
  }
  logger->warn("REGROUP_LOG_LEVEL is '{}', not debug, info, warning, error or off",
               log::printable(wanted));
  return logger;
}

/// Holds the application's log sink. Any thread.
class SinkSlot {
 public:
  /// Never destroyed, because background threads may log while the process exits.
  static SinkSlot& instance() {
    static auto* const slot = new SinkSlot;
    return *slot;
  }

  std::shared_ptr<const LogSink> get() {
    const std::lock_guard lock(mutex_);
    return sink_;
  }

  /// Returns the old sink, so that the caller destroys it after the mutex is released.
  std::shared_ptr<const LogSink> exchange(std::shared_ptr<const LogSink> sink) {
    const std::lock_guard lock(mutex_);
    return std::exchange(sink_, std::move(sink));
  }

 private:
  std::mutex mutex_;  // Guards sink_. The sink is never called under it.
  std::shared_ptr<const LogSink> sink_;
};

/// Returns false if there is no sink, or the sink throws. A line that is logged from inside the
/// sink is not handed to the sink again.
bool hand_to_sink(log::Level level, std::string_view line) noexcept {
  thread_local bool is_inside = false;
  const std::shared_ptr<const LogSink> sink = SinkSlot::instance().get();
  if (!sink || std::exchange(is_inside, true)) return false;
  constexpr std::array levels{LogLevel::debug, LogLevel::info, LogLevel::warning, LogLevel::error};
  bool taken = true;
  try {
    (*sink)(levels[static_cast<std::size_t>(level)], line);
  } catch (...) {
    taken = false;
  }
  is_inside = false;
  return taken;
}

}  // namespace

void set_log_sink(LogSink sink) {
  SinkSlot::instance().exchange(sink ? std::make_shared<const LogSink>(std::move(sink)) : nullptr);
}

void log::write(Level level, std::string_view line) noexcept {
  // Never destroyed: background threads may log while the process exits.
  static spdlog::logger* const logger = make_logger();
  constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                              spdlog::level::err};
  const spdlog::level::level_enum rating = levels[static_cast<std::size_t>(level)];
  if (!logger->should_log(rating)) return;
  const std::string text = printable(line);
  if (!hand_to_sink(level, text)) logger->log(rating, text);
}

std::string log::printable(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += c;
    }
  }
  return result;
}

void check_failed(const char* condition, const char* file, int line) noexcept {
  // Remove the sink first: a sink that queues lines would lose this one when the process aborts.
  const auto sink = SinkSlot::instance().exchange(nullptr);
  log::error("broken invariant at {}:{}: {}", file, line, condition);
  std::abort();
}

}  // namespace regroup
