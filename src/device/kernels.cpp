#include "src/device/kernels.hpp"

#include <vector>

#include "src/base/check.hpp"
#include "src/device/launch.hpp"

namespace regroup::device {
namespace {

bool is_float_or(DataType other, ConstBuffer buffer) {
  return buffer.type() == DataType::float32 || buffer.type() == other;
}

bool holds_sums(ConstBuffer buffer) {
  return is_float_or(DataType::bfloat16, buffer) || buffer.type() == DataType::int64;
}

}  // namespace

void zero(Buffer values) {
  if (values.count() != 0) runtime::zero(values.data(), values.bytes(), route(values.stream()));
}

void convert(ConstBuffer from, Buffer to) {
  REGROUP_CHECK(from.count() == to.count());
  if (from.count() == 0) return;
  if (from.type() != to.type()) {
    REGROUP_CHECK(is_float_or(DataType::bfloat16, from) && is_float_or(DataType::bfloat16, to));
    launch(Convert{from.data(), from.type(), to.data(), to.type(), from.count()}, from.stream());
  } else if (from.data() != to.data()) {
    runtime::copy(from.data(), to.data(), from.bytes(), route(from.stream()));
  }
}

void split(ConstBuffer values, kernels::SplitFloats parts) {
  REGROUP_CHECK(values.type() == DataType::float32);
  launch(Split{static_cast<const float*>(values.data()), parts, values.count()}, values.stream());
}

void join(kernels::SplitFloats parts, Buffer values) {
  REGROUP_CHECK(values.type() == DataType::float32);
  launch(Join{parts, static_cast<float*>(values.data()), values.count()}, values.stream());
}

void accumulate(ConstBuffer terms, float* sums, kernels::Term term) {
  REGROUP_CHECK(is_float_or(DataType::bfloat16, terms));
  if (term == kernels::Term::first) return device::convert(terms, {sums, terms.count()});
  launch(Accumulate{terms.data(), terms.type(), sums, terms.count()}, terms.stream());
}

void accumulate(ConstBuffer terms, std::int64_t* sums, kernels::Term term,
                kernels::FixedPoint format, std::int32_t* misfit) {
  REGROUP_CHECK(is_float_or(DataType::bfloat16, terms));
  launch(AccumulateFixed{terms.data(), terms.type(), sums, terms.count(),
                         term == kernels::Term::first, format, misfit},
         terms.stream());
}

void add_squares(std::span<const Squared> parts) {
  const auto kernel_for = [](const Squared& part, double* sums) {
    const ConstBuffer values = part.values;
    REGROUP_CHECK(holds_sums(values));
    return Squares{values.data(),       values.type(),
                   values.count(),      part.offset % kernels::norm_block,
                   kernels::norm_block, sums};
  };
  std::size_t blocks = 0;
  for (const Squared& part : parts) blocks += kernel_for(part, nullptr).threads();
  if (blocks == 0) return;

  const CudaStream stream = parts.front().values.stream();
  const Scratch results(blocks * sizeof(double), stream);
  auto* next = results.data<double>();
  for (const Squared& part : parts) {
    const Squares kernel = kernel_for(part, next);
    launch(kernel, stream);
    next += kernel.threads();
  }
  std::vector<double> sums(blocks);
  copy(ConstBuffer(results.data<double>(), blocks).on(stream), sums);
  auto sum = sums.begin();
  for (const Squared& part : parts) {
    for (auto left = kernel_for(part, nullptr).threads(); left > 0; --left) part.sum->add(*sum++);
  }
}

void adamw(const kernels::AdamWFactors& factors, ConstBuffer gradients, kernels::AdamWArrays state,
           Buffer parameters) {
  if (parameters.count() == 0) parameters = {nullptr, gradients.count(), DataType::float32};
  REGROUP_CHECK(parameters.count() == gradients.count());
  REGROUP_CHECK(holds_sums(gradients));
  REGROUP_CHECK(is_float_or(DataType::bfloat16, parameters));
  launch(AdamW{factors, gradients.data(), gradients.type(), state.master, state.exp_avg,
               state.exp_avg_sq, parameters.data(), parameters.type(), gradients.count()},
         gradients.stream());
}

void reduce(ConstBuffer terms, Buffer output, ReduceOp op) {
  if (output.count() == 0) return;
  REGROUP_CHECK(terms.type() == output.type() && terms.count() % output.count() == 0);
  launch(Reduce{terms.data(), terms.count() / output.count(), output.data(), output.count(),
                output.type(), op},
         terms.stream());
}

}  // namespace regroup::device
