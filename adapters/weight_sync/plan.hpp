#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "adapters/weight_sync/catalog.hpp"

namespace regroup::sync {

/// Which buckets a receiver needs, and where their elements go.
struct Plan {
  struct Need {
    Bucket bucket;
    std::size_t tensor = 0;
    std::size_t bytes = 0;
    std::size_t offset = 0;  ///< Where it is staged, if it comes over the network.
  };

  /// What one bucket has for one range of a weight.
  struct Delivery {
    std::size_t weight = 0;
    std::size_t range = 0;
    std::size_t need = 0;
  };

  Catalog catalog;
  std::vector<Need> needs;
  std::vector<Delivery> deliveries;  ///< By weight.
  std::size_t staging_bytes = 0;
};

/// Throws UsageError, listing every weight that is missing from `catalog`, ambiguous or misshapen.
Plan make_plan(Catalog catalog, std::span<const Weight> weights,
               std::span<const std::string> prefixes, int first_layer);

/// Writes the weights. `buckets` has the bytes of each need. Only a device can make it throw.
void deliver(const Plan& plan, std::span<const std::byte* const> buckets,
             std::span<const Weight> weights);

}  // namespace regroup::sync
