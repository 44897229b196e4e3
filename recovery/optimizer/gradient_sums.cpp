#include "recovery/optimizer/gradient_sums.hpp"

#include <algorithm>
#include <utility>

namespace regroup::optimizer {

GradientSums::GradientSums(const ParameterLayout& layout, Group group,
                           const OptimizerOptions& options)
    : layout_(layout),
      group_(std::move(group)),
      in_place_(layout.has_gradients() && !options.exact),
      everything_{0, layout.slots().size()},
      progress_(layout.slots().size()) {
  if (!in_place_) {
    const DataType type = options.exact ? DataType::int64 : DataType::float32;
    sums_ = device::allocate(layout.count(), type, layout.location());
  }
  if (options.exact) overflow_ = device::allocate(1, DataType::int64, layout.location());
  std::size_t end = progress_.size();
  std::size_t bytes = 0;
  for (std::size_t slot = end; slot-- > 0;) {
    bytes += sums(layout.slots()[slot]).bytes();
    if (bytes >= options.bucket_bytes || slot == 0) {
      buckets_.push_back({slot, std::exchange(end, slot)});
      bytes = 0;
    }
  }
}

void GradientSums::arrange() {
  adjacency_ =
      in_place_ ? adjacency_of(layout_, &Parameter::gradient) : adjacency_in_order(layout_);
  if (in_place_) keep_common(group_, adjacency_);
  everything_.runs = runs_of(layout_, adjacency_);
  for (Bucket& bucket : buckets_) {
    bucket.runs = runs_of(layout_, adjacency_, bucket.first_slot, bucket.end_slot);
  }
}

void GradientSums::begin(bool bucketed, kernels::FixedPoint format,
                         const detail::StepChecks* checks) {
  cancel();
  bucketed_ = bucketed;
  format_ = format;
  checks_ = checks;
  balance_ = 0;
  layout_.device().zero(overflow_.values);
  std::fill(progress_.begin(), progress_.end(), SlotProgress{});
  next_bucket_ = 0;
  finished_from_ = progress_.size();
}

bool GradientSums::overflowed() const {
  std::int64_t overflow = 0;
  device::copy(overflow_.values, {&overflow, overflow_.values.count()});
  return overflow != 0;
}

void GradientSums::accumulate(std::size_t slot, ConstBuffer gradient) {
  const auto term = progress_[slot].terms++ == 0 ? kernels::Term::first : kernels::Term::further;
  void* const sum = sums(layout_.slots()[slot]).data();
  if (sums_.values.type() == DataType::float32) {
    layout_.device().accumulate(gradient, static_cast<float*>(sum), term);
  } else {
    layout_.device().accumulate(gradient, static_cast<std::int64_t*>(sum), term, format_,
                                static_cast<std::int32_t*>(overflow_.values.data()));
  }
}

void GradientSums::collect(std::size_t slot) {
  const Buffer gradient = layout_.slots()[slot].parameter.gradient;
  if (in_place_ || gradient.count() == 0) return;
  accumulate(slot, gradient);
  layout_.device().zero(gradient);
}

void GradientSums::finish(std::size_t slot) noexcept {
  progress_[slot].finished = true;
  while (finished_from_ > 0 && finished(finished_from_ - 1)) --finished_from_;
}

void GradientSums::reduce_finished(std::span<const Shard> shards) {
  if (!bucketed_ || shards.size() == 1) return;
  // When the last bucket is finished the backward pass is over, and there is nothing to overlap
  // with. So that bucket is left to reduce().
  while (next_bucket_ + 1 < buckets_.size() &&
         buckets_[next_bucket_].first_slot >= finished_from_) {
    reductions_.push_back(reduction(buckets_[next_bucket_], shards).start());
    ++next_bucket_;
  }
}

void GradientSums::reduce(std::span<const Shard> shards) {
  const device::Location stream = layout_.location();
  for (Work& work : reductions_) stream ? work.wait(*stream) : work.wait();
  reductions_.clear();
  if (bucketed_) {
    for (; next_bucket_ < buckets_.size(); ++next_bucket_) {
      reduction(buckets_[next_bucket_], shards).run();
    }
  } else {
    reduction(everything_, shards).run();
  }
  if (checks_ != nullptr) {
    layout_.for_each_in(range_of(shards[group_.rank()]), [this](const Slot& slot, Range part) {
      balance_ -= checks_->checksum_of(sums(slot, part), part.begin);
    });
  }
  send_to_holders(group_, buffers_of(everything_, shards), shards).run();
}

std::vector<detail::ShardedBuffer> GradientSums::buffers_of(const Bucket& bucket,
                                                            std::span<const Shard> shards) const {
  std::vector<detail::ShardedBuffer> buffers;
  for (const Run& run : bucket.runs) add_sharded_buffers(run, sums(run), shards, buffers);
  return buffers;
}

Batch GradientSums::reduction(const Bucket& bucket, std::span<const Shard> shards) {
  // The first term overwrites a sum. So a slot that has had no term still holds old values.
  for (std::size_t i = bucket.first_slot; i < bucket.end_slot && !in_place_; ++i) {
    const Slot& slot = layout_.slots()[i];
    if (terms(i) == 0) layout_.device().zero(sums(slot));
    if (checks_ != nullptr) balance_ += checks_->checksum_of(sums(slot), slot.range.begin);
  }
  return reduce_to_owners(group_, buffers_of(bucket, shards));
}

}  // namespace regroup::optimizer
