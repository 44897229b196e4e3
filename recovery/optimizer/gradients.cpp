#include "recovery/optimizer/gradients.hpp"

#include <utility>

#include "recovery/optimizer/passes.hpp"
#include "src/base/pages.hpp"

namespace regroup::optimizer {

Gradients::Gradients(const Layout& layout, Group group, const OptimizerOptions& options)
    : layout_(layout),
      group_(std::move(group)),
      in_place_(layout.has_gradients() && !options.exact),
      everything_{0, layout.slots().size()},
      progress_(layout.slots().size()) {
  if (!in_place_) allocate(options.exact);
  std::size_t end = progress_.size();
  std::size_t bytes = 0;
  for (std::size_t slot = end; slot-- > 0;) {
    bytes += sums(layout.slots()[slot], layout.slots()[slot].range).bytes();
    if (bytes >= options.bucket_bytes || slot == 0) {
      buckets_.push_back({slot, std::exchange(end, slot)});
      bytes = 0;
    }
  }
}

void Gradients::allocate(bool exact) {
  const DataType type = exact ? DataType::int64 : DataType::float32;
  if (const std::optional<CudaStream> stream = layout_.stream()) {
    device_memory_ = cuda::Array(layout_.count(), type, *stream);
    if (exact) misfit_ = cuda::Array(1, DataType::int32, *stream);
    sums_ = device_memory_.buffer();
  } else {
    memory_ = allocate_pages(layout_.count() * size_of(type));
    sums_ = {memory_.data(), layout_.count(), type};
  }
}

void Gradients::arrange() {
  links_ = in_place_ ? links_of(layout_, &Parameter::gradient) : links_in_order(layout_);
  if (in_place_) keep_common(group_, links_);
  everything_.runs = runs_of(layout_, links_);
  for (Bucket& bucket : buckets_) {
    bucket.runs = runs_of(layout_, links_, bucket.first_slot, bucket.end_slot);
  }
}

void Gradients::begin(bool bucketed, kernels::FixedPoint format) {
  cancel();
  bucketed_ = bucketed;
  format_ = format;
  overflowed_ = false;
  device::zero(misfit_.buffer());
  std::fill(progress_.begin(), progress_.end(), Progress{});
  next_bucket_ = 0;
  finished_from_ = progress_.size();
}

bool Gradients::overflowed() const {
  std::int32_t misfit = 0;
  if (misfit_.buffer().count() != 0) cuda::copy(misfit_.buffer(), {&misfit, 1});
  return overflowed_ || misfit != 0;
}

void Gradients::accumulate(std::size_t slot, ConstBuffer gradient) {
  const auto term = progress_[slot].terms++ == 0 ? kernels::Term::first : kernels::Term::further;
  void* const sum = sums(layout_.slots()[slot], layout_.slots()[slot].range).data();
  if (sums_.type() == DataType::float32) {
    passes::accumulate(gradient, static_cast<float*>(sum), term);
  } else if (sums_.on_device()) {
    device::accumulate(gradient, static_cast<std::int64_t*>(sum), term, format_,
                       static_cast<std::int32_t*>(misfit_.buffer().data()));
  } else if (!kernels::accumulate(gradient, static_cast<std::int64_t*>(sum), term, format_)) {
    overflowed_ = true;
  }
}

void Gradients::collect(std::size_t slot) {
  const Buffer gradient = layout_.slots()[slot].parameter.gradient;
  if (in_place_ || gradient.count() == 0) return;
  accumulate(slot, gradient);
  passes::zero(gradient);
}

void Gradients::finish(std::size_t slot) noexcept {
  progress_[slot].finished = true;
  while (finished_from_ > 0 && finished(finished_from_ - 1)) --finished_from_;
}

void Gradients::reduce_finished(std::span<const Shard> shards) {
  if (!bucketed_ || shards.size() == 1) return;
  // The last bucket ends the backward pass. Nothing is left to overlap, so it waits for reduce().
  while (next_bucket_ + 1 < buckets_.size() &&
         buckets_[next_bucket_].first_slot >= finished_from_) {
    reductions_.push_back(reduction(buckets_[next_bucket_], shards).start());
    ++next_bucket_;
  }
}

void Gradients::reduce(std::span<const Shard> shards) {
  for (Work& work : reductions_) work.wait();
  reductions_.clear();
  if (bucketed_) {
    for (; next_bucket_ < buckets_.size(); ++next_bucket_) {
      reduction(buckets_[next_bucket_], shards).run();
    }
  } else {
    reduction(everything_, shards).run();
  }
}

void Gradients::share(const ShardedState& state) {
  const Rank self = group_.rank();
  const std::span<const Shard> shards = state.shards();
  Batch batch = group_.batch();
  for (const Run& run : everything_.runs) {
    for (const Spread& spread : spreads_of(run, sums(run), shards)) {
      for (const Rank holder : shards[self].holders) {
        if (holder != self && spread.counts[self] != 0) batch.send(spread.block_of(self), holder);
      }
      for (const Copy& copy : state.copies()) {
        if (copy.owner != self && spread.counts[copy.owner] != 0) {
          batch.recv(spread.block_of(copy.owner), copy.owner);
        }
      }
    }
  }
  batch.run();
}

Batch Gradients::reduction(const Bucket& bucket, std::span<const Shard> shards) {
  for (std::size_t i = bucket.first_slot; i < bucket.end_slot && !in_place_; ++i) {
    if (terms(i) == 0) passes::zero(sums(layout_.slots()[i], layout_.slots()[i].range));
  }
  Batch batch = group_.batch();
  for (const Run& run : bucket.runs) {
    for (const Spread& spread : spreads_of(run, sums(run), shards)) {
      batch.reduce_scatter(spread.whole, spread.block_of(group_.rank()), spread.counts);
    }
  }
  return batch;
}

}  // namespace regroup::optimizer
