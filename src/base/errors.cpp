#include "regroup/errors.hpp"

#include <algorithm>

#include "src/base/log.hpp"

namespace regroup {

std::string_view to_string(Cause cause) noexcept {
  switch (cause) {
    case Cause::died: return "died";
    case Cause::frozen: return "frozen";
    case Cause::timeout: return "timeout";
    case Cause::hung: return "hung";
    case Cause::link: return "link";
    case Cause::memory: return "memory";
    case Cause::device: return "device";
    case Cause::application: return "application";
    case Cause::precision: return "precision";
    case Cause::membership: return "membership";
    case Cause::arithmetic: return "arithmetic";
  }
  return "unknown";
}

namespace {

std::string_view what_happened(Cause cause) {
  switch (cause) {
    case Cause::died: return "died";
    case Cause::frozen: return "is frozen";
    case Cause::timeout: return "did not arrive in time";
    case Cause::hung: return "hangs";
    case Cause::link: return "cannot be reached";
    case Cause::memory: return "has damaged memory";
    case Cause::device: return "has a device error";
    case Cause::application: return "aborted the step";
    case Cause::precision: return "reported a precision error";
    case Cause::membership: return "changes the membership";
    case Cause::arithmetic: return "computes wrongly";
  }
  return "failed";
}

/// Logs each line separately, since a UsageError may list several problems.
void log_by_line(std::string_view text) noexcept {
  do {
    const std::string_view line = text.substr(0, text.find('\n'));
    log::write(log::Level::error, line);
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  } while (!text.empty());
}

}  // namespace

std::string to_string(const Fault& fault) {
  std::string text;
  const auto member = static_cast<std::uint32_t>(fault.member);
  if (fault.rank >= 0 && member != 0) {
    text = fmt::format("rank {} (member {}) {}: ", fault.rank, member, what_happened(fault.cause));
  } else if (fault.rank >= 0) {
    text = fmt::format("rank {} {}: ", fault.rank, what_happened(fault.cause));
  } else if (member != 0) {
    text = fmt::format("member {} {}: ", member, what_happened(fault.cause));
  }
  text += fault.evidence;
  if (!fault.operation.empty()) {
    text += fmt::format(" (seen in {} on group {})", fault.operation, fault.group);
  }
  return text;
}

StepAborted::StepAborted(Fault fault)
    : std::runtime_error(fmt::format("generation {} ended: {}; call recover()", fault.generation,
                                     to_string(fault))),
      fault_(std::make_shared<const Fault>(std::move(fault))) {}

int Terminated::exit_status() const noexcept {
  if (reason_ == Reason::finished || reason_ == Reason::drained) return 0;
  return reason_ == Reason::stopped ? 75 : 1;
}

int guarded_main(const std::function<void()>& program) noexcept {
  try {
    program();
    return 0;
  } catch (const Terminated& end) {
    log::write(end.exit_status() == 1 ? log::Level::error : log::Level::info, end.what());
    return end.exit_status();
  } catch (const UsageError& error) {
    log_by_line(error.what());
    return 2;
  } catch (const std::exception& error) {
    log::write(log::Level::error, error.what());
    return 1;
  } catch (...) {
    log::write(log::Level::error, "the program threw something that is not a std::exception");
    return 1;
  }
}

}  // namespace regroup
