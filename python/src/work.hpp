#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "bindings.hpp"
#include "regroup/group.hpp"

namespace regroup::python {

/// Operations that are under way. `arrays` is declared first, so that it outlives them.
struct PyWork {
  std::vector<Array> arrays;
  Work work;

  /// A caching allocator reuses freed memory in the order of its own stream. So once that stream
  /// waits, the arrays may go, though the operations have yet to run.
  void wait_on(std::uintptr_t handle) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): Python knows a stream as a number.
    const CudaStream stream{reinterpret_cast<void*>(handle)};
    {
      const nb::gil_scoped_release unlocked;
      work.wait(stream);
    }
    const auto is_ordered = [&](const Array& array) {
      return array.readable().on_device() && array.readable().stream() == stream;
    };
    if (std::ranges::all_of(arrays, is_ordered)) std::exchange(arrays, {});
  }

  std::optional<std::uintptr_t> stream() const {
    const std::optional<CudaStream> own = work.stream();
    return own ? std::optional(reinterpret_cast<std::uintptr_t>(own->handle)) : std::nullopt;
  }
};

}  // namespace regroup::python
