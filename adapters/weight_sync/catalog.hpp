#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "adapters/weight_sync/box.hpp"
#include "regroup/weight_sync.hpp"

namespace regroup::sync {

/// What one sender has. The copies of a data-parallel group have equal ones.
struct Manifest {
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

/// The whole model, and who serves each part of it. The order of tensors and shards does not depend
/// on the number of copies.
struct Catalog {
  struct Shard {
    IndexRange range;
    std::uint32_t crew = 0;  ///< An index into `crews`.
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

  std::vector<Tensor> tensors;           ///< By name.
  std::vector<std::vector<Rank>> crews;  ///< Ranks that have the same shard.
  std::vector<Sender> senders;           ///< By rank.
  int copies = 1;
};

/// What is checksummed and sent as one.
struct Bucket {
  std::uint64_t id = 0;  ///< Unique in the catalog.
  Box box;
  std::vector<Rank> holders;  ///< The ranks that keep it. The first is the one to ask.
};

/// The buckets of one shard, dealt out evenly over its crew.
std::vector<Bucket> buckets_of(const Catalog& catalog, std::size_t tensor,
                               const Catalog::Shard& shard);

/// A manifest, and the ranks that have it.
struct Holding {
  Manifest manifest;
  std::vector<Rank> ranks;
};

/// Gives layers their numbers in the whole model, if every stage counts its own from 0.
void renumber_layers(std::span<Holding> holdings);

/// Fills in the tensors and crews. Throws UsageError, listing every name on which ranks conflict.
Catalog compile(std::span<const Holding> holdings);

}  // namespace regroup::sync
