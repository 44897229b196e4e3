// Reading checkpoints.

#include "regroup/checkpoint.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings.hpp"

namespace regroup::python {

void bind_checkpoint(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&, std::optional<std::int64_t>>(), "folder"_a,
           "step"_a = nb::none())
      .def_prop_ro("step", &Checkpoint::step)
      .def(
          "arrays",
          [](const Checkpoint& self) {
            std::map<std::string, std::pair<DataType, std::uint64_t>> all;
            for (const auto& [key, type, count] : self.arrays()) all[key] = {type, count};
            return all;
          },
          "The type and the count of each array, by its key.")
      .def(
          "read",
          [](const Checkpoint& self, const std::string& key, std::uint64_t offset,
             nb::handle values) {
            const Array array = Array::of(values);
            const Buffer into = array.writable();
            const nb::gil_scoped_release unlocked;
            self.read(key, offset, into);
          },
          "key"_a, "offset"_a, "values"_a);
}

}  // namespace regroup::python
