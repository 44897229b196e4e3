#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "adapters/weight_sync/box.hpp"
#include "regroup/weight_sync.hpp"

namespace regroup::sync {

/// The weights that one sender has. The ranks of a data-parallel group have equal inventories.
struct Inventory {
  struct Entry {
    std::string name;
    DataType type = DataType::float32;
    std::vector<std::int64_t> shape;
    int axis = 0;
    std::vector<IndexRange> ranges;
    int chunk = 0;
  };

  int stage = 0;
  int expert_rank = 0;
  std::vector<Entry> entries;
};

/// Every tensor of the whole model, and the ranks that serve each shard. The order of tensors and
/// shards does not depend on the number of copies.
struct TensorCatalog {
  struct Shard {
    IndexRange range;
    std::uint32_t replica_set = 0;  ///< An index into `replica_sets`.
  };

  struct Tensor {
    std::string name;  ///< With the layer's number in the whole model.
    DataType type = DataType::float32;
    std::vector<std::int64_t> shape;
    int axis = 0;
    std::vector<Shard> shards;  ///< In order, and covering the axis.
  };

  struct Sender {
    std::string endpoint;  ///< IP:PORT.
    std::string machine;
  };

  std::vector<Tensor> tensors;                  ///< Sorted by name.
  std::vector<std::vector<Rank>> replica_sets;  ///< Each is the ranks that have some shard.
  std::vector<Sender> senders;                  ///< By rank.
  int copies = 1;
};

/// A block of a shard, and the unit that is checksummed and sent.
struct Bucket {
  std::uint64_t id = 0;  ///< Unique in the catalog.
  Box box;
  std::vector<Rank> holders;  ///< The ranks that keep the bucket, in the order in which to ask.
};

/// The buckets of one shard, dealt out evenly over the shard's replica set.
std::vector<Bucket> buckets_of(const TensorCatalog& catalog, std::size_t tensor,
                               const TensorCatalog::Shard& shard);

/// An inventory, and all ranks that have exactly that inventory.
struct SharedInventory {
  Inventory inventory;
  std::vector<Rank> ranks;
};

/// Gives layers their numbers in the whole model, if every stage counts its own from 0.
void renumber_layers(std::span<SharedInventory> distinct);

/// Fills in the tensors and replica sets. Throws UsageError, listing every name on which ranks
/// conflict.
TensorCatalog compile(std::span<const SharedInventory> distinct);

}  // namespace regroup::sync
