#include "recovery/optimizer/parameter_set.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "src/base/check.hpp"

namespace regroup::optimizer {

ParameterSet::ParameterSet(Job& job, const Group& group, const std::string& prefix,
                           ParameterLayout layout, const OptimizerOptions& options)
    : job_(job),
      group_(group),
      layout_(std::move(layout)),
      masters_in_parameters_(options.masters_in_parameters),
      gradients_(layout_, group, options),
      exchange_(layout_, group, gradients_),
      master_(declare(prefix + "/master", true)),
      exp_avg_(declare(prefix + "/exp_avg", false)),
      exp_avg_sq_(declare(prefix + "/exp_avg_sq", false)) {
  for (const Buffer memory : exchange_.memory()) {
    parameters_.push_back(job.protect(prefix + "/parameters", memory, Protection::derived, group));
  }
}

ShardedState ParameterSet::declare(const std::string& name, bool from_parameters) {
  // With this granule no shard cuts a block of squares, so the norm has the same bits for any
  // number of shards.
  ShardedSpec spec{.count = layout_.count(),
                   .granule = kernels::norm_block,
                   .contents = layout_.contents(),
                   .device = layout_.location()};
  if (from_parameters && masters_in_parameters_) {
    for (const Slot& slot : layout_.slots()) spec.memory.push_back(slot.parameter.values);
  } else if (from_parameters) {
    spec.initialize = [this](std::size_t offset, Buffer values) { layout_.read(offset, values); };
  }
  return job_.shard(name, std::move(spec), group_);
}

/// Must be repeated in each generation, since a new member's memory may be laid out differently.
void ParameterSet::arrange() {
  if (arranged_in_ == job_.generation()) return;
  gradients_.arrange();
  exchange_.arrange();
  arranged_in_ = job_.generation();
}

void ParameterSet::broadcast() {
  if (group_.size() == 1) return;
  arrange();
  // The oldest member is rank 0, unless rank 0 was replaced. A replacement skips the program's
  // start-up work, such as loading weights, so it must not be the source.
  const auto self = static_cast<std::int64_t>(job_.member());
  std::vector<std::int64_t> members(group_.size());
  group_.all_gather({&self, 1}, members);
  exchange_.broadcast(std::min_element(members.begin(), members.end()) - members.begin());
}

void ParameterSet::add_squares(const Coordinates& coordinates, kernels::ExactSum& squares) const {
  kernels::ExactSum uncounted;  // These squares only show whether the sums are finite.
  std::vector<device::SquaresPart> parts;
  layout_.for_each_in(range_of(master_.shards()[group_.rank()]), [&](const Slot& slot, Range part) {
    const Parameter& parameter = slot.parameter;
    const int tp = parameter.expert ? coordinates.expert_tp : coordinates.tp;
    const bool counts = !parameter.shared && (parameter.tensor_parallel || tp == 0);
    parts.push_back({gradients_.sums(slot, part), part.begin, counts ? &squares : &uncounted});
  });
  kernels::ExactSum overflow;  // Fetched with the squares, to save a wait for the device.
  if (gradients_.overflow().count() != 0) parts.push_back({gradients_.overflow(), 0, &overflow});
  layout_.device().add_squares(parts);
  if (!std::isfinite(uncounted.value()) || overflow.value() != 0) {
    squares.add(std::numeric_limits<double>::infinity());
  }
}

std::function<void(std::span<const kernels::AdamWFactors>)> ParameterSet::updater() {
  return [this, self = group_.rank(), generation = job_.generation()](auto factors) {
    const bool everywhere = held_everywhere(master_.shards());
    for (std::size_t i = 0; i < master_.copies().size(); ++i) {
      update(i, factors,
             !masters_in_parameters_ && (everywhere || master_.copies()[i].owner == self));
    }
    written_in_ = generation;
  };
}

/// Runs AdamW on one copy. With `write`, it also writes the new weights to the parameters.
void ParameterSet::update(std::size_t copy, std::span<const kernels::AdamWFactors> factors,
                          bool write) const {
  const std::array states{master_, exp_avg_, exp_avg_sq_};
  ShardedState::update(states, copy, [&](std::size_t offset, std::span<const Buffer> values) {
    const Range range{offset, offset + values.front().count()};
    layout_.for_each_in(range, [&](const Slot& slot, Range part) {
      const auto floats = [&](std::size_t state) {
        return static_cast<float*>(part_of(values[state], range, part).data());
      };
      layout_.device().adamw(factors[slot.parameter.group], gradients_.sums(slot, part),
                             {floats(0), floats(1), floats(2)},
                             write ? slot.values(part) : Buffer());
    });
  });
}

void ParameterSet::publish() {
  require(!gradients_.reducing(), "a step called the optimizer's finish(), but not its step()");
  arrange();
  // After an update in this generation, this rank's part of the parameters is already written, and
  // from verified state: any damage would have ended the generation. Otherwise it is written here.
  if (std::exchange(written_in_, {}) != job_.generation()) {
    const bool all = masters_in_parameters_ || held_everywhere(master_.shards());
    for (std::size_t i = 0; i < (all ? master_.copies().size() : 1); ++i) {
      master_.verify(i);
      if (!masters_in_parameters_)
        layout_.write(master_.copies()[i].offset, master_.copies()[i].values);
    }
  }
  // Until a step has committed, a recovery initialises the state from the parameters again. So a
  // fault in the gather must not spoil them.
  exchange_.all_gather(master_.shards(),
                       {.keep_on_fault = job_.step() == 0, .keep_copies = masters_in_parameters_});
}

ParameterState ParameterSet::gather(std::size_t slot) const {
  const std::span<const Shard> shards = master_.shards();
  require(!shards.empty(), "the optimizer has no state to gather before the job has started");
  const Range range = layout_.slots()[slot].range;
  const Rank self = group_.rank();
  const auto read_own_part = [&](const ShardedState& state, std::vector<float>& values) {
    values.resize(range.size());
    auto buffer = detail::ShardedBuffer::of(values, range.begin, shards);
    if (buffer.counts[self] != 0) state.verify(0);
    state.read(0, std::max(range.begin, range_of(shards[self]).begin), buffer.block_of(self));
    return buffer;
  };
  ParameterState whole;
  const std::array buffers{read_own_part(master_, whole.master),
                           read_own_part(exp_avg_, whole.exp_avg),
                           read_own_part(exp_avg_sq_, whole.exp_avg_sq)};
  gather_from_owners(group_, buffers).run();
  return whole;
}

}  // namespace regroup::optimizer
