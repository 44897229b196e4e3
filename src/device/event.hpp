#pragma once

#include "src/device/pool.hpp"
#include "src/device/runtime.hpp"

namespace regroup::device {

/// Marks the present end of a stream, so that any thread can ask whether the stream has got there.
/// The CUDA events come from a pool, so constructing an Event costs little.
class Event {
 public:
  explicit Event(CudaStream stream);

  bool has_happened() const { return runtime::has_happened(event_.get()); }

  /// Makes later work on `stream` wait for this event, which may be destroyed meanwhile.
  void precede(CudaStream stream) const { runtime::wait(stream, event_.get()); }

 private:
  Pool::Handle event_;
};

/// A stream that nobody else uses while this object lives. Its handle stays valid afterwards.
class OwnStream {
 public:
  explicit OwnStream(bool has_high_priority = false);

  CudaStream get() const noexcept { return {stream_.get()}; }

 private:
  Pool::Handle stream_;
};

}  // namespace regroup::device
