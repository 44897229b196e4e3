#pragma once

#include <string>

#include "regroup/types.hpp"

namespace regroup {

/// The stack of another thread of this process, a line for each frame, innermost first. If the
/// thread does not answer within `patience`, the text says so.
///
/// It interrupts the thread with a real-time signal that nobody handles yet, and keeps that signal.
/// So it is only for a thread that has been given up. Any thread.
std::string stack_of(int thread_id, Duration patience);

}  // namespace regroup
