#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>

#include "regroup/options.hpp"

namespace regroup::tools {

/// A program that never joins, as one on Gloo, cannot take a single new worker in or go on without
/// one, so its workers would wait for each other. This says when to end it, as torchrun would: once
/// a worker has finished without a peer that died, or else when nobody joins in time after a death.
/// Workers that have all died equally often can meet again, and are left alone.
class ForeignProgramWatch {
 public:
  /// What has become of the workers of one initial rank.
  struct History {
    int deaths = 0;
    bool has_finished = false;
  };

  explicit ForeignProgramWatch(Duration join_timeout) : join_timeout_(join_timeout) {}

  /// Takes the ranks that the job still waits for. Returns why the program must end, if it must.
  std::optional<std::string> poll(std::span<const History> ranks);

 private:
  using Clock = std::chrono::steady_clock;

  Duration join_timeout_;
  /// Since when some workers have been started again and others not.
  std::optional<Clock::time_point> out_of_step_since_;
};

}  // namespace regroup::tools
