// Weight sync, for regroup.torch.weight_sync alone. Every call is given the weights' memory anew,
// so that nothing here keeps a tensor alive after its owner has moved or offloaded it.

#include "regroup/weight_sync.hpp"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>

#include "bindings.hpp"

namespace regroup::python {
namespace {

using Ranges = std::vector<std::pair<std::int64_t, std::int64_t>>;

/// The fields of a Weight.
using Description = std::tuple<std::string, Array, std::vector<std::int64_t>, int, Ranges, int>;

std::vector<Weight> weights_of(const std::vector<Description>& descriptions) {
  std::vector<Weight> weights;
  for (const auto& [name, array, shape, axis, ranges, chunk] : descriptions) {
    Weight& weight = weights.emplace_back(Weight{name, array.writable(), shape, axis, {}, chunk});
    for (const auto& [begin, end] : ranges) weight.ranges.push_back({begin, end});
  }
  return weights;
}

std::vector<Buffer> buffers_of(const std::vector<Array>& arrays) {
  std::vector<Buffer> buffers;
  buffers.reserve(arrays.size());
  for (const Array& array : arrays) buffers.push_back(array.writable());
  return buffers;
}

/// Owns a WeightSender or a WeightReceiver. close() destroys it, or else the end of a call that is
/// still using it does. The GIL guards the fields.
template <class Side>
class Handle {
 public:
  explicit Handle(Side side) : side_(std::make_shared<Side>(std::move(side))) {}
  Handle(Handle&&) noexcept = default;
  ~Handle() { close(); }

  /// Runs `work` on the sender or receiver without the GIL.
  template <class Work>
  auto unlocked(Work work) const {
    if (!side_) throw UsageError("this side of weight sync has been closed");
    if (::getpid() != pid_)
      throw UsageError("a forked process cannot use its parent's weight sync");
    const std::shared_ptr<Side> side = side_;
    const nb::gil_scoped_release release;
    return work(*side);
  }

  void close() {
    // In a forked child the object is leaked, because its destructor would join threads that only
    // the parent has.
    static auto& inherited = *new std::vector<std::shared_ptr<Side>>;
    if (side_ && ::getpid() != pid_) inherited.push_back(side_);
    side_.reset();
  }

 private:
  std::shared_ptr<Side> side_;
  pid_t pid_ = ::getpid();
};

using Sender = Handle<WeightSender>;
using Receiver = Handle<WeightReceiver>;

void bind_sender(nb::module_& module) {
  nb::class_<Sender>(module, "_WeightSender")
      .def("__init__",
           [](Sender* self, const Group& group, const Coordinates& coordinates,
              const std::vector<Description>& weights, const SyncOptions& options) {
             new (self) Sender(WeightSender(group, coordinates, weights_of(weights), options));
           })
      .def("publish",
           [](const Sender& self, std::int64_t version, const std::vector<Array>& arrays) {
             self.unlocked([&](WeightSender& sender) {
               sender.rebind(buffers_of(arrays));
               sender.publish(version);
             });
           })
      .def("await_receivers",
           [](const Sender& self, int count, Duration max_wait) {
             return self.unlocked(
                 [&](WeightSender& sender) { return sender.await_receivers(count, max_wait); });
           })
      .def("close", &Sender::close);
}

void bind_receiver(nb::module_& module) {
  nb::class_<Receiver>(module, "_WeightReceiver")
      .def("__init__",
           [](Receiver* self, const std::vector<Description>& weights, const SyncOptions& options) {
             new (self) Receiver(WeightReceiver(weights_of(weights), options));
           })
      .def("version",
           [](const Receiver& self) {
             return self.unlocked([](WeightReceiver& receiver) { return receiver.version(); });
           })
      .def("fetch",
           [](const Receiver& self, Duration max_wait) {
             return self.unlocked(
                 [&](WeightReceiver& receiver) { return receiver.fetch(max_wait); });
           })
      .def("update",
           [](const Receiver& self, Duration max_wait, const std::vector<Array>& arrays,
              const Callable<List<int>, List<int>>& maximum) {
             const auto agree = [&](std::span<std::int64_t> values) {
               const nb::gil_scoped_acquire locked;
               const auto agreed = nb::cast<std::vector<std::int64_t>>(
                   call(maximum, nb::make_tuple(std::vector(values.begin(), values.end()))));
               if (agreed.size() != values.size())
                 throw UsageError("a vote has changed its length");
               std::ranges::copy(agreed, values.begin());
             };
             return self.unlocked([&](WeightReceiver& receiver) {
               receiver.rebind(buffers_of(arrays));
               return receiver.update(max_wait, agree);
             });
           })
      .def("close", &Receiver::close);
}

}  // namespace

void bind_weight_sync(nb::module_& module) {
  nb::class_<SyncOptions>(module, "_SyncOptions")
      .def(nb::init<>())
      .def_rw("address", &SyncOptions::address)
      .def_rw("key", &SyncOptions::key)
      .def_rw("transport", &SyncOptions::transport)
      .def_rw("timeout", &SyncOptions::timeout)
      .def_rw("copies", &SyncOptions::copies)
      .def_rw("prefixes", &SyncOptions::prefixes)
      .def_rw("first_layer", &SyncOptions::first_layer);
  module.def("_split_evenly", [](const std::vector<std::int64_t>& sections, Rank rank, int ranks) {
    Ranges ranges;
    for (const auto& [begin, end] : split_evenly(sections, rank, ranks)) {
      ranges.emplace_back(begin, end);
    }
    return ranges;
  });
  bind_sender(module);
  bind_receiver(module);
}

}  // namespace regroup::python
