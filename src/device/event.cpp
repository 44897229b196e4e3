#include "src/device/event.hpp"

#include <array>

namespace regroup::device {

Event::Event(CudaStream stream) {
  static Pool& pool = *new Pool;
  event_ = pool.take(runtime::create_event);
  runtime::record(event_.get(), stream);
}

OwnStream::OwnStream(bool has_high_priority) {
  static auto& pools = *new std::array<Pool, 2>;
  stream_ = pools.at(has_high_priority ? 1 : 0).take([&] {
    return runtime::create_stream(has_high_priority).handle;
  });
}

}  // namespace regroup::device
