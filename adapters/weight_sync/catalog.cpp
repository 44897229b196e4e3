#include "adapters/weight_sync/catalog.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>

#include "adapters/weight_sync/names.hpp"
#include "adapters/weight_sync/weights.hpp"
#include "src/base/checksum.hpp"

namespace regroup::sync {
namespace {

/// One holding's entry for a name.
struct Claim {
  const Holding* holding;
  const Manifest::Entry* entry;

  Rank rank() const { return holding->ranks.front(); }
};

using Owners = std::map<std::pair<std::int64_t, std::int64_t>, std::vector<Rank>>;

/// Equal names on different stages, or of different experts, are not copies of one tensor.
bool is_one_tensor(const std::string& name, std::span<const Claim> claims, Problems& problems) {
  const Claim& first = claims.front();
  for (const Claim& other : claims) {
    const Manifest::Entry& a = *first.entry;
    const Manifest::Entry& b = *other.entry;
    if (first.holding->manifest.stage != other.holding->manifest.stage || a.chunk != b.chunk) {
      problems.add(
          "ambiguous", name,
          fmt::format("it is in chunk {} of stage {}, and in chunk {} of stage {}", a.chunk,
                      first.holding->manifest.stage, b.chunk, other.holding->manifest.stage));
    } else if (a.type != b.type || a.shape != b.shape) {
      problems.add("misshapen", name,
                   fmt::format("it is {} on rank {}, but {} on rank {}", describe(a.type, a.shape),
                               first.rank(), describe(b.type, b.shape), other.rank()));
    } else if (a.axis != b.axis) {
      problems.add("misshapen", name,
                   fmt::format("rank {} splits axis {}, but rank {} axis {}", first.rank(), a.axis,
                               other.rank(), b.axis));
    } else if (first.holding->manifest.expert_rank != other.holding->manifest.expert_rank &&
               a.ranges == b.ranges && is_of_an_expert(name)) {
      problems.add("ambiguous", name,
                   fmt::format("ranks {} and {} have different experts under this name",
                               first.rank(), other.rank()));
    } else {
      continue;
    }
    return false;
  }
  return true;
}

Owners owners_of(std::span<const Claim> claims) {
  Owners owners;
  for (const auto& [holding, entry] : claims) {
    for (const auto& [begin, end] : entry->ranges) {
      if (begin == end) continue;
      std::vector<Rank>& ranks = owners[{begin, end}];
      ranks.insert(ranks.end(), holding->ranks.begin(), holding->ranks.end());
    }
  }
  for (auto& [range, ranks] : owners) std::ranges::sort(ranks);
  return owners;
}

void check_cover(const Catalog::Tensor& tensor, const Owners& owners, Problems& problems) {
  const auto lacks = [&](std::int64_t begin, std::int64_t end) {
    problems.add("missing", tensor.name,
                 fmt::format("no rank has {}:{} of axis {}", begin, end, tensor.axis));
  };
  std::int64_t covered = 0;
  for (const auto& [range, ranks] : owners) {
    if (range.first > covered) return lacks(covered, range.first);
    if (range.first < covered) {
      return problems.add("ambiguous", tensor.name,
                          fmt::format("rank {} has {}:{} of axis {}, which overlaps another part",
                                      ranks.front(), range.first, range.second, tensor.axis));
    }
    if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
      return problems.add("ambiguous", tensor.name, fmt::format("rank {} has it twice", *twice));
    }
    covered = range.second;
  }
  const std::int64_t length = length_of(tensor.shape, tensor.axis);
  if (covered < length) lacks(covered, length);
}

}  // namespace

std::vector<Bucket> buckets_of(const Catalog& catalog, std::size_t tensor,
                               const Catalog::Shard& shard) {
  const Catalog::Tensor& whole = catalog.tensors[tensor];
  const std::vector<Rank>& crew = catalog.crews[shard.crew];
  const std::size_t copies = std::min<std::size_t>(catalog.copies, crew.size());
  const std::vector<Box> boxes = cut_into_buckets(Box::of(whole.shape, whole.axis, shard.range),
                                                  whole.axis, size_of(whole.type));
  std::vector<Bucket> buckets;
  buckets.reserve(boxes.size());
  for (const Box& box : boxes) {
    const std::size_t index = buckets.size();
    const std::array<std::uint64_t, 3> place{tensor, std::uint64_t(shard.range.begin), index};
    Bucket& bucket = buckets.emplace_back(Bucket{checksum(place.data(), sizeof place), box});
    // Each rank gets neighbouring buckets, and small tensors go to each in turn. Copies lie far
    // apart in the crew, and so on different hosts.
    const std::size_t first = index * crew.size() / boxes.size() + tensor;
    for (std::size_t copy = 0; copy < copies; ++copy) {
      bucket.holders.push_back(crew[(first + copy * crew.size() / copies) % crew.size()]);
    }
  }
  return buckets;
}

void renumber_layers(std::span<Holding> holdings) {
  struct Layers {
    std::int64_t least = std::numeric_limits<std::int64_t>::max();
    std::int64_t count = 0;
    std::int64_t shift = 0;
  };
  // In the model's order: a virtual pipeline goes through every stage once for each chunk.
  std::map<std::string, std::map<std::pair<int, int>, Layers>> stacks;
  std::vector<std::pair<std::string*, const Layers*>> names;
  for (Holding& holding : holdings) {
    for (Manifest::Entry& entry : holding.manifest.entries) {
      const auto name = LayerName::parse(entry.name);
      if (!name) continue;
      Layers& layers = stacks[std::string(name->stack)][{entry.chunk, holding.manifest.stage}];
      layers.least = std::min(layers.least, name->layer);
      layers.count = std::max(layers.count, name->layer + 1);
      names.emplace_back(&entry.name, &layers);
    }
  }
  for (auto& [stack, parts] : stacks) {
    if (std::ranges::any_of(parts, [](const auto& part) { return part.second.least != 0; }))
      continue;
    std::int64_t before = 0;
    for (auto& [place, layers] : parts) layers.shift = std::exchange(before, before + layers.count);
  }
  for (const auto& [name, layers] : names) *name = shift_layer(*name, layers->shift);
}

Catalog compile(std::span<const Holding> holdings) {
  std::map<std::string, std::vector<Claim>> claims_by_name;
  for (const Holding& holding : holdings) {
    for (const Manifest::Entry& entry : holding.manifest.entries) {
      claims_by_name[entry.name].push_back({&holding, &entry});
    }
  }

  Catalog catalog;
  Problems problems;
  std::map<std::vector<Rank>, std::uint32_t> crews;
  for (const auto& [name, claims] : claims_by_name) {
    if (!is_one_tensor(name, claims, problems)) continue;
    const Manifest::Entry& entry = *claims.front().entry;
    Catalog::Tensor tensor{name, entry.type, entry.shape, entry.axis};
    const Owners owners = owners_of(claims);
    check_cover(tensor, owners, problems);
    for (const auto& [range, ranks] : owners) {
      const auto [crew, is_new] = crews.try_emplace(ranks, crews.size());
      if (is_new) catalog.crews.push_back(ranks);
      tensor.shards.push_back({{range.first, range.second}, crew->second});
    }
    catalog.tensors.push_back(std::move(tensor));
  }
  problems.raise("the training ranks' weights do not make one model");
  return catalog;
}

}  // namespace regroup::sync
