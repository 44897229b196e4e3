#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "adapters/weight_sync/catalog.hpp"
#include "src/base/shared_region.hpp"

// A snapshot holds one sender's buckets of one version, in one region of shared memory: the number
// of buckets, a table of them sorted by id, and their bytes. A change to this layout needs a new
// version of the messages in wire.cpp.
namespace regroup::sync {

struct StoredBucket {
  std::span<const std::byte> bytes;
  std::uint64_t checksum = 0;  ///< Computed when the sender copied the bytes in.
};

/// Empty if the snapshot has no such bucket, or its table is damaged.
std::optional<StoredBucket> find_bucket(std::span<const std::byte> snapshot, std::uint64_t id);

/// Memory for a snapshot, in huge pages where the system grants them. Throws std::system_error.
std::shared_ptr<SharedRegion> allocate_snapshot(std::size_t bytes);

/// Copies one rank's buckets into snapshots. A Packer is immutable, so any thread may use it.
class Packer {
 public:
  /// Checksums that are meant to be summed over all ranks. The sum of `first` depends only on the
  /// model's contents. The sum of `others` is 0 if all copies of each bucket are equal.
  struct Digest {
    std::uint64_t first = 0;
    std::uint64_t others = 0;
  };

  /// `own` is the inventory of `weights`, with layers numbered as in the catalog.
  Packer(const TensorCatalog& catalog, Rank rank, const Inventory& own,
         std::span<const Weight> weights);

  std::size_t snapshot_bytes() const noexcept { return bytes_; }
  Digest pack(std::span<const Weight> weights, std::byte* snapshot) const;

 private:
  struct Item {
    std::uint64_t id = 0;
    Box box;
    std::size_t weight = 0;
    std::size_t range = 0;
    bool is_first = false;    // This rank is the bucket's first holder.
    std::size_t holders = 0;  // How many ranks hold the bucket.
    std::size_t row = 0;
    std::size_t offset = 0;
  };

  static void store(const Item& item, const Weight& weight, const std::byte* window,
                    std::size_t window_start, std::byte* snapshot);
  static void store_from_device(std::span<const Item> items, const Weight& weight,
                                std::vector<std::byte>& window, std::byte* snapshot);

  std::vector<Item> items_;  // Sorted by weight.
  std::size_t bytes_ = 0;
};

}  // namespace regroup::sync
