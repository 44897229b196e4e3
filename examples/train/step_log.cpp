#include "train/step_log.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <iostream>
#include <string>
#include <system_error>

namespace train {
namespace {

constexpr std::int64_t progress_steps = 50;
constexpr std::chrono::seconds progress_interval{5};

}  // namespace

StepLog::StepLog(const std::filesystem::path& folder, std::int64_t last_step)
    : last_step_(last_step) {
  if (folder.empty()) return;
  path_ = folder / fmt::format("{}.jsonl", getpid());
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error) {
    file_.open(path_, std::ios::app);
    if (!file_) error.assign(errno, std::generic_category());
  }
  if (error) {
    throw regroup::UsageError(
        fmt::format("cannot write step logs in '{}': {}", folder.string(), error.message()));
  }
}

void StepLog::write(const StepRecord& record) {
  const Clock::time_point now = Clock::now();
  if (file_.is_open()) append(record, now);

  // Every rank tracks when progress was last due, because any rank may become rank 0.
  const bool first = ++steps_since_shown_ == 0;
  if (first || record.step % progress_steps == 0 || record.step == last_step_ ||
      now - shown_at_ >= progress_interval) {
    if (record.rank == 0) show_progress(record, now);
    shown_at_ = now;
    steps_since_shown_ = 0;
  }
}

void StepLog::append(const StepRecord& record, Clock::time_point now) {
  const double loss = record.result.loss;
  file_ << fmt::format(R"({{"step": {}, "generation": {}, "rank": {}, "world": {}, "pid": {}, )"
                       R"("loss": {}, "time": {:.6f}}})",
                       record.step, record.generation, record.rank, record.world, getpid(),
                       std::isfinite(loss) ? fmt::format("{:#.17g}", loss) : "null",
                       std::chrono::duration<double>(now.time_since_epoch()).count())
        << std::endl;
  if (!file_) {
    const std::string why = std::generic_category().message(errno);
    std::cerr << fmt::format("cannot write '{}': {}; training goes on without it\n", path_.string(),
                             why);
    file_.close();
  }
}

void StepLog::show_progress(const StepRecord& record, Clock::time_point now) {
  const regroup::StepResult& result = record.result;
  std::string line = fmt::format("step {:>{}}/{}  loss {:.4f}  norm {:.3f}  lr {:.2e}  ranks {}",
                                 record.step, std::to_string(last_step_).size(), last_step_,
                                 result.loss, result.gradient_norm, result.lr, record.world);
  if (steps_since_shown_ > 0) {
    const std::chrono::duration<double, std::milli> elapsed = now - shown_at_;
    line += fmt::format("  {:.1f} ms/step", elapsed.count() / steps_since_shown_);
  }
  std::cout << line << (result.skipped ? "  skipped" : "") << std::endl;
}

}  // namespace train
