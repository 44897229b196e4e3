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

/// A kernel's table, copied to the device with no wait. Keep it until the stream has drained.
template <class Entry>
class Uploaded {
 public:
  Uploaded(std::span<const Entry> entries, CudaStream stream)
      : staged_(entries.size_bytes()), table_(entries.size_bytes(), stream) {
    std::ranges::copy(entries, staged_.data<Entry>());
    runtime::copy(staged_.data<void>(), table_.data(), entries.size_bytes(), stream);
  }

  const Entry* data() const noexcept { return table_.data<Entry>(); }

 private:
  Pinned staged_;
  Scratch table_;
};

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
    REGROUP_CHECK(block_bytes != 0);
    if (values.count() == 0) {
      std::ranges::fill(sums, 0);
      return;
    }
    // Drain first. If the stream is stuck, that lasts until it is abandoned, and route() then picks
    // another. Work that was already on the stuck stream would never run.
    drain(values.stream());
    const CudaStream stream = route(values.stream());
    const Scratch results(sums.size_bytes(), stream);
    const ChecksumArray array{static_cast<const unsigned char*>(values.data()), values.bytes(),
                              first_bytes, block_bytes, results.data<std::uint64_t>()};
    REGROUP_CHECK(sums.size() == array.blocks());
    const Uploaded table(std::span(&array, 1), stream);
    launch(Checksum{table.data(), 1, sums.size(), nullptr}, stream);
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

  /// One launch covers all parts. The device builds a few exact sums for each of the parts' `sum`s,
  /// and only those come to the host.
  void add_squares(std::span<const SquaresPart> parts) const override {
    using kernels::norm_block;
    using kernels::exact::word_count;
    constexpr std::size_t words_each = Squares::rows * word_count;
    std::vector<kernels::ExactSum*> sums;
    for (const SquaresPart& part : parts) {
      REGROUP_CHECK(holds_sums(part.values));
      if (part.values.count() == 0 || std::ranges::count(sums, part.sum) != 0) continue;
      sums.push_back(part.sum);
    }
    if (sums.empty()) return;

    const CudaStream stream = route(parts.front().values.stream());
    const std::size_t bytes = sums.size() * words_each * sizeof(std::int64_t);
    const Scratch words(bytes, stream);
    std::vector<Squares::Array> arrays;
    std::size_t blocks = 0;
    for (const auto& [values, offset, sum] : parts) {
      if (values.count() == 0) continue;
      const std::size_t index = std::ranges::find(sums, sum) - sums.begin();
      arrays.push_back({values.data(), values.type(), values.count(), offset % norm_block, blocks,
                        words.data<std::int64_t>() + index * words_each});
      blocks += divide_up(offset % norm_block + values.count(), norm_block);
    }
    const Uploaded<Squares::Array> table(arrays, stream);
    const Pinned results(bytes);
    std::fill_n(results.data<std::byte>(), bytes, std::byte{});  // An abandoned stream writes none.
    runtime::zero(words.data(), bytes, stream);
    launch(Squares{table.data(), arrays.size(), blocks, norm_block}, stream);
    runtime::copy(words.data(), results.data<void>(), bytes, stream);
    drain(stream);

    const std::int64_t* next = results.data<std::int64_t>();
    for (kernels::ExactSum* sum : sums) {
      const std::span<std::int64_t> total = sum->words();
      for (std::size_t i = 0; i < words_each; ++i) total[i % word_count] += *next++;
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

void to_order_keys(ConstBuffer values, Buffer keys, ReduceOp op) {
  REGROUP_CHECK(keys.count() == values.count() && keys.type() == order_key_type(values.type()));
  launch(OrderKeys{const_cast<void*>(values.data()), values.type(), keys.data(), keys.count(), op,
                   /*writes_keys=*/true},
         values.stream());
}

void from_order_keys(ConstBuffer keys, Buffer values, ReduceOp op) {
  REGROUP_CHECK(keys.count() == values.count() && keys.type() == order_key_type(values.type()));
  launch(OrderKeys{values.data(), values.type(), const_cast<void*>(keys.data()), keys.count(), op,
                   /*writes_keys=*/false},
         keys.stream());
}

}  // namespace regroup::device
