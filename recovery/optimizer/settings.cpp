#include "recovery/optimizer/settings.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <unordered_set>

#include "recovery/state/addresses.hpp"
#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/log.hpp"
#include "src/device/device.hpp"

namespace regroup {
namespace optimizer {
namespace {

constexpr std::size_t max_parameters = std::size_t{1} << 20;
constexpr std::size_t max_elements = std::size_t{1} << 40;
constexpr std::size_t max_name_bytes = 1024;
constexpr double largest_float = std::numeric_limits<float>::max();

void check_range(std::string_view name, double value, double least, double greatest) {
  require(value >= least && value <= greatest, "{} must be from {:g} to {:g}, not {}", name, least,
          greatest, value);
}

void check_adam(const AdamW& adam) {
  check_range("lr", adam.lr, 0, largest_float);
  require(adam.beta1 >= 0 && adam.beta1 < 1, "beta1 must be in [0, 1), not {}", adam.beta1);
  require(adam.beta2 >= 0 && adam.beta2 < 1, "beta2 must be in [0, 1), not {}", adam.beta2);
  // With an epsilon that is 0 as a float, a weight whose gradient is 0 would become NaN.
  check_range("epsilon", adam.epsilon, std::numeric_limits<float>::min(), largest_float);
  check_range("weight_decay", adam.weight_decay, 0, largest_float);
  require(adam.clip_norm >= 0, "clip_norm must be 0 or more, not {}", adam.clip_norm);
  for (const ParameterGroup& group : adam.groups) {
    check_range("a group's lr_scale", group.lr_scale, 0, largest_float);
    check_range("a group's weight_decay", group.weight_decay.value_or(0), 0, largest_float);
  }
}

void check_options(const OptimizerOptions& options) {
  require(!options.name.empty(), "the optimizer needs a name");
  check_range("fraction_bits", options.fraction_bits, 0, 59);
  require(options.bucket_bytes > 0, "bucket_bytes must be 1 or more");
  if (options.loss_scaling) {
    check_range("the initial loss scale", options.loss_scaling->initial, least_loss_scale,
                greatest_loss_scale);
    require(options.loss_scaling->growth_interval > 0, "growth_interval must be 1 or more, not {}",
            options.loss_scaling->growth_interval);
  }
}

std::string shape_text(const Parameter& parameter) {
  std::string text;
  for (const std::size_t extent : parameter.shape) {
    text += fmt::format("{}{}", text.empty() ? "" : "x", extent);
  }
  return text.empty() ? std::to_string(parameter.values.count()) : text;
}

void check_parameter(const Parameter& parameter, std::size_t groups) {
  const std::string name = log::printable(parameter.name);
  const Buffer values = parameter.values;
  require(parameter.group >= 0 && static_cast<std::size_t>(parameter.group) <= groups,
          "parameter {} is in group {}, but the groups are 0 to {}", name, parameter.group, groups);
  // The optimizer never reads a frozen parameter, so it may have any type, such as a quantised one.
  if (parameter.frozen) return;

  require(values.type() == DataType::float32 || values.type() == DataType::bfloat16,
          "parameter {} is {}, not float32 or bfloat16", name, to_string(values.type()));
  require(values.count() == 0 || values.data() != nullptr, "parameter {} has no memory", name);
  require(addresses_of(values).begin % size_of(values.type()) == 0, "parameter {} is misaligned",
          name);
  double elements = 1;  // Exact up to max_elements, and cannot wrap.
  for (const std::size_t extent : parameter.shape) elements *= static_cast<double>(extent);
  require(parameter.shape.empty() || elements == static_cast<double>(values.count()),
          "parameter {} has {} elements, but shape {}", name, values.count(),
          shape_text(parameter));
}

/// Checks Parameter::gradient. `first` is the first trained parameter, which the others must match.
void check_gradient(const Parameter& parameter, const Parameter& first) {
  const std::string name = log::printable(parameter.name);
  const Buffer gradient = parameter.gradient;
  const bool given = gradient.count() != 0;
  require(given == (first.gradient.count() != 0),
          "parameter {} has a gradient buffer and {} has none: give one for all, or for none",
          log::printable((given ? parameter : first).name),
          log::printable((given ? first : parameter).name));
  if (!given) return;
  require(gradient.count() == parameter.values.count(),
          "parameter {} has {} elements, but its gradient has {}", name, parameter.values.count(),
          gradient.count());
  require(gradient.type() == DataType::float32 || gradient.type() == parameter.values.type(),
          "the gradient of parameter {} is {}, not float32 or the parameter's own type", name,
          to_string(gradient.type()));
  require(gradient.data() != nullptr, "the gradient of parameter {} has no memory", name);
  require(addresses_of(gradient).begin % size_of(gradient.type()) == 0,
          "the gradient of parameter {} is misaligned", name);
  require(device::location_of(gradient) == device::location_of(parameter.values),
          "the gradient of parameter {} lies apart from it: both must be on the host, or on one "
          "stream",
          name);
}

void check_disjoint(std::span<const Parameter* const> trained) {
  struct Use {
    ConstBuffer memory;
    const Parameter* parameter;
    bool is_gradient;

    std::string text() const {
      return (is_gradient ? "the gradient of " : "parameter ") + log::printable(parameter->name);
    }
  };
  std::vector<Use> uses;
  for (const Parameter* parameter : trained) {
    uses.push_back({parameter->values, parameter, false});
    if (parameter->gradient.count() != 0) uses.push_back({parameter->gradient, parameter, true});
  }
  std::ranges::stable_sort(uses, {}, [](const Use& use) { return addresses_of(use.memory).begin; });
  const auto collide = [](const Use& a, const Use& b) {
    return addresses_of(a.memory).end > addresses_of(b.memory).begin;
  };
  const auto first = std::ranges::adjacent_find(uses, collide);
  if (first == uses.end()) return;
  const Use& second = first[1];
  require(first->is_gradient || second.is_gradient,
          "parameters {} and {} overlap in memory; list a tied weight once",
          log::printable(first->parameter->name), log::printable(second.parameter->name));
  throw UsageError(fmt::format("{} and {} overlap in memory", first->text(), second.text()));
}

/// Members compare these descriptions, and print them if they differ. So each has a few figures
/// that a person can read, and a digest of the rest.
std::string describe(std::span<const Parameter> parameters) {
  std::string full;
  std::size_t elements = 0;
  std::size_t bytes = 0;
  std::size_t frozen = 0;
  for (const Parameter& p : parameters) {
    full += fmt::format("{}:{} {} {} {} {} {} {} {} {}\n", p.name.size(), p.name, shape_text(p),
                        to_string(p.values.type()), p.group, p.frozen, p.expert, p.tensor_parallel,
                        p.shared, p.values.on_device());
    if (!p.frozen && p.gradient.count() != 0) full += to_string(p.gradient.type());
    elements += p.values.count();
    bytes += p.values.bytes();
    frozen += p.frozen ? 1 : 0;
  }
  return fmt::format("{} tensors ({} frozen) of {} elements in {} bytes, digest {:016x}",
                     parameters.size(), frozen, elements, bytes,
                     checksum(full.data(), full.size()));
}

std::string describe(const AdamW& adam) {
  std::string text =
      fmt::format("lr={} beta1={} beta2={} epsilon={} weight_decay={} clip_norm={}", adam.lr,
                  adam.beta1, adam.beta2, adam.epsilon, adam.weight_decay, adam.clip_norm);
  // Functions cannot be compared, so one value stands for the schedule. Step 1 is the only step for
  // which every schedule is surely defined.
  if (adam.schedule) text += fmt::format(" schedule(1)={:.9g}", adam.schedule(1));
  std::string groups;
  for (const ParameterGroup& group : adam.groups) {
    groups += fmt::format(" (lr_scale={} weight_decay={})", group.lr_scale,
                          group.weight_decay.value_or(adam.weight_decay));
  }
  if (adam.groups.size() <= 4) return text + groups;
  return fmt::format("{} and {} groups, digest {:016x}", text, adam.groups.size(),
                     checksum(groups.data(), groups.size()));
}

std::string describe(const OptimizerOptions& options) {
  std::string text = fmt::format("exact={} bucket_bytes={}", options.exact, options.bucket_bytes);
  if (options.exact) text += fmt::format(" fraction_bits={}", options.fraction_bits);
  if (options.masters_in_parameters) text += " masters_in_parameters=true";
  if (options.loss_scaling) {
    text += fmt::format(" loss_scale={} growth_interval={}", options.loss_scaling->initial,
                        options.loss_scaling->growth_interval);
  }
  return text;
}

}  // namespace

void validate(std::span<const Parameter> parameters, const AdamW& adam,
              const OptimizerOptions& options) {
  check_adam(adam);
  check_options(options);
  require(parameters.size() <= max_parameters, "an optimizer takes at most {} parameters, not {}",
          max_parameters, parameters.size());
  std::unordered_set<std::string_view> names;
  std::vector<const Parameter*> trained;
  std::size_t elements = 0;
  for (const Parameter& parameter : parameters) {
    require(!parameter.name.empty() && parameter.name.size() <= max_name_bytes,
            "the name of parameter {} must have 1 to {} bytes", names.size(), max_name_bytes);
    require(names.insert(parameter.name).second, "two parameters are named {}",
            log::printable(parameter.name));
    check_parameter(parameter, adam.groups.size());
    if (parameter.frozen || parameter.values.count() == 0) continue;
    require(parameter.values.count() <= max_elements - elements,
            "parameter {} takes the optimizer past 2^40 elements", log::printable(parameter.name));
    elements += parameter.values.count();
    require(trained.empty() || device::location_of(parameter.values) ==
                                   device::location_of(trained.front()->values),
            "parameter {} lies apart from the others: all must be on the host, or on one stream",
            log::printable(parameter.name));
    trained.push_back(&parameter);
    check_gradient(parameter, *trained.front());
  }
  check_disjoint(trained);
}

void require_same(Job& job, std::span<const Parameter> parameters, const AdamW& adam,
                  const OptimizerOptions& options) {
  job.require_same(options.name + "/parameters", describe(parameters));
  job.require_same(options.name + "/adamw", describe(adam));
  job.require_same(options.name + "/options", describe(options));
}

}  // namespace optimizer

Schedule warm_up_then_cosine(std::int64_t warm_up, std::int64_t steps, double floor) {
  require(warm_up >= 0 && steps >= 0, "a schedule cannot warm up for {} of {} steps", warm_up,
          steps);
  optimizer::check_range("a schedule's floor", floor, 0, 1);
  return [=](std::int64_t step) {
    if (step < warm_up) return static_cast<double>(step) / static_cast<double>(warm_up);
    if (step == warm_up) return 1.0;
    if (step >= steps) return floor;
    const double fallen =
        static_cast<double>(step - warm_up) / static_cast<double>(steps - warm_up);
    return floor + (1 - floor) * (1 + std::cos(std::numbers::pi * fallen)) / 2;
  };
}

}  // namespace regroup
