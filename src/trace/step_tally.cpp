#include "src/trace/step_tally.hpp"

#include "src/base/check.hpp"
#include "src/base/units.hpp"
#include "src/trace/journal.hpp"

namespace regroup::trace {
namespace {

/// Estimates the length of the event's line in the journal.
std::size_t bytes_of(const Steps& steps) {
  std::size_t bytes = 110;
  for (const auto& [name, summary] : steps.scalars) bytes += 110 + name.size();
  return bytes;
}

}  // namespace

std::optional<Stamped> StepTally::begin(std::int64_t step, Duration time) {
  attempt_ = {.generation = generation_, .last = step};
  attempt_began_ = time;
  const bool continues = open_.count > 0 && step == open_.last + 1 && open_.last % stride_ != 0;
  return continues ? std::nullopt : close();
}

void StepTally::commit(Duration time) {
  if (!attempt_) return;
  if (open_.count++ == 0) open_began_ = attempt_began_;
  open_ended_ = time;
  open_.generation = attempt_->generation;
  open_.last = attempt_->last;
  open_.duration = time - open_began_;
  for (const auto& [name, summary] : attempt_->scalars) open_.scalars[name].add(summary);
  attempt_.reset();
}

std::optional<Discarded> StepTally::discard(Duration time) {
  const std::optional<Steps> attempt = std::exchange(attempt_, std::nullopt);
  if (!attempt) return std::nullopt;
  return Discarded{attempt->generation, attempt->last, time - attempt_began_};
}

void StepTally::add(std::string_view name, double value, Duration time) {
  if (!names_.contains(name)) {
    require(!name.empty() && name.size() <= Journal::max_name_bytes,
            "a scalar's name needs 1 to {} bytes, and {} has {}", Journal::max_name_bytes,
            quote(name), name.size());
    require(names_.size() < Journal::max_scalars,
            "cannot log the scalar {}: the limit is {} names in a process", quote(name),
            Journal::max_scalars);
    names_.emplace(name);
  }
  if (!attempt_ && open_.count == 0) open_ended_ = time;
  (attempt_ ? *attempt_ : open_).scalars[std::string(name)].add(value);
}

std::optional<Stamped> StepTally::close() {
  if (open_.count == 0 && open_.scalars.empty()) return std::nullopt;
  bytes_ += bytes_of(open_);
  if (bytes_ >= bytes_per_stride && stride_ <= open_.last) {
    stride_ *= 2;
    bytes_ = 0;
  }
  return Stamped{open_ended_,
                 std::exchange(open_, {.generation = open_.generation, .last = open_.last})};
}

}  // namespace regroup::trace
