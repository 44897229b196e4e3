#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "adapters/weight_sync/catalog.hpp"

namespace regroup::sync {

/// Which buckets a receiver needs, and where their elements go.
struct ReceivePlan {
  struct Need {
    Bucket bucket;
    std::size_t tensor = 0;
    std::size_t bytes = 0;
    std::size_t offset = 0;  ///< Where the bucket is staged, if it comes over the network.
  };

  /// Says that one needed bucket overlaps one range of a weight. The fields are indices.
  struct Delivery {
    std::size_t weight = 0;
    std::size_t range = 0;
    std::size_t need = 0;
  };

  TensorCatalog catalog;
  std::vector<Need> needs;
  std::vector<Delivery> deliveries;  ///< Sorted by weight.
  std::size_t staging_bytes = 0;
};

/// Throws UsageError, listing every weight that is missing from `catalog`, ambiguous or misshapen.
ReceivePlan make_plan(TensorCatalog catalog, std::span<const Weight> weights,
                      std::span<const std::string> prefixes, int first_layer);

/// Writes the weights. `buckets` has the bytes of each need. It throws only if a copy to a device
/// fails.
void deliver(const ReceivePlan& plan, std::span<const std::byte* const> buckets,
             std::span<const Weight> weights);

}  // namespace regroup::sync
