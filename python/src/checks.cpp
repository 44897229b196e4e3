// The job's checks for wrong arithmetic, for regroup.torch. See regroup/detail/step_checks.hpp.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "regroup/detail/step_checks.hpp"

namespace regroup::python {

void bind_checks(nb::module_& module) {
  using namespace nb::literals;
  using detail::StepChecks;
  using Digest = std::optional<std::uint64_t>;
  nb::class_<StepChecks>(module, "StepChecks")
      .def(
          "set_framework",
          [](StepChecks& self, bool audits_passes, std::string platform) {
            self.set_framework({audits_passes, true, std::move(platform)});
          },
          "audits_passes"_a, "platform"_a)
      .def_prop_ro("shift", &StepChecks::shift)
      .def_prop_ro("is_skipping", &StepChecks::is_skipping)
      .def_prop_ro("wants_digests", &StepChecks::wants_digests)
      .def_prop_ro("is_auditing", &StepChecks::is_auditing)
      .def_prop_ro("scans_every_gradient", &StepChecks::scans_every_gradient)
      .def_prop_ro("miscomputes", &StepChecks::miscomputes)
      .def_prop_ro("is_audit_due", &StepChecks::is_audit_due)
      .def(
          "inspect",
          [](StepChecks& self, nb::handle gradient) {
            self.inspect(Array::of(gradient).writable());
          },
          "gradient"_a)
      .def(
          "digest_of",
          [](const StepChecks& self, nb::handle values) {
            return self.digest_of(Array::of(values).readable());
          },
          "values"_a)
      .def(
          "checksum_of",
          [](const StepChecks& self, nb::handle sums, std::size_t offset) {
            return self.checksum_of(Array::of(sums).readable(), offset);
          },
          "sums"_a, "offset"_a)
      .def("check_reduction", &StepChecks::check_reduction, "balance"_a,
           nb::call_guard<nb::gil_scoped_release>())
      .def("note_own_non_finite", &StepChecks::note_own_non_finite)
      .def("alarm", &StepChecks::alarm, "reason"_a)
      .def("observe", &StepChecks::observe, "loss"_a, "gradient_norm"_a)
      .def("examine", &StepChecks::examine, nb::call_guard<nb::gil_scoped_release>())
      .def(
          "audit",
          [](StepChecks& self, Digest own, const Callable<Digest, int>& repeat) {
            const nb::gil_scoped_release unlocked;
            self.audit(own, [&](int shift) {
              const nb::gil_scoped_acquire locked;
              return nb::cast<Digest>(call(repeat, nb::make_tuple(shift)));
            });
          },
          "own"_a.none(), "repeat"_a)
      .def(
          "exchange",
          [](StepChecks& self, const nb::bytes& data, int shift) {
            const std::string_view own(data.c_str(), data.size());
            std::string other;
            {
              const nb::gil_scoped_release unlocked;
              other = self.exchange(own, shift);
            }
            return nb::bytes(other.data(), other.size());
          },
          "data"_a, "shift"_a);
}

}  // namespace regroup::python
