// Enumerations and plain values.

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "regroup/detail/option_table.hpp"
#include "regroup/job.hpp"

namespace regroup::python {
namespace {

using namespace nb::literals;

/// Binds an enumeration whose values run from 0 to `last`, under the names that to_string() gives.
template <class Enum>
void bind_named(nb::module_& module, const char* name, Enum last) {
  nb::enum_<Enum> bound(module, name);
  for (int number = 0; number <= static_cast<int>(last); ++number) {
    const auto value = static_cast<Enum>(number);
    bound.value(std::string(to_string(value)).c_str(), value);
  }
}

void bind_enumerations(nb::module_& module) {
  bind_named(module, "DataType", DataType::int64);
  bind_named(module, "ReduceOp", ReduceOp::avg);
  bind_named(module, "Cause", Cause::arithmetic);
  nb::enum_<Transport>(module, "Transport")
      .value("automatic", Transport::automatic)
      .value("ucx", Transport::ucx);
  nb::enum_<Protection>(module, "Protection")
      .value("replicated", Protection::replicated)
      .value("rewound", Protection::rewound)
      .value("per_rank", Protection::per_rank)
      .value("derived", Protection::derived)
      .value("inherited", Protection::inherited);
  using Reason = Terminated::Reason;
  nb::enum_<Reason>(module, "Reason")
      .value("finished", Reason::finished)
      .value("drained", Reason::drained)
      .value("stopped", Reason::stopped)
      .value("evicted", Reason::evicted)
      .value("refused", Reason::refused)
      .value("mismatch", Reason::mismatch)
      .value("state_lost", Reason::state_lost)
      .value("failed", Reason::failed);
}

void bind_options(nb::module_& module) {
  nb::class_<Strategies>(module, "Strategies")
      .def(nb::init<bool, bool, bool>(), nb::kw_only(), "retry"_a = true, "recover"_a = true,
           "elastic"_a = true)
      .def_static("parse", &Strategies::parse, "words"_a)
      .def_rw("retry", &Strategies::retry)
      .def_rw("recover", &Strategies::recover)
      .def_rw("elastic", &Strategies::elastic);
  nb::class_<MindSpeedFlags>(module, "MindSpeedFlags")
      .def(nb::init<bool, bool, bool, bool, bool>(), nb::kw_only(),
           "enable_high_availability"_a = false, "enable_hbmfault_repair"_a = false,
           "enable_worker_reboot"_a = false, "enable_elastic_training"_a = false,
           "distributed_optimizer_no_replica"_a = false);
  nb::class_<Options> options(module, "Options");
  options.def(nb::init<>())
      .def_static("from_environment", &Options::from_environment)
      .def("apply", &Options::apply, "flags"_a);
  option::for_each_row([&]<class Field, class Kind>(const option::Row<Field, Kind>& row) {
    if constexpr (requires(Field field) { field.has_value(); }) {
      options.def_rw(row.name, row.field, nb::for_setter(nb::arg("value").none()));
    } else if (row.name != nullptr) {
      options.def_rw(row.name, row.field);
    }
  });
}

void bind_mesh(nb::module_& module) {
  nb::class_<MeshShape>(module, "MeshShape")
      .def(nb::init<int, int, int, int, std::string, int, std::optional<int>>(), nb::kw_only(),
           "tp"_a = 1, "cp"_a = 1, "ep"_a = 1, "pp"_a = 1, "order"_a = MeshShape{}.order,
           "virtual_stages"_a = 1, "split_rank"_a = nb::none())
      .def_ro("tp", &MeshShape::tp)
      .def_ro("cp", &MeshShape::cp)
      .def_ro("ep", &MeshShape::ep)
      .def_ro("pp", &MeshShape::pp)
      .def_ro("order", &MeshShape::order)
      .def_ro("virtual_stages", &MeshShape::virtual_stages)
      .def_ro("split_rank", &MeshShape::split_rank)
      .def("__eq__", &MeshShape::operator==, nb::is_operator(),
           nb::sig("def __eq__(self, other: object, /) -> bool"));
  nb::class_<Coordinates>(module, "Coordinates")
      .def_ro("tp", &Coordinates::tp)
      .def_ro("cp", &Coordinates::cp)
      .def_ro("dp", &Coordinates::dp)
      .def_ro("pp", &Coordinates::pp)
      .def_ro("expert_tp", &Coordinates::expert_tp)
      .def_ro("ep", &Coordinates::ep)
      .def_ro("expert_dp", &Coordinates::expert_dp);
  nb::class_<Seeds>(module, "Seeds")
      .def_ro("base", &Seeds::base)
      .def_ro("tensor", &Seeds::tensor)
      .def_ro("expert", &Seeds::expert);
  nb::class_<Mesh>(module, "Mesh")
      .def(nb::init<int, MeshShape>(), "world"_a = 1, "shape"_a = MeshShape{})
      .def_prop_ro("shape", &Mesh::shape)
      .def_prop_ro("world", &Mesh::world)
      .def_prop_ro("dp", &Mesh::dp)
      .def_prop_ro("expert_dp", &Mesh::expert_dp)
      .def_prop_ro("first_rank", &Mesh::first_rank)
      .def_prop_ro("last_rank", &Mesh::last_rank)
      .def("coordinates", &Mesh::coordinates, "rank"_a)
      .def_static("group_names", &Mesh::group_names)
      .def("groups", &Mesh::groups, "name"_a)
      .def("group_of", &Mesh::group_of, "name"_a, "rank"_a)
      .def("previous_stage", &Mesh::previous_stage, "rank"_a)
      .def("next_stage", &Mesh::next_stage, "rank"_a)
      .def("is_first_stage", &Mesh::is_first_stage, "rank"_a, "chunk"_a = nb::none())
      .def("is_last_stage", &Mesh::is_last_stage, "rank"_a, "chunk"_a = nb::none())
      .def("seeds", &Mesh::seeds, "seed"_a, "rank"_a, nb::kw_only(), "vary_by_dp"_a = false);
}

void bind_reports(nb::module_& module) {
  nb::class_<Fault>(module, "Fault")
      .def_ro("cause", &Fault::cause)
      .def_ro("generation", &Fault::generation)
      .def_prop_ro("member", [](const Fault& f) { return static_cast<std::uint32_t>(f.member); })
      .def_ro("rank", &Fault::rank)
      .def_prop_ro("evidence", [](const Fault& fault) { return decode(fault.evidence); })
      .def_ro("group", &Fault::group)
      .def_ro("operation", &Fault::operation)
      .def("__str__", [](const Fault& fault) { return decode(to_string(fault)); });
  nb::class_<Recovery>(module, "Recovery")
      .def_ro("fault", &Recovery::fault)
      .def_ro("generation", &Recovery::generation)
      .def_ro("previous_world_size", &Recovery::previous_world_size)
      .def_ro("world_size", &Recovery::world_size)
      .def_ro("step", &Recovery::step)
      .def_ro("rolled_back", &Recovery::rolled_back)
      .def_ro("bytes_received", &Recovery::bytes_received)
      .def_ro("duration", &Recovery::duration);
  nb::class_<TensorInfo>(module, "TensorInfo")
      .def(nb::init<std::string, std::size_t, std::vector<std::size_t>>(), "name"_a, "offset"_a,
           "shape"_a);
  nb::class_<Shard>(module, "Shard")
      .def_ro("offset", &Shard::offset)
      .def_ro("count", &Shard::count)
      .def_ro("holders", &Shard::holders);
}

}  // namespace

void bind_values(nb::module_& module) {
  bind_enumerations(module);
  bind_options(module);
  bind_mesh(module);
  bind_reports(module);
}

}  // namespace regroup::python
