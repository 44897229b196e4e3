#pragma once

#include <memory>

#include "src/device/runtime.hpp"

namespace regroup::device {

/// Marks the present end of a stream, so that any thread can ask whether the stream has got there.
/// The CUDA events come from a pool, so constructing an Event costs little.
class Event {
 public:
  explicit Event(CudaStream stream);

  bool has_happened() const { return runtime::has_happened(event_.get()); }

 private:
  std::unique_ptr<void, void (*)(runtime::Event)> event_;  // Its deleter returns it to the pool.
};

}  // namespace regroup::device
