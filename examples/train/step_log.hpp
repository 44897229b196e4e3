#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>

#include "regroup/replica_optimizer.hpp"

namespace train {

/// A step as one rank computed it. A recovery may change the generation and the rank before the
/// step commits, so the step's body fills in the record.
struct StepRecord {
  std::int64_t step = 0;
  regroup::Generation generation = 0;
  regroup::Rank rank = 0;
  int world = 0;
  regroup::StepResult result;
};

/// Reports committed steps. Each goes to a file as a line of JSON, and rank 0 prints its progress
/// now and then. Use it from the training thread.
class StepLog {
 public:
  /// Creates `folder` and opens <pid>.jsonl in it, or throws UsageError. With an empty path there
  /// is no file.
  StepLog(const std::filesystem::path& folder, std::int64_t last_step);

  /// Call it from Step::on_commit(). A full disk ends the log with a warning, but not the training.
  void write(const StepRecord& record);

 private:
  using Clock = std::chrono::steady_clock;  // CLOCK_MONOTONIC.

  void append(const StepRecord& record, Clock::time_point now);
  void show_progress(const StepRecord& record, Clock::time_point now);

  std::filesystem::path path_;
  std::ofstream file_;
  std::int64_t last_step_;
  Clock::time_point shown_at_;
  std::int64_t steps_since_shown_ = -1;  ///< -1 until this process has committed a step.
};

}  // namespace train
