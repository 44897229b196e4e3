// The job's checks for wrong arithmetic, for regroup.torch. See regroup/detail/step_checks.hpp.

#include "py_job.hpp"
#include "regroup/detail/step_checks.hpp"

namespace regroup::python {
namespace {

using detail::StepChecks;

/// Python's `StepChecks`. It may outlive the job's own, and so looks that up in every call. A
/// wrapper of freed memory would also make nanobind abort once another object lay at its address.
struct PyChecks {
  /// The job cannot end while the result lives.
  std::shared_ptr<StepChecks> get() const {
    const std::shared_ptr<Job> alive = nb::inst_ptr<PyJob>(job)->get();
    return {alive, &alive->checks()};
  }

  nb::object job;
};

template <class Result, class... Args>
auto of_checks(Result (StepChecks::*method)(Args...)) {
  return [method](const PyChecks& self, Args... args) { return (*self.get().*method)(args...); };
}

template <class Result>
auto of_checks(Result (StepChecks::*method)() const) {
  return [method](const PyChecks& self) { return (*self.get().*method)(); };
}

/// Runs `work` on the checks without the GIL.
template <class Work>
auto without_gil(const PyChecks& self, Work work) {
  return nb::inst_ptr<PyJob>(self.job)->unlocked([&](Job& job) { return work(job.checks()); });
}

}  // namespace

void bind_checks(nb::module_& module, nb::class_<PyJob>& job) {
  using namespace nb::literals;
  using Digest = std::optional<std::uint64_t>;
  nb::class_<PyChecks>(module, "StepChecks")
      .def(
          "set_framework",
          [](const PyChecks& self, bool audits_passes, std::string platform) {
            self.get()->set_framework({audits_passes, true, std::move(platform)});
          },
          "audits_passes"_a, "platform"_a)
      .def_prop_ro("shift", of_checks(&StepChecks::shift))
      .def_prop_ro("is_skipping", of_checks(&StepChecks::is_skipping))
      .def_prop_ro("wants_digests", of_checks(&StepChecks::wants_digests))
      .def_prop_ro("is_auditing", of_checks(&StepChecks::is_auditing))
      .def_prop_ro("scans_every_gradient", of_checks(&StepChecks::scans_every_gradient))
      .def_prop_ro("miscomputes", of_checks(&StepChecks::miscomputes))
      .def_prop_ro("is_audit_due", of_checks(&StepChecks::is_audit_due))
      .def(
          "inspect",
          [](const PyChecks& self, nb::handle gradient) {
            self.get()->inspect(Array::of(gradient).writable());
          },
          "gradient"_a)
      .def(
          "digest_of",
          [](const PyChecks& self, nb::handle values) {
            return self.get()->digest_of(Array::of(values).readable());
          },
          "values"_a)
      .def(
          "checksum_of",
          [](const PyChecks& self, nb::handle sums, std::size_t offset) {
            return self.get()->checksum_of(Array::of(sums).readable(), offset);
          },
          "sums"_a, "offset"_a)
      .def(
          "check_reduction",
          [](const PyChecks& self, std::uint64_t balance) {
            without_gil(self, [&](StepChecks& checks) { checks.check_reduction(balance); });
          },
          "balance"_a)
      .def("note_own_non_finite", of_checks(&StepChecks::note_own_non_finite))
      .def("alarm", of_checks(&StepChecks::alarm), "reason"_a)
      .def("observe", of_checks(&StepChecks::observe), "loss"_a, "gradient_norm"_a)
      .def("examine",
           [](const PyChecks& self) {
             without_gil(self, [](StepChecks& checks) { checks.examine(); });
           })
      .def(
          "audit",
          [](const PyChecks& self, Digest own, const Callable<Digest, int>& repeat) {
            const auto repeat_with_gil = [&](int shift) {
              const nb::gil_scoped_acquire locked;
              return nb::cast<Digest>(call(repeat, nb::make_tuple(shift)));
            };
            without_gil(self, [&](StepChecks& checks) { checks.audit(own, repeat_with_gil); });
          },
          "own"_a.none(), "repeat"_a)
      .def(
          "exchange",
          [](const PyChecks& self, const nb::bytes& data, int shift) {
            const std::string_view own(data.c_str(), data.size());
            const std::string other =
                without_gil(self, [&](StepChecks& checks) { return checks.exchange(own, shift); });
            return nb::bytes(other.data(), other.size());
          },
          "data"_a, "shift"_a);
  job.def(
      "checks", [](const PyJob& self) { return PyChecks{nb::find(self)}; }, "For regroup.torch.");
}

}  // namespace regroup::python
