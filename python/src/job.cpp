// Jobs, steps and state. A job blocks without the GIL, and takes it to call back.

#include "regroup/job.hpp"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <memory>
#include <utility>

#include "bindings.hpp"

namespace regroup::python {
namespace {

using namespace nb::literals;

/// A Python callable that C++ may copy, call and destroy without the GIL.
class Callback {
 public:
  explicit Callback(nb::callable function)
      : function_(function.release().ptr(), [](PyObject* object) {
          if (!nb::is_alive()) return;
          const nb::gil_scoped_acquire locked;
          Py_DECREF(object);
        }) {}

  nb::handle get() const noexcept { return function_.get(); }

  /// Passes copies, which Python may keep.
  template <class... Args>
  void operator()(Args... args) const {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire locked;
    call(get(), nb::make_tuple(std::move(args)...));
  }

 private:
  std::shared_ptr<PyObject> function_;
};

/// The stacks of Python's threads, innermost frame first. A native stack shows only the
/// interpreter.
std::string python_stacks() {
  if (!nb::is_alive()) return {};
  const nb::gil_scoped_acquire locked;
  try {
    const nb::object frames = nb::module_::import_("sys").attr("_current_frames")();
    std::string text;
    for (const nb::handle thread : nb::module_::import_("threading").attr("enumerate")()) {
      nb::object frame = frames.attr("get")(thread.attr("ident"));
      nb::list lines;
      lines.append(nb::str("Python thread {!a}:").format(thread.attr("name")));
      for (int depth = 0; depth < 64 && !frame.is_none(); ++depth, frame = frame.attr("f_back")) {
        lines.append(nb::str("  File {0.f_code.co_filename!a}, line {0.f_lineno}, in "
                             "{0.f_code.co_name}")
                         .format(frame));
      }
      text += nb::cast<std::string>(nb::str("\n").attr("join")(lines)) + '\n';
    }
    return text;
  } catch (const nb::python_error& error) {
    return error.what();
  }
}

/// Python has no moment of destruction to count on, so a job ends by finish() or abandon().
class PyJob {
 public:
  explicit PyJob(Job job) : job_(std::make_shared<Job>(std::move(job))) {}
  PyJob(PyJob&&) = default;
  ~PyJob() {
    if (job_.use_count() == 1) end(&Job::abandon);
  }

  /// The job cannot end while the result lives.
  std::shared_ptr<Job> get() const {
    if (!job_) throw UsageError("this member has left its job");
    if (::getpid() != pid_) throw UsageError("a forked process cannot use its parent's job");
    return job_;
  }

  /// Runs `work` on the job without the GIL.
  template <class Work>
  auto unlocked(Work work) const {
    const std::shared_ptr<Job> job = get();
    const nb::gil_scoped_release release;
    return work(*job);
  }

  /// Finishes, unless `leave` has ended the job otherwise.
  void end(const std::function<void(Job&)>& leave = {}) {
    if (job_ && ::getpid() != pid_) {
      // The threads that its destructor would join are the parent's.
      static auto& inherited = *new std::vector<std::shared_ptr<Job>>;
      inherited.push_back(std::move(job_));
      return;
    }
    if (job_.use_count() > 1) throw UsageError("a job cannot end inside one of its own calls");
    std::shared_ptr<Job> job = std::move(job_);
    const nb::gil_scoped_release release;
    if (job && leave) leave(*job);
    job.reset();
  }

 private:
  std::shared_ptr<Job> job_;
  Registration stacks_ = job_->on_hang(python_stacks);
  pid_t pid_ = ::getpid();
};

/// Its values outlast the body, for the functions that it hands to the step.
struct PyStep {
  Step& live() const {
    if (step == nullptr) throw UsageError("this step's body has returned");
    return *step;
  }

  Step* step;
  std::int64_t number = step->number();
  std::vector<MicrobatchId> microbatches{step->microbatches().begin(), step->microbatches().end()};
  int global_microbatches = step->global_microbatches();
};

void run_body(const Callback& body, Step& step) {
  const nb::gil_scoped_acquire locked;
  const nb::object object = nb::cast(PyStep{&step});
  const auto expire = [](PyStep* ended) { ended->step = nullptr; };
  const std::unique_ptr<PyStep, decltype(expire)> guard(nb::inst_ptr<PyStep>(object));
  call(body.get(), nb::make_tuple(object));
}

/// The registration goes before the memory.
struct PyRegistration {
  std::optional<Array> memory;
  Registration registration;

  void release() {
    registration = {};
    memory.reset();
  }
};

/// The job uses the latest array, which the program may have let go of.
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
  nb::object values;
};

void bind_step(nb::module_& module) {
  nb::class_<PyStep>(module, "Step")
      .def_ro("number", &PyStep::number)
      .def_ro("microbatches", &PyStep::microbatches)
      .def_ro("global_microbatches", &PyStep::global_microbatches)
      .def(
          "seed", [](const PyStep& self, MicrobatchId id) { return self.live().seed(id); }, "id"_a)
      .def("commit",
           [](const PyStep& self) {
             Step& step = self.live();
             const nb::gil_scoped_release unlocked;
             step.commit();
           })
      .def_prop_ro("committed", [](const PyStep& self) { return self.live().committed(); })
      .def(
          "on_update",
          [](const PyStep& self, const nb::callable& update) {
            self.live().on_update(Callback(update));
            return update;
          },
          "update"_a)
      .def(
          "on_commit",
          [](const PyStep& self, const nb::callable& committed) {
            self.live().on_commit(Callback(committed));
            return committed;
          },
          "committed"_a);
}

void update(const std::vector<PyShardedState>& holders, std::size_t copy,
            const nb::callable& kernel, std::size_t run_length) {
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

void bind_state(nb::module_& module) {
  nb::class_<PyRegistration>(module, "Registration")
      .def("release", &PyRegistration::release)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def(
          "__exit__",
          [](PyRegistration& self, nb::handle, nb::handle, nb::handle) { self.release(); },
          "type"_a.none(), "value"_a.none(), "traceback"_a.none());
  nb::class_<PyResizableState>(module, "ResizableState")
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
      .def_ro("values", &PyCopy::values);
  nb::class_<PyShardedState>(module, "ShardedState")
      .def("shards",
           [](const PyShardedState& self) {
             return std::vector<Shard>(self.state.shards().begin(), self.state.shards().end());
           })
      .def("copies",
           [](const PyShardedState& self) {
             nb::list copies;
             for (const Copy& copy : self.state.copies()) {
               copies.append(PyCopy{copy.owner, copy.offset, lend(copy.values, self.device)});
             }
             return copies;
           })
      .def_static("update", &update, "states"_a, "copy"_a, "kernel"_a, nb::kw_only(),
                  "run_length"_a = 0)
      .def(
          "verify", [](const PyShardedState& self, std::size_t copy) { self.state.verify(copy); },
          "copy"_a, nb::call_guard<nb::gil_scoped_release>());
}

PyShardedState shard(const PyJob& self, std::string name, const Group& group, DataType type,
                     std::size_t count, std::size_t granule,
                     const std::optional<nb::callable>& initialize,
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
                                   const nb::callable& resize, Protection protection,
                                   const Group& group) {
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
                  const std::optional<nb::callable>& ramp) {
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

void bind_declarations(nb::class_<PyJob>& job) {
  job.def(
      "set_mesh",
      [](const PyJob& self, const MeshShape& shape) {
        self.unlocked([&](Job& j) { j.set_mesh(shape); });
      },
      "shape"_a);
  job.def("world", [](const PyJob& self) { return self.get()->world(); });
  job.def(
      "group", [](const PyJob& self, std::string_view name) { return self.get()->group(name); },
      "name"_a);
  job.def(
      "group",
      [](const PyJob& self, std::vector<Rank> ranks) {
        return self.get()->group(std::move(ranks));
      },
      "ranks"_a);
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
          "device"_a = nb::none(), "stream"_a = 0);
  job.def("set_batching", &set_batching, "microbatches"_a = 1, nb::kw_only(), "seed"_a = 0,
          "ramp"_a = nb::none());
  job.def(
      "require_same",
      [](const PyJob& self, const std::string& name, const std::string& value) {
        self.get()->require_same(name, value);
      },
      "name"_a, "value"_a);

  const auto bind_hook = [&](const char* name, auto add) {
    job.def(
        name,
        [add](const PyJob& self, const nb::callable& hook) {
          return PyRegistration{{}, (*self.get().*add)(Callback(hook))};
        },
        "hook"_a);
  };
  bind_hook("on_start", &Job::on_start);
  bind_hook("on_publish", &Job::on_publish);
  bind_hook("after_update", &Job::after_update);
  bind_hook("after_restore", &Job::after_restore);
  bind_hook("before_recovery", &Job::before_recovery);
  bind_hook("after_recovery", &Job::after_recovery);
}

void bind_start_up(nb::class_<PyJob>& job) {
  job.def(
      "remember",
      [](const PyJob& self, std::string key, std::string value) {
        self.get()->remember(std::move(key), std::move(value));
      },
      "key"_a, "value"_a);
  job.def(
      "recall", [](const PyJob& self, const std::string& key) { return self.get()->recall(key); },
      "key"_a);
  job.def("recover_at_full_size", [](const PyJob& self) {
    return self.unlocked([](Job& j) { return j.recover_at_full_size(); });
  });
  job.def(
      "limit_world_size", [](const PyJob& self, int ranks) { self.get()->limit_world_size(ranks); },
      "ranks"_a);
  job.def("missed_start_up", [](const PyJob& self) { self.get()->missed_start_up(); });
}

void bind_steps(nb::class_<PyJob>& job) {
  job.def(
      "run",
      [](const PyJob& self, std::int64_t last_step, const nb::callable& function) {
        const Callback body(function);
        self.unlocked([&](Job& j) { j.run(last_step, [&](Step& step) { run_body(body, step); }); });
      },
      "last_step"_a, "body"_a);
  job.def(
      "once",
      [](const PyJob& self, const nb::callable& function) {
        const Callback body(function);
        return self.unlocked([&](Job& j) { return j.once(body); });
      },
      "body"_a);
  job.def(
      "long_phase",
      [](const PyJob& self, std::string name, Duration limit) {
        return PyRegistration{{}, self.get()->long_phase(std::move(name), limit)};
      },
      "name"_a, "limit"_a);
  job.def(
      "log_scalar",
      [](const PyJob& self, std::string_view name, double value) {
        self.get()->log_scalar(name, value);
      },
      "name"_a, "value"_a);
  job.def("recover",
          [](const PyJob& self) { return self.unlocked([](Job& j) { return j.recover(); }); });
  job.def(
      "abort", [](const PyJob& self, std::string_view reason) { self.get()->abort(reason); },
      "reason"_a);
  job.def(
      "stop",
      [](const PyJob& self, const std::string& reason) {
        self.unlocked([&](Job& j) { j.stop(reason); });
      },
      "reason"_a);
  job.def(
      "roll_back",
      [](const PyJob& self, std::int64_t step, std::string_view reason) {
        self.get()->roll_back(step, reason);
      },
      "step"_a, "reason"_a);
  job.def(
      "report_damage",
      [](const PyJob& self, nb::handle memory, std::string_view reason) {
        self.get()->report_damage(Array::of(memory).readable(), reason);
      },
      "memory"_a, "reason"_a);
  job.def(
      "request_stop",
      [](const PyJob& self, const std::string& reason) { self.get()->request_stop(reason); },
      "reason"_a);
  job.def("handle_signals", [](const PyJob& self) { self.get()->handle_signals(); });
  job.def("request_leave", [](const PyJob& self) { self.get()->request_leave(); });
}

PyJob join(const std::optional<Options>& given) {
  const Options options = given ? *given : Options::from_environment();
  const nb::gil_scoped_release unlocked;
  return PyJob(Job::join(options));
}

}  // namespace

void bind_job(nb::module_& module) {
  module.attr("no_microbatch") = no_microbatch;
  bind_step(module);
  bind_state(module);

  nb::class_<PyJob> job(module, "Job");
  job.def_static("join", &join, "options"_a = nb::none())
      .def("finish", [](PyJob& self) { self.end(); })
      .def(
          "fail",
          [](PyJob& self, const std::string& reason) { self.end([&](Job& j) { j.fail(reason); }); },
          "reason"_a)
      .def("abandon", [](PyJob& self) { self.end(&Job::abandon); })
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def(
          "__exit__",
          [](PyJob& self, nb::handle type, nb::handle value, nb::handle) {
            if (type.is_none() ||
                (type.is(PyExc_SystemExit) && PyObject_Not(value.attr("code").ptr()) == 1)) {
              return self.end();
            }
            const auto why = nb::cast<std::string>(
                nb::module_::import_("regroup.errors").attr("_describe")(value));
            self.end([&](Job& j) { j.fail(why); });
          },
          "type"_a.none(), "value"_a.none(), "traceback"_a.none())
      .def_prop_ro("options", [](const PyJob& self) { return Options(self.get()->options()); })
      .def_prop_ro(
          "member",
          [](const PyJob& self) { return static_cast<std::uint32_t>(self.get()->member()); })
      .def_prop_ro("generation", [](const PyJob& self) { return self.get()->generation(); })
      .def_prop_ro("rank", [](const PyJob& self) { return self.get()->rank(); })
      .def_prop_ro("world_size", [](const PyJob& self) { return self.get()->world_size(); })
      .def_prop_ro("mesh", [](const PyJob& self) { return self.get()->mesh(); })
      .def_prop_ro("step", [](const PyJob& self) { return self.get()->step(); })
      .def_prop_ro("catching_up", [](const PyJob& self) { return self.get()->catching_up(); })
      .def_prop_ro("consumed_microbatches",
                   [](const PyJob& self) { return self.get()->consumed_microbatches(); });
  bind_declarations(job);
  bind_start_up(job);
  bind_steps(job);
}

}  // namespace regroup::python
