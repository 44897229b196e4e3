#include "src/base/fault_latch.hpp"

namespace regroup {

void FaultLatch::on_trip(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  wake_ = std::move(wake);
}

void FaultLatch::raise(Fault fault) {
  const std::lock_guard lock(mutex_);
  if (fault_ || fault.generation < generation_) return;
  fault_ = std::move(fault);
  trip();
}

void FaultLatch::end(const Terminated& end) {
  const std::lock_guard lock(mutex_);
  if (end_) return;
  end_ = end;
  trip();
}

void FaultLatch::open(Generation generation) {
  const std::lock_guard lock(mutex_);
  generation_ = generation;
  if (fault_ && fault_->generation < generation) fault_.reset();
  tripped_ = fault_ || end_;
}

std::optional<Fault> FaultLatch::fault() const {
  const std::lock_guard lock(mutex_);
  return fault_;
}

std::optional<Terminated> FaultLatch::ending() const {
  const std::lock_guard lock(mutex_);
  return end_;
}

void FaultLatch::check(std::string_view group, std::string_view operation) const {
  if (!tripped()) return;
  const std::lock_guard lock(mutex_);
  if (end_) throw Terminated(*end_);
  if (!fault_) return;
  Fault fault = *fault_;
  if (!operation.empty()) {
    fault.group = group;
    fault.operation = operation;
  }
  throw StepAborted(std::move(fault));
}

void FaultLatch::trip() {
  tripped_ = true;
  if (wake_) wake_();
}

}  // namespace regroup
