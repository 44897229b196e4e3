// Groups, batches and work. Every call that takes the group's lock releases the GIL first.

#include "regroup/group.hpp"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings.hpp"
#include "regroup/errors.hpp"
#include "work.hpp"

namespace regroup::python {
namespace {

using namespace nb::literals;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using OptionalCounts = std::optional<std::vector<std::size_t>>;

struct PyBatch {
  std::vector<Array> arrays;
  Batch batch;

  PyWork start() {
    PyWork started{std::exchange(arrays, {})};
    const nb::gil_scoped_release unlocked;
    started.work = batch.start();
    return started;
  }

  void run() {
    const std::vector<Array> held = std::exchange(arrays, {});
    const nb::gil_scoped_release unlocked;
    batch.run();
  }
};

/// The arrays of one operation. None stands for a buffer that only the root uses.
struct Arguments {
  Arguments(nb::handle in, nb::handle out) {
    if (!in.is_none()) input = arrays.emplace_back(Array::of(in)).readable();
    if (out.is(in) && !in.is_none()) {
      output = arrays.back().writable();  // A DLPack capsule can be read only once.
    } else if (!out.is_none()) {
      output = arrays.emplace_back(Array::of(out)).writable();
    }
  }

  std::vector<Array> arrays;
  ConstBuffer input;
  Buffer output;
};

template <class Operate>
void submit(const Group& group, const Arguments& arguments, Operate operate) {
  const nb::gil_scoped_release unlocked;
  operate(group, arguments.input, arguments.output);
}

template <class Operate>
nb::typed<nb::object, PyBatch> submit(PyBatch& batch, const Arguments& arguments, Operate operate) {
  batch.arrays.insert(batch.arrays.end(), arguments.arrays.begin(), arguments.arrays.end());
  static_cast<void>(operate(batch.batch, arguments.input, arguments.output));
  return nb::find(batch);
}

template <class Self>
void bind_reductions(nb::class_<Self>& bound) {
  using nb::handle;
  bound.def(
      "all_reduce",
      [](Self& self, handle input, handle output, ReduceOp op) {
        return submit(self, {input, output.is_none() ? input : output},
                      [&](auto& to, auto in, auto out) { to.all_reduce(in, out, op); });
      },
      "input"_a, "output"_a = nb::none(), nb::kw_only(), "op"_a = ReduceOp::sum);
  bound.def(
      "reduce",
      [](Self& self, handle input, handle output, Rank root, ReduceOp op) {
        return submit(self, {input, output},
                      [&](auto& to, auto in, auto out) { to.reduce(in, out, root, op); });
      },
      "input"_a, "output"_a.none(), "root"_a, nb::kw_only(), "op"_a = ReduceOp::sum);
  bound.def(
      "reduce_scatter",
      [](Self& self, handle input, handle output, const OptionalCounts& counts, ReduceOp op) {
        return submit(self, {input, output}, [&](auto& to, auto in, auto out) {
          counts ? to.reduce_scatter(in, out, *counts, op) : to.reduce_scatter(in, out, op);
        });
      },
      "input"_a, "output"_a, "counts"_a = nb::none(), nb::kw_only(), "op"_a = ReduceOp::sum);
}

template <class Self>
void bind_movements(nb::class_<Self>& bound) {
  using nb::handle;
  bound.def("barrier", [](Self& self) {
    return submit(self, {nb::none(), nb::none()}, [](auto& to, auto, auto) { to.barrier(); });
  });
  bound.def(
      "broadcast",
      [](Self& self, handle values, Rank root) {
        return submit(self, {values, values},
                      [&](auto& to, auto, auto out) { to.broadcast(out, root); });
      },
      "values"_a, "root"_a);
  bound.def(
      "all_gather",
      [](Self& self, handle input, handle output, const OptionalCounts& counts) {
        return submit(self, {input, output}, [&](auto& to, auto in, auto out) {
          counts ? to.all_gather(in, out, *counts) : to.all_gather(in, out);
        });
      },
      "input"_a, "output"_a, "counts"_a = nb::none());
  bound.def(
      "gather",
      [](Self& self, handle input, handle output, Rank root) {
        return submit(self, {input, output},
                      [&](auto& to, auto in, auto out) { to.gather(in, out, root); });
      },
      "input"_a, "output"_a.none(), "root"_a);
  bound.def(
      "scatter",
      [](Self& self, handle input, handle output, Rank root) {
        return submit(self, {input, output},
                      [&](auto& to, auto in, auto out) { to.scatter(in, out, root); });
      },
      "input"_a.none(), "output"_a, "root"_a);
  bound.def(
      "all_to_all",
      [](Self& self, handle input, handle output, const OptionalCounts& sent,
         const OptionalCounts& received) {
        if (sent.has_value() != received.has_value()) {
          throw UsageError("all_to_all: give both lists of counts, or neither");
        }
        return submit(self, {input, output}, [&](auto& to, auto in, auto out) {
          sent ? to.all_to_all(in, out, *sent, *received) : to.all_to_all(in, out);
        });
      },
      "input"_a, "output"_a, "input_counts"_a = nb::none(), "output_counts"_a = nb::none());
  bound.def(
      "send",
      [](Self& self, handle values, Rank peer) {
        return submit(self, {values, nb::none()},
                      [&](auto& to, auto in, auto) { to.send(in, peer); });
      },
      "values"_a, "peer"_a);
  bound.def(
      "recv",
      [](Self& self, handle values, Rank peer) {
        return submit(self, {nb::none(), values},
                      [&](auto& to, auto, auto out) { to.recv(out, peer); });
      },
      "values"_a, "peer"_a);
}

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::bytes to_python(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

List<nb::bytes> to_python(const std::vector<std::string>& strings) {
  nb::list list;
  for (const std::string& bytes : strings) list.append(to_python(bytes));
  return list;
}

/// Runs `receive` without the GIL, and converts its result with it.
template <class Receive>
auto receive_bytes(Receive receive) {
  return to_python([&] {
    const nb::gil_scoped_release unlocked;
    return receive();
  }());
}

void bind_byte_strings(nb::class_<Group>& bound) {
  bound.def(
      "broadcast_bytes",
      [](const Group& group, const nb::bytes& data, Rank root) {
        return receive_bytes(
            [&, bytes = view(data)] { return group.broadcast_bytes(bytes, root); });
      },
      "data"_a, "root"_a);
  bound.def(
      "all_gather_bytes",
      [](const Group& group, const nb::bytes& data) {
        return receive_bytes([&, bytes = view(data)] { return group.all_gather_bytes(bytes); });
      },
      "data"_a);
  bound.def(
      "gather_bytes",
      [](const Group& group, const nb::bytes& data, Rank root) {
        return receive_bytes([&, bytes = view(data)] { return group.gather_bytes(bytes, root); });
      },
      "data"_a, "root"_a);
  bound.def(
      "scatter_bytes",
      [](const Group& group, const std::vector<nb::bytes>& data, Rank root) {
        std::vector<std::string> strings;
        strings.reserve(data.size());
        for (const nb::bytes& bytes : data) strings.emplace_back(view(bytes));
        return receive_bytes([&] { return group.scatter_bytes(strings, root); });
      },
      "data"_a, "root"_a);
  bound.def(
      "send_bytes",
      [](const Group& group, const nb::bytes& data, Rank peer) {
        const std::string_view bytes = view(data);
        const nb::gil_scoped_release unlocked;
        group.send_bytes(bytes, peer);
      },
      "data"_a, "peer"_a);
  bound.def(
      "recv_bytes",
      [](const Group& group, Rank peer) {
        return receive_bytes([&] { return group.recv_bytes(peer); });
      },
      "peer"_a);
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::class_<PyWork>(module, "Work",
                     "Keeps its arrays alive. Dropping unfinished work aborts the step.")
      .def(
          "wait", [](PyWork& self) { self.work.wait(); }, Unlocked())
      .def("wait", &PyWork::wait_on, "stream"_a)
      .def_prop_ro("stream", &PyWork::stream)
      .def(
          "done", [](const PyWork& self) { return self.work.done(); }, Unlocked());

  nb::class_<PyBatch> batch(module, "Batch");
  batch.def("start", &PyBatch::start).def("run", &PyBatch::run);
  batch.def("order_with_collectives",
            [](PyBatch& self) { static_cast<void>(self.batch.order_with_collectives()); });
  bind_reductions(batch);
  bind_movements(batch);

  nb::class_<Group> group(module, "Group",
                          "In an operation, None stands for an array that only the root uses.");
  group.def_prop_ro("index", &Group::index)
      .def_prop_ro("name", &Group::name)
      .def_prop_ro("is_member", &Group::is_member, Unlocked())
      .def_prop_ro("rank", &Group::rank, Unlocked())
      .def_prop_ro("size", &Group::size, Unlocked())
      .def_prop_ro("ranks", &Group::ranks, Unlocked())
      .def_prop_ro("source_rank", &Group::source_rank, Unlocked())
      .def("set_timeout", &Group::set_timeout, "timeout"_a)
      .def(
          "tune",
          [](const Group& self, bool high_priority, int min_ctas, int max_ctas,
             int cga_cluster_size) {
            self.tune({high_priority, min_ctas, max_ctas, cga_cluster_size});
          },
          nb::kw_only(), "high_priority"_a = false, "min_ctas"_a = 0, "max_ctas"_a = 0,
          "cga_cluster_size"_a = 0, Unlocked())
      .def("probe", &Group::probe, "peer"_a, Unlocked())
      .def("batch", [](const Group& self) {
        return PyBatch{{}, self.batch()};
      });
  bind_reductions(group);
  bind_movements(group);
  bind_byte_strings(group);
}

}  // namespace regroup::python
