#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "regroup/buffer.hpp"

namespace regroup::python {

namespace nb = nanobind;

/// Python's `Buffer`: a view, and the array that keeps its memory alive. Copying or destroying one
/// needs no GIL.
class Array {
 public:
  /// Takes whatever speaks DLPack or the buffer protocol, and never copies it.
  Array(nb::handle source, std::optional<std::uintptr_t> stream);

  /// `source` itself if it is a `Buffer`, else a view of it on the default stream.
  static Array of(nb::handle source);

  ConstBuffer readable() const noexcept { return view_; }

  /// Throws UsageError if the source is read-only.
  Buffer writable() const;

 private:
  nb::ndarray<nb::ro> owner_;
  Buffer view_;
  bool is_writable_ = false;
};

/// Regroup's own memory as a flat DLPack array, which does not keep it alive.
nb::object lend(ConstBuffer memory, int device);

/// For messages, which quote what peers and the environment gave, cut at any byte.
nb::str decode(std::string_view text);

/// Calls into Python, with the GIL held. StepAborted and Terminated come out as their C++ selves,
/// so that the job acts on them. Any other exception gets back to Python unchanged.
nb::object call(nb::handle function, const nb::tuple& arguments);

// Each adds its classes to the module.
void bind_values(nb::module_& module);
void bind_buffer(nb::module_& module);
void bind_group(nb::module_& module);
void bind_gradients(nb::module_& module);
void bind_job(nb::module_& module);
void bind_logging(nb::module_& module);
void bind_weight_sync(nb::module_& module);

}  // namespace regroup::python
