#pragma once

#include "src/device/runtime.hpp"

namespace regroup::device {

/// A point in a stream. Events are reused, so making one costs little.
class Event {
 public:
  explicit Event(CudaStream stream);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  bool has_happened() const { return runtime::has_happened(event_); }

 private:
  runtime::Event event_;
};

}  // namespace regroup::device
