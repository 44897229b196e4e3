// The extension's entry point, and what crosses between the languages: memory, calls and
// exceptions.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <atomic>

#include "bindings.hpp"
#include "regroup/cuda.hpp"
#include "regroup/errors.hpp"

namespace regroup::python {
namespace {

using namespace nb::literals;
using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype dlpack_type(DataType type) {
  Code code = Code::Float;
  if (type == DataType::bfloat16) code = Code::Bfloat;
  if (type == DataType::uint8) code = Code::UInt;
  if (type == DataType::int8 || type == DataType::int32 || type == DataType::int64) {
    code = Code::Int;
  }
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(type)), 1};
}

DataType data_type(nb::dlpack::dtype type) {
  using enum DataType;
  for (const DataType known : {float32, float64, float16, bfloat16, int8, uint8, int32, int64}) {
    if (dlpack_type(known) == type) return known;
  }
  throw UsageError(
      "a buffer must be float32, float64, float16, bfloat16, int8, uint8, int32 or int64");
}

bool is_contiguous(const nb::ndarray<nb::ro>& array) {
  std::int64_t expected = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0 && array.size() != 0;) {
    if (array.shape(axis) != 1 && array.stride(axis) != expected) return false;
    expected *= static_cast<std::int64_t>(array.shape(axis));
  }
  return true;
}

/// A script need not make its tensors' device the current one.
void use_device(int ordinal) {
  static std::atomic<int> used = -1;
  if (used == ordinal) return;
  cuda::set_device(ordinal);
  used = ordinal;
}

void set_cache_release(const std::optional<Callable<nb::any>>& release) {
  if (!release) return cuda::set_cache_release(nullptr);
  // Any thread may drop the last copy, even after the interpreter has gone, so it is never freed.
  const nb::handle function = nb::object(*release).release();
  cuda::set_cache_release([function] {
    const nb::gil_scoped_acquire locked;
    call(function, nb::tuple());
  });
}

nb::object error_class(const char* name) {
  return nb::module_::import_("regroup.errors").attr(name);
}

/// Carries a Python exception through the job, which sends its what() to the other ranks. The
/// what() of nb::python_error begins with the traceback, so cutting it short would lose the cause.
class PythonException : public std::exception {
 public:
  // NOLINTNEXTLINE(bugprone-throw-keyword-missing)
  explicit PythonException(const nb::python_error& error) : error_(error) {
    static_cast<void>(error_.what());  // Before Python 3.12, only this makes the exception object.
    const nb::object format = nb::module_::import_("regroup.errors").attr("_describe");
    summary_ = nb::cast<std::string>(format(error_.value()));
  }
  const char* what() const noexcept override { return summary_.c_str(); }
  void restore() { error_.restore(); }

 private:
  nb::python_error error_;
  std::string summary_;
};

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto raise = [](const nb::object& error) {
    PyErr_SetObject(error.type().ptr(), error.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (PythonException& error) {
    error.restore();
  } catch (const StepAborted& error) {
    raise(error_class("StepAborted")(decode(error.what()), Fault(error.fault())));
  } catch (const Terminated& error) {
    raise(error_class("Terminated")(decode(error.what()), error.reason(), error.exit_status()));
  } catch (const UsageError& error) {
    raise(error_class("UsageError")(decode(error.what())));
  }
}

}  // namespace

Array::Array(nb::handle source, std::optional<std::uintptr_t> stream) {
  nb::ndarray<> writable;
  is_writable_ = nb::try_cast(source, writable, false);
  if (is_writable_) {
    owner_ = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(source, owner_, false) || !owner_.is_valid()) {
    throw UsageError(std::string("a buffer must support DLPack or the buffer protocol; this ") +
                     nb::inst_name(source).c_str() + " does not");
  }
  if (!owner_.is_valid()) throw UsageError("a buffer cannot be None");
  if (!is_contiguous(owner_)) throw UsageError("a buffer must be contiguous, in row-major order");
  view_ = Buffer(const_cast<void*>(owner_.data()), owner_.size(), data_type(owner_.dtype()));

  const int device = owner_.device_type();
  if (device == nb::device::cuda::value || device == nb::device::cuda_managed::value) {
    if (device == nb::device::cuda::value) use_device(owner_.device_id());
    // NOLINTNEXTLINE(performance-no-int-to-ptr): Python knows a stream as a number.
    view_ = view_.on({reinterpret_cast<void*>(stream.value_or(0))});
  } else if (device != nb::device::cpu::value && device != nb::device::cuda_host::value) {
    throw UsageError("a buffer must lie in host or CUDA memory");
  }
}

Array Array::of(nb::handle source) {
  return nb::isinstance<Array>(source) ? nb::cast<const Array&>(source) : Array(source, {});
}

Buffer Array::writable() const {
  if (!is_writable_) throw UsageError("this buffer is read-only, but Regroup has to write it");
  return view_;
}

nb::any lend(ConstBuffer memory, int device) {
  const bool cuda = memory.on_device();
  const nb::ndarray<nb::array_api> array(
      const_cast<void*>(memory.data()), {memory.count()}, {}, {}, dlpack_type(memory.type()),
      cuda ? nb::device::cuda::value : nb::device::cpu::value, cuda ? device : 0);
  return nb::borrow<nb::any>(nb::cast(array, nb::rv_policy::reference));
}

nb::str decode(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

nb::object call(nb::handle function, const nb::tuple& arguments) {
  try {
    return function(*arguments);
  } catch (const nb::python_error& error) {
    const nb::handle value = error.value();
    if (error.matches(error_class("StepAborted"))) {
      throw StepAborted(nb::cast<Fault>(value.attr("fault")));
    }
    if (error.matches(error_class("Terminated"))) {
      throw Terminated(nb::cast<Terminated::Reason>(value.attr("reason")), nb::str(value).c_str());
    }
    throw PythonException(error);
  }
}

void bind_buffer(nb::module_& module) {
  module.def("set_cache_release", set_cache_release, "release"_a.none());
  nb::class_<Array>(
      module, "Buffer",
      "A view that keeps `array` alive. Device memory is used in the order of `stream`.")
      .def(nb::init<nb::handle, std::optional<std::uintptr_t>>(), "array"_a,
           "stream"_a = nb::none())
      .def_prop_ro("count", [](const Array& array) { return array.readable().count(); })
      .def_prop_ro("type", [](const Array& array) { return array.readable().type(); })
      .def_prop_ro("on_device", [](const Array& array) { return array.readable().on_device(); });
}

}  // namespace regroup::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace regroup::python;
  // Hooks refer to their owners through C++ objects, which Python's garbage collector cannot
  // follow. Such cycles are still alive at exit, and nanobind would report them as leaks.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.doc() = "The C++ API. Its headers hold the contracts, and this notes only what differs.";
  module.attr("__version__") = REGROUP_VERSION;
  bind_values(module);
  bind_buffer(module);
  bind_checkpoint(module);
  bind_group(module);
  bind_job(module);
  bind_gradients(module);
  bind_logging(module);
  bind_weight_sync(module);
}
