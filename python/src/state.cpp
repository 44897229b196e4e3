// What a program declares to its job: the mesh, groups, protected state and hooks.

#include "py_job.hpp"

namespace regroup::python {
namespace {

using namespace nb::literals;

/// Keeps the latest array alive, because the job uses it even if the program has dropped it.
struct PyResizableState {
  std::shared_ptr<Array> memory;
  ResizableState state;
};

struct PyShardedState {
  ShardedState state;
  int device = 0;
};

struct PyCopy {
  Rank owner;
  std::size_t offset;
  nb::any values;
};

void update(const std::vector<PyShardedState>& holders, std::size_t copy,
            const Hook<std::size_t, List<nb::any>>& kernel, std::size_t run_length) {
  std::vector<ShardedState> states;
  states.reserve(holders.size());
  for (const PyShardedState& holder : holders) states.push_back(holder.state);
  const auto rewrite = [&](std::size_t offset, std::span<const Buffer> values) {
    const nb::gil_scoped_acquire locked;
    nb::list arrays;
    for (const Buffer part : values) arrays.append(lend(part, holders.front().device));
    call(kernel, nb::make_tuple(offset, arrays));
  };
  const nb::gil_scoped_release unlocked;
  ShardedState::update(states, copy, rewrite, run_length);
}

PyShardedState shard(const PyJob& self, std::string name, const Group& group, DataType type,
                     std::size_t count, std::size_t granule,
                     const std::optional<Hook<std::size_t, nb::any>>& initialize,
                     std::vector<TensorInfo> contents, std::optional<int> device,
                     std::uintptr_t stream) {
  ShardedSpec spec{type, count, granule, {}, std::move(contents)};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python knows a stream as a number.
  if (device) spec.device = CudaStream{reinterpret_cast<void*>(stream)};
  if (initialize) {
    spec.initialize = [fill = Callback(*initialize), device](std::size_t offset, Buffer values) {
      const nb::gil_scoped_acquire locked;
      fill(offset, lend(values, device.value_or(0)));
    };
  }
  return {self.get()->shard(std::move(name), std::move(spec), group), device.value_or(0)};
}

PyResizableState protect_resizable(const PyJob& self, std::string name, nb::handle memory,
                                   const Callable<nb::object, std::size_t>& resize,
                                   Protection protection, const Group& group) {
  const auto array = std::make_shared<Array>(Array::of(memory));
  const auto replace = [array, function = Callback(resize)](std::size_t count) {
    const nb::gil_scoped_acquire locked;
    *array = Array::of(call(function.get(), nb::make_tuple(count)));
    return array->writable();
  };
  return {array, self.get()->protect_resizable(std::move(name), array->writable(), replace,
                                               protection, group)};
}

void set_batching(const PyJob& self, int microbatches, std::uint64_t seed,
                  const std::optional<Callable<int, std::int64_t>>& ramp) {
  Batching batching{microbatches, seed};
  if (ramp) {
    batching.ramp = [function = Callback(*ramp)](std::int64_t consumed) {
      const nb::gil_scoped_acquire locked;
      int count = 0;
      if (nb::try_cast(call(function.get(), nb::make_tuple(consumed)), count)) return count;
      throw UsageError("the batch-size ramp must return an int");
    };
  }
  self.get()->set_batching(std::move(batching));
}

template <class... Args>
void bind_hook(nb::class_<PyJob>& job, const char* name, auto add) {
  job.def(
      name,
      [add](const PyJob& self, const Hook<Args...>& hook) {
        return PyRegistration{{}, (*self.get().*add)(Callback(hook))};
      },
      "hook"_a);
}

}  // namespace

void bind_state(nb::module_& module) {
  nb::class_<PyRegistration>(module, "Registration",
                             "Keeps state or a hook registered until it is released or collected.")
      .def("release", &PyRegistration::release)
      .def("__enter__", [](nb::handle_t<PyRegistration> self) { return self; })
      .def(
          "__exit__",
          [](PyRegistration& self, nb::handle, nb::handle, nb::handle) { self.release(); },
          "type"_a.none(), "value"_a.none(), "traceback"_a.none());
  nb::class_<PyResizableState>(module, "ResizableState",
                               "Keeps state and its latest array registered until it is collected.")
      .def(
          "assign",
          [](const PyResizableState& self, nb::handle memory) {
            Array array = Array::of(memory);
            self.state.assign(array.writable());
            *self.memory = std::move(array);
          },
          "memory"_a);
  nb::class_<PyCopy>(module, "Copy")
      .def_ro("owner", &PyCopy::owner)
      .def_ro("offset", &PyCopy::offset)
      .def_ro(
          "values", &PyCopy::values,
          "For `from_dlpack`. Only read it, and not after the step or the hook that asked for it.");
  nb::class_<PyShardedState>(module, "ShardedState")
      .def("shards",
           [](const PyShardedState& self) {
             return std::vector<Shard>(self.state.shards().begin(), self.state.shards().end());
           })
      .def("copies",
           [](const PyShardedState& self) {
             List<PyCopy> copies;
             for (const Copy& copy : self.state.copies()) {
               copies.append(PyCopy{copy.owner, copy.offset, lend(copy.values, self.device)});
             }
             return copies;
           })
      .def_static("update", &update, "states"_a, "copy"_a, "kernel"_a, nb::kw_only(),
                  "run_length"_a = 0,
                  "`kernel` gets arrays for `from_dlpack`, which are valid until it returns.")
      .def(
          "verify", [](const PyShardedState& self, std::size_t copy) { self.state.verify(copy); },
          "copy"_a, nb::call_guard<nb::gil_scoped_release>());
}

void bind_declarations(nb::class_<PyJob>& job) {
  job.def("set_mesh", blocking(&Job::set_mesh), "shape"_a);
  job.def("world", forwarded(&Job::world));
  job.def("group", forwarded(nb::overload_cast<std::string_view>(&Job::group)), "name"_a);
  job.def("group", forwarded(nb::overload_cast<std::vector<Rank>>(&Job::group)), "ranks"_a);
  job.def("local_group", forwarded(&Job::local_group), "ranks"_a);
  job.def("duplicate", blocking(&Job::duplicate), "group"_a);
  job.def(
      "protect",
      [](const PyJob& self, std::string name, nb::handle memory, Protection protection,
         const Group& group) {
        const Array array = Array::of(memory);
        return PyRegistration{
            array, self.get()->protect(std::move(name), array.writable(), protection, group)};
      },
      "name"_a, "memory"_a, "protection"_a, "group"_a);
  job.def("protect_resizable", &protect_resizable, "name"_a, "memory"_a, "resize"_a, "protection"_a,
          "group"_a);
  job.def("shard", &shard, "name"_a, "group"_a, nb::kw_only(), "type"_a = DataType::float32,
          "count"_a, "granule"_a = 1, "initialize"_a = nb::none(), "contents"_a = nb::tuple(),
          "device"_a = nb::none(), "stream"_a = 0,
          "With `device`, the index of the member's CUDA device, the state lies there.");
  job.def("set_batching", &set_batching, "microbatches"_a = 1, nb::kw_only(), "seed"_a = 0,
          "ramp"_a = nb::none());
  job.def("require_same", forwarded(&Job::require_same), "name"_a, "value"_a);

  bind_hook(job, "on_start", &Job::on_start);
  job.def(
      "on_reshard",
      [](const PyJob& self, Callable<nb::object, Checkpoint, std::string> hook) {
        const auto reshard = [function = Callback(std::move(hook)),
                              last = std::make_shared<std::optional<Array>>()](
                                 const Checkpoint& checkpoint, const std::string& name) {
          const nb::gil_scoped_acquire locked;
          last->reset();
          const nb::object lent = nb::cast(&checkpoint, nb::rv_policy::reference);
          const nb::object values = call(function.get(), nb::make_tuple(lent, name));
          if (nb::isinstance<nb::str>(values)) throw UsageError(nb::cast<std::string>(values));
          return last->emplace(Array::of(values)).readable();
        };
        return PyRegistration{{}, self.get()->on_reshard(reshard)};
      },
      "hook"_a,
      "The hook must not keep the checkpoint. To refuse it, the hook returns the reason as a str.");
  bind_hook(job, "on_publish", &Job::on_publish);
  bind_hook(job, "after_update", &Job::after_update);
  bind_hook(job, "after_restore", &Job::after_restore);
  bind_hook<Fault>(job, "before_recovery", &Job::before_recovery);
  bind_hook<Recovery>(job, "after_recovery", &Job::after_recovery);
}

}  // namespace regroup::python
