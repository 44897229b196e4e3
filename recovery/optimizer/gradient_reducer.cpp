#include "regroup/gradient_reducer.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "recovery/optimizer/step_totals.hpp"
#include "src/base/check.hpp"
#include "src/device/device.hpp"

namespace regroup {

detail::StepSummary optimizer::StepTotals::summarize(const Group& world, int microbatches,
                                                     double scale, double max_norm) {
  const std::span<std::int64_t> fields[] = {squares.words(), loss.words(), {&early_reducers, 1}};
  std::vector<std::int64_t> words;
  for (const auto field : fields) words.insert(words.end(), field.begin(), field.end());
  world.all_reduce(words);
  auto word = words.begin();
  for (const auto field : fields) {
    for (std::int64_t& value : field) value = *word++;
  }

  const double mean_loss = loss.value() / microbatches;
  const double norm = std::sqrt(squares.value()) * scale;
  if (!std::isfinite(norm)) return {mean_loss, std::numeric_limits<double>::infinity(), true};
  const double clip = max_norm > 0 ? std::min(1.0, max_norm / (norm + 1e-6)) : 1;
  return {mean_loss, norm, false, scale * clip};
}

namespace detail {

// Which terms are too large must not depend on the number of ranks, so the limit allows for the
// most terms that a sum can have at any size. Every cp rank gives its own terms for each
// microbatch. The factor 2 allows for padding: the ranks that have microbatches make fewer than
// twice as many passes as the step has microbatches.
FixedPointFormat::FixedPointFormat(const Mesh& mesh, int microbatches, int terms_per_microbatch,
                                   int fraction_bits, double loss_scale)
    : multiplier(std::ldexp(1 / loss_scale, fraction_bits)),
      limit(0x1p63 / (2.0 * microbatches * mesh.shape().cp * terms_per_microbatch)) {}

bool FixedPointFormat::accumulate(ConstBuffer terms, Buffer sums) const {
  const device::Location location = device::location_of(sums);
  require((terms.type() == DataType::float32 || terms.type() == DataType::bfloat16) &&
              sums.type() == DataType::int64 && terms.count() == sums.count() &&
              device::location_of(terms) == location,
          "fixed-point sums must be int64, and have as many float32 or bfloat16 terms beside them");
  const device::Device& device = device::at(location);
  const device::Allocation flag =
      device.allocate_scratch(device::buffer_at(location, nullptr, 1, DataType::int32));
  device.zero(flag.values);
  device.accumulate(terms, static_cast<std::int64_t*>(sums.data()), kernels::Term::further,
                    {multiplier, limit}, static_cast<std::int32_t*>(flag.values.data()));
  std::int32_t overflow = 0;
  device.copy(flag.values, {&overflow, 1});
  return overflow == 0;
}

ShardedBuffer ShardedBuffer::of(Buffer values, std::size_t offset, std::span<const Shard> shards) {
  const auto clamped = [&](std::size_t at) {
    return std::clamp(at, offset, offset + values.count());
  };
  ShardedBuffer buffer{values};
  for (const Shard& shard : shards) {
    buffer.counts.push_back(clamped(shard.offset + shard.count) - clamped(shard.offset));
  }
  return buffer;
}

Buffer ShardedBuffer::block_of(Rank owner) const {
  const std::size_t count = counts.at(owner);
  return whole.slice(std::reduce(counts.begin(), counts.begin() + owner), count);
}

Batch reduce_to_owners(const Group& group, std::span<const ShardedBuffer> buffers) {
  const Rank self = group.rank();
  Batch batch = group.batch();
  for (const auto& each : buffers)
    batch.reduce_scatter(each.whole, each.block_of(self), each.counts);
  return batch;
}

Batch send_to_holders(const Group& group, std::span<const ShardedBuffer> buffers,
                      std::span<const Shard> shards) {
  const Rank self = group.rank();
  Batch batch = group.batch();
  batch.order_with_collectives();
  for (const ShardedBuffer& each : buffers) {
    for (const Rank holder : shards[self].holders) {
      if (holder != self && each.counts[self] != 0) batch.send(each.block_of(self), holder);
    }
    for (Rank owner = 0; owner < std::ssize(shards); ++owner) {
      if (owner == self || each.counts[owner] == 0) continue;
      if (std::ranges::count(shards[owner].holders, self) != 0)
        batch.recv(each.block_of(owner), owner);
    }
  }
  return batch;
}

Batch gather_from_owners(const Group& group, std::span<const ShardedBuffer> buffers) {
  const Rank self = group.rank();
  Batch batch = group.batch();
  for (const auto& each : buffers) batch.all_gather(each.block_of(self), each.whole, each.counts);
  return batch;
}

StepSummary summarize_step(const Group& world, std::span<const double> squares,
                           std::span<const ArrayPart> sums, std::span<const double> losses,
                           int microbatches, double scale, double max_norm) {
  optimizer::StepTotals totals;
  for (const double square : squares) totals.squares.add(square);
  std::vector<device::SquaresPart> parts;
  for (const auto& [offset, values] : sums) {
    require(device::holds_sums(values) &&
                device::location_of(values) == device::location_of(sums.front().values),
            "sums of gradients must be float32, bfloat16 or int64, and lie in one place");
    parts.push_back({values, offset, &totals.squares});
  }
  if (!parts.empty()) device::of(parts.front().values).add_squares(parts);
  for (const double loss : losses) totals.loss.add(loss);
  return totals.summarize(world, microbatches, scale, max_norm);
}

}  // namespace detail
}  // namespace regroup
