// The Device for CUDA memory, and the kernels that the NCCL back end calls directly.

#include <algorithm>
#include <vector>

#include "src/base/check.hpp"
#include "src/device/device.hpp"
#include "src/device/kernels.hpp"
#include "src/device/launch.hpp"

namespace regroup::device {
namespace {

bool is_float_or_bfloat16(ConstBuffer buffer) {
  return buffer.type() == DataType::float32 || buffer.type() == DataType::bfloat16;
}

/// Whether `buffer` has one of the types in which gradients are summed.
bool holds_sums(ConstBuffer buffer) {
  return is_float_or_bfloat16(buffer) || buffer.type() == DataType::int64;
}

class CudaDevice final : public Device {
  bool is_host_accessible() const noexcept override { return false; }
  bool collectives_may_fail_silently() const noexcept override { return true; }

  std::uint64_t run_length(std::uint64_t /*cache_sized*/, bool needs_scratch) const override {
    return std::uint64_t{1} << (needs_scratch ? 24 : 48);  // No array has more than 2^48 elements.
  }

  Allocation allocate(ConstBuffer like) const override {
    const auto memory = like.count() != 0 ? allocate_cuda(like.bytes(), like.stream()) : nullptr;
    return {memory, buffer_at(like.stream(), memory.get(), like.count(), like.type())};
  }

  Allocation allocate_scratch(ConstBuffer like) const override {
    const auto scratch = std::make_shared<Scratch>(like.bytes(), like.stream());
    return {scratch, buffer_at(like.stream(), scratch->data(), like.count(), like.type())};
  }

  void synchronize(ConstBuffer memory) const override { drain(memory.stream()); }

  void copy(ConstBuffer from, Buffer to) const override {
    // A copy of pageable host memory waits for its stream inside CUDA, with no timeout. So the
    // streams are drained first, which has one.
    of(from).synchronize(from);
    of(to).synchronize(to);
    const CudaStream stream = location_of(to).value_or(from.stream());
    runtime::copy(from.data(), to.data(), from.bytes(), route(stream));
    drain(stream);
  }

  void zero(Buffer values) const override { device::zero(values); }

  void checksum_blocks(ConstBuffer values, std::size_t first_bytes, std::size_t block_bytes,
                       std::span<std::uint64_t> sums) const override {
    const std::size_t first = std::min(first_bytes, values.bytes());
    REGROUP_CHECK(block_bytes != 0 &&
                  sums.size() == 1 + divide_up(values.bytes() - first, block_bytes));
    // Drain first. If the stream is stuck, that lasts until it is abandoned, and route() then picks
    // another. Work that was already on the stuck stream would never run.
    drain(values.stream());
    const CudaStream stream = route(values.stream());
    const Scratch results(sums.size_bytes(), stream);
    runtime::zero(results.data(), sums.size_bytes(), stream);
    launch(Checksum{static_cast<const unsigned char*>(values.data()), values.bytes(), first,
                    block_bytes, sums.size(), results.data<std::uint64_t>()},
           stream);
    copy(ConstBuffer(results.data(), sums.size_bytes()).on(stream),
         {sums.data(), sums.size_bytes(), DataType::uint8});
  }

  void convert(ConstBuffer from, Buffer to) const override { device::convert(from, to); }

  void split(ConstBuffer values, kernels::SplitFloats parts) const override {
    REGROUP_CHECK(values.type() == DataType::float32);
    launch(Split{static_cast<const float*>(values.data()), parts, values.count()}, values.stream());
  }

  void join(kernels::SplitFloats parts, Buffer values) const override {
    REGROUP_CHECK(values.type() == DataType::float32);
    launch(Join{parts, static_cast<float*>(values.data()), values.count()}, values.stream());
  }

  void accumulate(ConstBuffer terms, float* sums, kernels::Term term) const override {
    REGROUP_CHECK(is_float_or_bfloat16(terms));
    if (term == kernels::Term::first) return convert(terms, {sums, terms.count()});
    launch(Accumulate{terms.data(), terms.type(), sums, terms.count()}, terms.stream());
  }

  void accumulate(ConstBuffer terms, std::int64_t* sums, kernels::Term term,
                  kernels::FixedPoint format, std::int32_t* overflow) const override {
    REGROUP_CHECK(is_float_or_bfloat16(terms));
    launch(AccumulateFixed{terms.data(), terms.type(), sums, terms.count(),
                           term == kernels::Term::first, format, overflow},
           terms.stream());
  }

  /// The device sums the squares within each block, and the host adds the blocks' sums exactly.
  void add_squares(std::span<const SquaresPart> parts) const override {
    const auto kernel_for = [](const SquaresPart& part, double* sums) {
      const ConstBuffer values = part.values;
      REGROUP_CHECK(holds_sums(values));
      return Squares{values.data(),       values.type(),
                     values.count(),      part.offset % kernels::norm_block,
                     kernels::norm_block, sums};
    };
    std::size_t blocks = 0;
    for (const SquaresPart& part : parts) blocks += kernel_for(part, nullptr).threads();
    if (blocks == 0) return;

    const CudaStream stream = parts.front().values.stream();
    const Scratch results(blocks * sizeof(double), stream);
    auto* next = results.data<double>();
    for (const SquaresPart& part : parts) {
      const Squares kernel = kernel_for(part, next);
      launch(kernel, stream);
      next += kernel.threads();
    }
    std::vector<double> sums(blocks);
    copy(ConstBuffer(results.data<double>(), blocks).on(stream), sums);
    auto sum = sums.begin();
    for (const SquaresPart& part : parts) {
      for (auto left = kernel_for(part, nullptr).threads(); left > 0; --left) part.sum->add(*sum++);
    }
  }

  void adamw(const kernels::AdamWFactors& factors, ConstBuffer gradients,
             kernels::AdamWArrays state, Buffer parameters) const override {
    if (parameters.count() == 0) parameters = {nullptr, gradients.count(), DataType::float32};
    REGROUP_CHECK(parameters.count() == gradients.count());
    REGROUP_CHECK(holds_sums(gradients) && is_float_or_bfloat16(parameters));
    launch(AdamW{factors, gradients.data(), gradients.type(), state.master, state.exp_avg,
                 state.exp_avg_sq, parameters.data(), parameters.type(), gradients.count()},
           gradients.stream());
  }
};

constexpr CudaDevice cuda_instance;

}  // namespace

constinit const Device& cuda_device = cuda_instance;

void zero(Buffer values) {
  if (values.count() != 0) runtime::zero(values.data(), values.bytes(), route(values.stream()));
}

void convert(ConstBuffer from, Buffer to) {
  REGROUP_CHECK(from.count() == to.count());
  if (from.count() == 0) return;
  if (from.type() != to.type()) {
    REGROUP_CHECK(is_float_or_bfloat16(from) && is_float_or_bfloat16(to));
    launch(Convert{from.data(), from.type(), to.data(), to.type(), from.count()}, from.stream());
  } else if (from.data() != to.data()) {
    runtime::copy(from.data(), to.data(), from.bytes(), route(from.stream()));
  }
}

void reduce(ConstBuffer terms, Buffer output, ReduceOp op) {
  if (output.count() == 0) return;
  REGROUP_CHECK(terms.type() == output.type() && terms.count() % output.count() == 0);
  launch(Reduce{terms.data(), terms.count() / output.count(), output.data(), output.count(),
                output.type(), op},
         terms.stream());
}

}  // namespace regroup::device
