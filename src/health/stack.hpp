#pragma once

#include <string>

#include "regroup/types.hpp"

namespace regroup {

/// Returns the stack of another thread of this process, with a line for each frame, innermost
/// first. If the thread does not answer within `timeout`, the text says so.
///
/// It interrupts the thread with a real-time signal that has no handler yet, and keeps its handler
/// on that signal for good. So use it only on a thread that is considered hung. Any thread.
std::string stack_of(int thread_id, Duration timeout);

}  // namespace regroup
