#include "adapters/weight_sync/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>

#include "adapters/weight_sync/names.hpp"
#include "adapters/weight_sync/parallel.hpp"
#include "adapters/weight_sync/weights.hpp"
#include "src/device/memory.hpp"

namespace regroup::sync {
namespace {

/// Finds the trainer's tensor for each of a receiver's names.
class Matcher {
 public:
  Matcher(const TensorCatalog& catalog, std::span<const std::string> prefixes)
      : tensors_(catalog.tensors), prefixes_(prefixes) {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const std::string_view stem = strip(tensors_[i].name, prefixes);
      by_stem_[stem].push_back(i);
      for (auto dot = stem.find('.'); dot != stem.npos; dot = stem.find('.', dot + 1)) {
        by_ending_.try_emplace(stem.substr(dot + 1), i);
      }
    }
  }

  std::optional<std::size_t> match(const std::string& name, Problems& problems) {
    const std::string_view stem = strip(name, prefixes_);
    const auto found = by_stem_.find(stem);
    if (found == by_stem_.end()) {
      problems.add("missing", name, "the trainer has no such weight" + hint(stem));
      return std::nullopt;
    }
    std::vector<std::string_view> candidates;
    for (const std::size_t tensor : found->second) {
      if (found->second.size() == 1 || tensors_[tensor].name == name) {
        const std::string& earlier = matched_names_.try_emplace(tensor, name).first->second;
        if (earlier == name) return tensor;
        problems.add(
            "ambiguous", name,
            fmt::format("{} also matches the trainer's {}", earlier, tensors_[tensor].name));
        return std::nullopt;
      }
      candidates.push_back(tensors_[tensor].name);
    }
    problems.add("ambiguous", name,
                 fmt::format("the trainer has {}", fmt::join(candidates, " and ")));
    return std::nullopt;
  }

 private:
  /// For an error message: names a tensor that would match if one more prefix were listed.
  std::string hint(std::string_view stem) const {
    std::optional<std::size_t> near;
    if (const auto longer = by_ending_.find(stem); longer != by_ending_.end()) {
      near = longer->second;
    }
    for (auto dot = stem.find('.'); !near && dot != stem.npos; dot = stem.find('.', dot + 1)) {
      const auto shorter = by_stem_.find(stem.substr(dot + 1));
      if (shorter != by_stem_.end()) near = shorter->second.front();
    }
    if (!near) return "";
    return fmt::format("; its {} differs by a prefix that is not listed", tensors_[*near].name);
  }

  const std::vector<TensorCatalog::Tensor>& tensors_;
  std::span<const std::string> prefixes_;
  std::map<std::string_view, std::vector<std::size_t>> by_stem_;
  std::map<std::string_view, std::size_t> by_ending_;
  std::map<std::size_t, std::string> matched_names_;
};

/// For each weight, the index of its tensor in the catalog.
std::vector<std::size_t> match_all(const TensorCatalog& catalog, std::span<const Weight> weights,
                                   std::span<const std::string> prefixes, int first_layer) {
  Matcher matcher(catalog, prefixes);
  Problems problems;
  std::vector<std::size_t> matches;
  for (const Weight& weight : weights) {
    const std::string name = shift_layer(weight.name, first_layer);
    const auto match = matcher.match(name, problems);
    if (!match) continue;
    matches.push_back(*match);
    const TensorCatalog::Tensor& tensor = catalog.tensors[*match];
    if (tensor.type == weight.data.type() && tensor.shape == weight.shape) continue;
    problems.add("misshapen", name,
                 fmt::format("the whole is {} here, but the trainer's {} is {}",
                             describe(weight.data.type(), weight.shape), tensor.name,
                             describe(tensor.type, tensor.shape)));
  }
  problems.raise("this rank's weights do not match the trainer's");
  return matches;
}

Box box_of(const Weight& weight, std::size_t range) {
  return Box::of(weight.shape, weight.axis, weight.ranges[range]);
}

void write(const Weight& weight, std::size_t range, const Box& bucket, const std::byte* from,
           std::byte* to) {
  const std::size_t element = size_of(weight.data.type());
  const Box part = intersect(bucket, box_of(weight, range)).value();
  const Box frame = frame_of(weight, range);
  copy_part(part, element, from + bucket.first_of(part) * element, bucket,
            to + frame.first_of(part) * element, frame);
}

}  // namespace

ReceivePlan make_plan(TensorCatalog catalog, std::span<const Weight> weights,
                      std::span<const std::string> prefixes, int first_layer) {
  const std::vector<std::size_t> matches = match_all(catalog, weights, prefixes, first_layer);
  ReceivePlan plan{std::move(catalog)};
  std::map<std::uint64_t, std::size_t> needs;
  for (std::size_t index = 0; index < weights.size(); ++index) {
    const TensorCatalog::Tensor& tensor = plan.catalog.tensors[matches[index]];
    for (std::size_t range = 0; range < weights[index].ranges.size(); ++range) {
      const Box wanted = box_of(weights[index], range);
      for (const TensorCatalog::Shard& shard : tensor.shards) {
        if (!intersect(wanted, Box::of(tensor.shape, tensor.axis, shard.range))) continue;
        for (Bucket& bucket : buckets_of(plan.catalog, matches[index], shard)) {
          if (!intersect(wanted, bucket.box)) continue;
          const auto [need, is_new] = needs.try_emplace(bucket.id, plan.needs.size());
          plan.deliveries.push_back({index, range, need->second});
          if (!is_new) continue;
          const std::size_t bytes = bucket.box.count() * size_of(tensor.type);
          plan.needs.push_back({std::move(bucket), matches[index], bytes, plan.staging_bytes});
          plan.staging_bytes += padded_to_cache_line(bytes);
        }
      }
    }
  }
  return plan;
}

void deliver(const ReceivePlan& plan, std::span<const std::byte* const> buckets,
             std::span<const Weight> weights) {
  const auto write_to = [&](void* data, const ReceivePlan::Delivery& delivery) {
    write(weights[delivery.weight], delivery.range, plan.needs[delivery.need].bucket.box,
          buckets[delivery.need], static_cast<std::byte*>(data));
  };
  // In reverse order, because the buckets that were verified last may still be in the cache.
  in_parallel(plan.deliveries.size(), [&](std::size_t index) {
    const ReceivePlan::Delivery& delivery = plan.deliveries[plan.deliveries.size() - 1 - index];
    const Buffer& data = weights[delivery.weight].data;
    if (!data.on_device()) write_to(data.data(), delivery);
  });

  // A weight on a device is put together on the host, and goes there in one copy.
  std::vector<std::byte> whole;
  for (std::size_t index = 0; index < weights.size(); ++index) {
    const Buffer& data = weights[index].data;
    if (!data.on_device()) continue;
    whole.resize(std::max(whole.size(), data.bytes()));
    const std::span own(
        std::ranges::lower_bound(plan.deliveries, index, {}, &ReceivePlan::Delivery::weight),
        std::ranges::upper_bound(plan.deliveries, index, {}, &ReceivePlan::Delivery::weight));
    in_parallel(own.size(), [&](std::size_t at) { write_to(whole.data(), own[at]); });
    device::copy({whole.data(), data.count(), data.type()}, data);
  }
}

}  // namespace regroup::sync
