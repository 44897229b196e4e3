#include "src/device/event.hpp"

namespace regroup::device {

Event::Event(CudaStream stream) {
  static Pool& pool = *new Pool;
  event_ = pool.take(runtime::create_event);
  runtime::record(event_.get(), stream);
}

OwnStream::OwnStream() {
  static Pool& pool = *new Pool;
  stream_ = pool.take([] { return runtime::create_stream().handle; });
}

}  // namespace regroup::device
