#include "recovery/optimizer/partition.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "recovery/optimizer/passes.hpp"
#include "src/base/check.hpp"

namespace regroup::optimizer {

Partition::Partition(Job& job, const Group& group, const std::string& prefix, Layout layout,
                     const OptimizerOptions& options)
    : job_(job),
      group_(group),
      layout_(std::move(layout)),
      lodged_(options.masters_in_parameters),
      gradients_(layout_, group, options),
      publisher_(layout_, group, gradients_),
      master_(declare(prefix + "/master", true)),
      exp_avg_(declare(prefix + "/exp_avg", false)),
      exp_avg_sq_(declare(prefix + "/exp_avg_sq", false)) {
  for (const Buffer memory : publisher_.memory()) {
    parameters_.push_back(job.protect(prefix + "/parameters", memory, Protection::derived, group));
  }
}

ShardedState Partition::declare(const std::string& name, bool from_parameters) {
  // No shard cuts a block of the norm, so the norm is the same for any number of shards.
  ShardedSpec spec{.count = layout_.count(),
                   .granule = kernels::norm_block,
                   .contents = layout_.contents(),
                   .device = layout_.stream()};
  if (from_parameters && lodged_) {
    for (const Slot& slot : layout_.slots()) spec.memory.push_back(slot.parameter.values);
  } else if (from_parameters) {
    spec.initialize = [this](std::size_t offset, Buffer values) {
      layout_.read({offset, values.count()}, values);
    };
  }
  return job_.shard(name, std::move(spec), group_);
}

/// A newcomer's memory may lie differently.
void Partition::arrange() {
  if (arranged_in_ == job_.generation()) return;
  gradients_.arrange();
  publisher_.arrange();
  arranged_in_ = job_.generation();
}

void Partition::broadcast() {
  if (group_.size() == 1) return;
  arrange();
  // That is rank 0, unless it was replaced by a member that skipped the start-up work.
  const auto self = static_cast<std::int64_t>(job_.member());
  std::vector<std::int64_t> members(group_.size());
  group_.all_gather({&self, 1}, members);
  publisher_.broadcast(std::min_element(members.begin(), members.end()) - members.begin());
}

void Partition::reduce() {
  gradients_.reduce(master_.shards());
  gradients_.share(master_);
}

bool Partition::add_squares(int tensor_rank, kernels::ExactSum& squares) const {
  kernels::ExactSum uncounted;
  std::vector<device::Squared> parts;
  layout_.for_each_in(range_of(master_.shards()[group_.rank()]), [&](const Slot& slot, Range part) {
    const Parameter& parameter = slot.parameter;
    const bool counts = !parameter.shared && (parameter.tensor_parallel || tensor_rank == 0);
    parts.push_back({gradients_.sums(slot, part), part.offset, counts ? &squares : &uncounted});
  });
  passes::add_squares(parts);
  return std::isfinite(uncounted.value());
}

std::function<void(std::span<const kernels::AdamWFactors>)> Partition::updater() {
  return [this, self = group_.rank(), generation = job_.generation()](auto factors) {
    const bool everywhere = held_everywhere(master_.shards());
    for (std::size_t i = 0; i < master_.copies().size(); ++i) {
      update(i, factors, !lodged_ && (everywhere || master_.copies()[i].owner == self));
    }
    written_in_ = generation;
  };
}

void Partition::update(std::size_t copy, std::span<const kernels::AdamWFactors> factors,
                       bool write) const {
  const std::array states{master_, exp_avg_, exp_avg_sq_};
  ShardedState::update(states, copy, [&](std::size_t offset, std::span<const Buffer> values) {
    const Range range{offset, values.front().count()};
    layout_.for_each_in(range, [&](const Slot& slot, Range part) {
      const auto floats = [&](std::size_t state) {
        return static_cast<float*>(part_of(values[state], range, part).data());
      };
      passes::adamw(factors[slot.parameter.group], gradients_.sums(slot, part),
                    {floats(0), floats(1), floats(2)}, write ? slot.values(part) : Buffer());
    });
  });
}

void Partition::publish() {
  require(!gradients_.reducing(), "a step called the optimizer's finish(), but not its step()");
  arrange();
  // An update has verified what it wrote. Any damage that it met has ended its generation.
  if (std::exchange(written_in_, {}) != job_.generation()) {
    const bool all = lodged_ || held_everywhere(master_.shards());
    for (std::size_t i = 0; i < (all ? master_.copies().size() : 1); ++i) {
      master_.verify(i);
      if (!lodged_) layout_.write(range_of(master_.copies()[i]), master_.copies()[i].values);
    }
  }
  // Until a step has committed, a recovery starts over from the parameters themselves.
  publisher_.all_gather(master_.shards(),
                        {.keep_on_fault = job_.step() == 0, .keep_copies = lodged_});
}

ParameterState Partition::gather(std::size_t slot) const {
  const std::span<const Shard> shards = master_.shards();
  require(!shards.empty(), "the optimizer has no state to gather before the job has started");
  const Range range = layout_.slots()[slot].range;
  const Range own = range.clipped_to(range_of(shards[group_.rank()]));
  const std::vector<std::size_t> counts = owned_counts(range, shards);

  ParameterState whole;
  Batch batch = group_.batch();
  const auto add = [&](const ShardedState& state, std::vector<float>& values) {
    values.resize(range.count);
    const Buffer block = part_of(Buffer(values), range, own);
    if (own.count != 0) state.verify(0);
    state.read(0, own.offset, block);
    batch.all_gather(block, values, counts);
  };
  add(master_, whole.master);
  add(exp_avg_, whole.exp_avg);
  add(exp_avg_sq_, whole.exp_avg_sq);
  batch.run();
  return whole;
}

}  // namespace regroup::optimizer
