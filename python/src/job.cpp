// Jobs, steps and state. A job releases the GIL while it blocks, and takes the GIL to call Python.

#include "regroup/job.hpp"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <memory>
#include <utility>

#include "bindings.hpp"
#include "regroup/detail/step_checks.hpp"

namespace regroup::python {
namespace {

using namespace nb::literals;

/// A Python callable whose result is ignored.
template <class... Args>
using Hook = Callable<nb::object, Args...>;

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

  /// The arguments are copied, so Python may keep them.
  template <class... Args>
  void operator()(Args... args) const {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire locked;
    call(get(), nb::make_tuple(std::move(args)...));
  }

 private:
  std::shared_ptr<PyObject> function_;
};

/// A Callback that takes no arguments, and has a result.
template <class Result>
std::function<Result()> asking(const Callable<Result>& function) {
  return [kept = Callback(function)] {
    const nb::gil_scoped_acquire locked;
    return nb::cast<Result>(call(kept.get(), nb::make_tuple()));
  };
}

/// The stacks of Python's threads, innermost frame first, for the report of a hang. The native
/// stack would show only the interpreter's own functions.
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

/// Python's `Job`. Python does not say when an object is destroyed, so a job is ended explicitly,
/// by finish(), fail() or abandon(). The GIL guards the fields.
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

  /// Calls `leave`, if given, and destroys the job. Destroying finishes a job that has not ended
  /// yet.
  void end(const std::function<void(Job&)>& leave = {}) {
    if (job_ && ::getpid() != pid_) {
      // In a forked child the job is leaked, because its destructor would join threads that only
      // the parent has.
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

/// Makes a method of PyJob that calls `method` of the job and returns a copy of the result.
template <class Result, class... Args>
auto forwarded(Result (Job::*method)(Args...)) {
  return [method](const PyJob& self, Args... args) {
    return (*self.get().*method)(std::forward<Args>(args)...);
  };
}

template <class Result, class... Args>
auto forwarded(Result (Job::*method)(Args...) const) {
  return [method](const PyJob& self, Args... args) {
    return (*self.get().*method)(std::forward<Args>(args)...);
  };
}

/// The same for a method that can block, and so must run without the GIL.
template <class Result, class... Args>
auto blocking(Result (Job::*method)(Args...)) {
  return [method](const PyJob& self, Args... args) {
    return self.unlocked([&](Job& job) { return (job.*method)(std::forward<Args>(args)...); });
  };
}

/// Python's `Step`. It copies the step's values, because functions that the body hands to
/// on_update() and on_commit() may read them after the body has returned.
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

/// `registration` is declared last, so that it is released before the memory that it refers to.
struct PyRegistration {
  std::optional<Array> memory;
  Registration registration;

  void release() {
    registration = {};
    memory.reset();
  }
};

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

void bind_step(nb::module_& module) {
  nb::class_<PyStep>(module, "Step",
                     "Its values outlast the body. Its methods then raise UsageError.")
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
          "skip", [](const PyStep& self, std::string_view reason) { self.live().skip(reason); },
          "reason"_a)
      .def(
          "alarm", [](const PyStep& self, std::string_view reason) { self.live().alarm(reason); },
          "reason"_a)
      .def(
          "check",
          [](const PyStep& self, nb::handle gradients) {
            self.live().check(Array::of(gradients).writable());
          },
          "gradients"_a)
      .def_prop_ro("skipped", [](const PyStep& self) { return self.live().skipped(); })
      .def_prop_ro("replaying", [](const PyStep& self) { return self.live().replaying(); })
      .def(
          "on_update",
          [](const PyStep& self, const nb::callable& update) {
            self.live().on_update(Callback(update));
            return update;
          },
          "update"_a, nb::sig("def on_update(self, update: _Function) -> _Function"))
      .def(
          "on_commit",
          [](const PyStep& self, const nb::callable& committed) {
            self.live().on_commit(Callback(committed));
            return committed;
          },
          "committed"_a, nb::sig("def on_commit(self, committed: _Function) -> _Function"));
}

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

void bind_start_up(nb::class_<PyJob>& job) {
  job.def("remember", forwarded(&Job::remember), "key"_a, "value"_a);
  job.def("recall", forwarded(&Job::recall), "key"_a);
  job.def("recover_at_full_size", blocking(&Job::recover_at_full_size));
  job.def("limit_world_size", forwarded(&Job::limit_world_size), "ranks"_a);
  job.def("allow_resize_by_restart", forwarded(&Job::allow_resize_by_restart), "least"_a, "most"_a);
  job.def("allow_communication_in_updates", forwarded(&Job::allow_communication_in_updates));
  job.def("start_after", forwarded(&Job::start_after), "step"_a);
  job.def("missed_start_up", forwarded(&Job::missed_start_up));
}

void bind_store(nb::module_& module, nb::class_<PyJob>& job) {
  nb::enum_<StoreOp>(module, "StoreOp")
      .value("get", StoreOp::get)
      .value("set", StoreOp::set)
      .value("append", StoreOp::append)
      .value("add", StoreOp::add)
      .value("compare_set", StoreOp::compare_set)
      .value("erase", StoreOp::erase)
      .value("list", StoreOp::list);
  job.def(
      "store",
      [](const PyJob& self, StoreOp op, const std::string& key, const nb::bytes& value,
         const nb::bytes& expected) -> std::optional<nb::bytes> {
        const std::string_view given(value.c_str(), value.size());
        const std::string_view old(expected.c_str(), expected.size());
        const std::optional<std::string> result = self.unlocked(
            [&](Job& j) { return j.store(op, key, std::string(given), std::string(old)); });
        return result ? std::optional(nb::bytes(result->data(), result->size())) : std::nullopt;
      },
      "op"_a, "key"_a, "value"_a = nb::bytes(""), "expected"_a = nb::bytes(""));
}

void bind_plans(nb::module_& module, nb::class_<PyJob>& job) {
  nb::class_<Next> next(module, "Next");
  nb::enum_<Next::Kind>(next, "Kind")
      .value("step", Next::Kind::step)
      .value("section", Next::Kind::section)
      .value("end", Next::Kind::end);
  next.def(nb::init<Next::Kind, std::int64_t, std::int64_t>(), "kind"_a, "step"_a = 0,
           "sections"_a = 0);
  job.def_prop_ro("sections", forwarded(&Job::sections));
  job.def(
      "follow",
      [](const PyJob& self, const nb::typed<nb::callable, Next()>& chooser,
         const Hook<PyStep>& function) {
        const Callback plan(chooser);
        const Callback body(function);
        const auto choose = [&] {
          const nb::gil_scoped_acquire locked;
          return nb::cast<Next>(call(plan.get(), nb::make_tuple()));
        };
        self.unlocked([&](Job& j) { j.run(choose, [&](Step& step) { run_body(body, step); }); });
      },
      "plan"_a, "body"_a, "A run with a plan.");
}

void bind_steps(nb::class_<PyJob>& job) {
  job.def(
      "run",
      [](const PyJob& self, std::int64_t last_step, const Hook<PyStep>& function) {
        const Callback body(function);
        self.unlocked([&](Job& j) { j.run(last_step, [&](Step& step) { run_body(body, step); }); });
      },
      "last_step"_a, "body"_a);
  job.def(
      "once",
      [](const PyJob& self, const Hook<>& function) {
        const Callback body(function);
        return self.unlocked([&](Job& j) { return j.once(body); });
      },
      "body"_a);
  job.def(
      "long_phase",
      [](const PyJob& self, std::string name, Duration limit) {
        return PyRegistration{{}, self.get()->long_phase(std::move(name), limit)};
      },
      "name"_a, "limit"_a, "Use it in a `with` statement. A float is seconds.");
  job.def("log_scalar", forwarded(&Job::log_scalar), "name"_a, "value"_a);
  job.def("recover", blocking(&Job::recover));
  job.def("check", forwarded(&Job::check));
  job.def("abort", forwarded(&Job::abort), "reason"_a);
  job.def("stop", blocking(&Job::stop), "reason"_a);
  job.def(
      "roll_back",
      [](const PyJob& self, std::int64_t step, std::string_view reason,
         const std::optional<std::pair<MicrobatchId, MicrobatchId>>& bad) {
        if (bad) self.get()->roll_back(step, reason, {bad->first, bad->second});
        self.get()->roll_back(step, reason);
      },
      "step"_a, "reason"_a, "bad"_a = nb::none());
  job.def_prop_ro("skipped_steps", forwarded(&Job::skipped_steps));
  job.def(
      "watch_weights",
      [](const PyJob& self, const std::vector<std::string>& states,
         const Callable<bool>& are_finite) {
        return PyRegistration{{}, self.get()->checks().watch_weights(states, asking(are_finite))};
      },
      "states"_a, "are_finite"_a, "For regroup.torch.");
  job.def(
      "watch_program",
      [](const PyJob& self, const Callable<std::string>& describe) {
        return PyRegistration{{}, self.get()->checks().watch_program(asking(describe))};
      },
      "describe"_a, "For regroup.torch.");
  job.def(
      "checks", [](const PyJob& self) { return &self.get()->checks(); }, nb::rv_policy::reference,
      "For regroup.torch. The result must not be used once the job has ended.");
  job.def(
      "report_damage",
      [](const PyJob& self, nb::handle memory, std::string_view reason) {
        self.get()->report_damage(Array::of(memory).readable(), reason);
      },
      "memory"_a, "reason"_a);
  job.def("request_stop", forwarded(&Job::request_stop), "reason"_a);
  job.def("handle_signals", forwarded(&Job::handle_signals));
  job.def("request_leave", forwarded(&Job::request_leave));
}

PyJob join(const std::optional<Options>& given) {
  const Options options = given ? *given : Options::from_environment();
  const nb::gil_scoped_release unlocked;
  return PyJob(Job::join(options));
}

}  // namespace

void bind_job(nb::module_& module) {
  module.attr("no_microbatch") = no_microbatch;
  bind_checks(module);
  bind_step(module);
  bind_state(module);

  nb::class_<PyJob> job(module, "Job",
                        "Ends with `finish`, `fail`, `abandon` or its `with` block. A job that is "
                        "dropped is abandoned.");
  job.def_static("join", &join, "options"_a = nb::none())
      .def(
          "finish", [](PyJob& self) { self.end(); }, "Waits for the other ranks to finish too.")
      .def(
          "fail",
          [](PyJob& self, const std::string& reason) { self.end([&](Job& j) { j.fail(reason); }); },
          "reason"_a)
      .def(
          "abandon", [](PyJob& self) { self.end(&Job::abandon); },
          "Leaves at once, which the others take for a death.")
      .def("__enter__", [](nb::handle_t<PyJob> self) { return self; })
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
          "type"_a.none(), "value"_a.none(), "traceback"_a.none(),
          "Calls `finish`, or `fail` on any exception but that of `sys.exit(0)`.")
      .def_prop_ro("options", forwarded(&Job::options))
      .def_prop_ro(
          "member",
          [](const PyJob& self) { return static_cast<std::uint32_t>(self.get()->member()); })
      .def_prop_ro("generation", forwarded(&Job::generation))
      .def_prop_ro("rank", forwarded(&Job::rank))
      .def_prop_ro("world_size", forwarded(&Job::world_size))
      .def_prop_ro("mesh", forwarded(&Job::mesh))
      .def_prop_ro("step", forwarded(&Job::step))
      .def_prop_ro("catching_up", forwarded(&Job::catching_up))
      .def_prop_ro("consumed_microbatches", forwarded(&Job::consumed_microbatches));
  bind_declarations(job);
  bind_start_up(job);
  bind_store(module, job);
  bind_plans(module, job);
  bind_steps(job);
}

}  // namespace regroup::python
