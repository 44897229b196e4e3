// The parts of the gradient reducer that regroup.torch.ReplicaOptimizer uses. Their contracts are
// in "regroup/gradient_reducer.hpp". Every call that waits releases the GIL.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <iterator>

#include "bindings.hpp"
#include "regroup/gradient_reducer.hpp"
#include "work.hpp"

namespace regroup::python {
namespace {

/// Parts of one sharded array: each is the offset of its first element, and its memory.
using ArrayParts = std::vector<std::pair<std::size_t, Array>>;

auto split_by_owner(const ArrayParts& parts, const std::vector<Shard>& shards) {
  std::vector<detail::ShardedBuffer> buffers;
  for (const auto& [offset, array] : parts) {
    buffers.push_back(detail::ShardedBuffer::of(array.writable(), offset, shards));
  }
  return buffers;
}

auto readable_parts(const ArrayParts& parts) {
  std::vector<detail::ArrayPart> readable;
  for (const auto& [offset, array] : parts) readable.push_back({offset, array.readable()});
  return readable;
}

/// The handle keeps the memory of `parts` alive.
PyWork start(Batch batch, const ArrayParts& parts) {
  PyWork started;
  for (const auto& [offset, array] : parts) started.arrays.push_back(array);
  started.work = batch.start();
  return started;
}

}  // namespace

void bind_gradients(nb::module_& module) {
  using namespace nb::literals;
  const nb::call_guard<nb::gil_scoped_release> without_gil{};

  nb::class_<detail::FixedPointFormat>(module, "FixedPointFormat")
      .def(nb::init<const Mesh&, int, int, int, double>(), "mesh"_a, "microbatches"_a,
           "terms_per_microbatch"_a, "fraction_bits"_a, "loss_scale"_a)
      .def(
          "accumulate",
          [](const detail::FixedPointFormat& self, const Array& terms, const Array& sums) {
            return self.accumulate(terms.readable(), sums.writable());
          },
          "terms"_a, "sums"_a, without_gil);
  module.def(
      "reduce_to_holders",
      [](const Group& group, const ArrayParts& parts, const std::vector<Shard>& shards,
         const ArrayParts& reduced) {
        auto buffers = split_by_owner(parts, shards);
        detail::reduce_to_owners(group, buffers).run();
        std::ranges::move(split_by_owner(reduced, shards), std::back_inserter(buffers));
        detail::send_to_holders(group, buffers, shards).run();
      },
      "group"_a, "parts"_a, "shards"_a, "reduced"_a, without_gil,
      "The owners have the sums of the `reduced` parts already.");
  module.def(
      "start_reducing_to_owners",
      [](const Group& group, const ArrayParts& parts, const std::vector<Shard>& shards) {
        return start(detail::reduce_to_owners(group, split_by_owner(parts, shards)), parts);
      },
      "group"_a, "parts"_a, "shards"_a, without_gil);
  module.def(
      "gather_from_owners",
      [](const Group& group, const ArrayParts& parts, const std::vector<Shard>& shards) {
        detail::gather_from_owners(group, split_by_owner(parts, shards)).run();
      },
      "group"_a, "parts"_a, "shards"_a, without_gil);
  module.def(
      "start_gathering_from_owners",
      [](const Group& group, const ArrayParts& parts, const std::vector<Shard>& shards) {
        return start(detail::gather_from_owners(group, split_by_owner(parts, shards)), parts);
      },
      "group"_a, "parts"_a, "shards"_a, without_gil);
  module.def(
      "apply_adamw",
      [](const ArrayParts& sums, const Array& master, const Array& exp_avg, const Array& exp_avg_sq,
         double lr, std::pair<double, double> betas, double eps, double weight_decay, double number,
         double scale) {
        detail::apply_adamw({lr, betas.first, betas.second, eps, weight_decay, number, scale},
                            readable_parts(sums), master.writable(), exp_avg.writable(),
                            exp_avg_sq.writable());
      },
      "sums"_a, "master"_a, "exp_avg"_a, "exp_avg_sq"_a, nb::kw_only(), "lr"_a, "betas"_a, "eps"_a,
      "weight_decay"_a, "number"_a, "scale"_a, without_gil);
  module.def(
      "summarize_step",
      [](const Group& world, const std::vector<double>& squares, const ArrayParts& sums,
         const std::vector<double>& losses, int microbatches, double scale, double max_norm) {
        const auto step = detail::summarize_step(world, squares, readable_parts(sums), losses,
                                                 microbatches, scale, max_norm);
        return std::tuple(step.loss, step.gradient_norm, step.skipped, step.scale);
      },
      "world"_a, "squares"_a, "sums"_a, "losses"_a, "microbatches"_a, "scale"_a, "max_norm"_a,
      without_gil,
      "Returns the mean loss, the gradient norm, whether to skip the step, and the clipped scale.");
}

}  // namespace regroup::python
