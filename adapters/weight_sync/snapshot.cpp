#include "adapters/weight_sync/snapshot.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "adapters/weight_sync/parallel.hpp"
#include "adapters/weight_sync/weights.hpp"
#include "src/base/checksum.hpp"
#include "src/device/memory.hpp"

namespace regroup::sync {
namespace {

struct Row {
  std::uint64_t id;
  std::uint64_t offset;
  std::uint64_t bytes;
  std::uint64_t checksum;
};

constexpr std::size_t table_offset = padded_to_cache_line(sizeof(std::uint64_t));
constexpr std::size_t window_bytes = std::size_t{32} << 20;  // For one copy from a device.

Row* table_of(std::byte* snapshot) { return reinterpret_cast<Row*>(snapshot + table_offset); }

}  // namespace

std::optional<StoredBucket> find_bucket(std::span<const std::byte> snapshot, std::uint64_t id) {
  std::uint64_t rows = 0;
  if (snapshot.size() < table_offset) return std::nullopt;
  std::memcpy(&rows, snapshot.data(), sizeof rows);
  if (rows > (snapshot.size() - table_offset) / sizeof(Row)) return std::nullopt;
  const std::span table(reinterpret_cast<const Row*>(snapshot.data() + table_offset), rows);
  const auto found = std::ranges::lower_bound(table, id, {}, &Row::id);
  if (found == table.end()) return std::nullopt;
  const Row row = *found;
  if (row.id != id || row.offset > snapshot.size() || row.bytes > snapshot.size() - row.offset) {
    return std::nullopt;
  }
  return StoredBucket{snapshot.subspan(row.offset, row.bytes), row.checksum};
}

std::shared_ptr<SharedRegion> allocate_snapshot(std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  // MADV_COLLAPSE, of Linux 6.1. Most systems ignore MADV_HUGEPAGE for shared memory.
  constexpr int collapse = 25;
  auto region = std::make_shared<SharedRegion>("regroup-weights", bytes);
  for (std::size_t at = 0; at + huge_page <= bytes; at += huge_page) {
    region->data()[at] = {};  // MADV_COLLAPSE refuses a range in which no page is present.
    if (::madvise(region->data() + at, huge_page, collapse) != 0) break;
  }
  return region;
}

Packer::Packer(const TensorCatalog& catalog, Rank rank, const Inventory& own,
               std::span<const Weight> weights) {
  for (std::size_t weight = 0; weight < weights.size(); ++weight) {
    const auto tensor = std::ranges::lower_bound(catalog.tensors, own.entries[weight].name, {},
                                                 &TensorCatalog::Tensor::name);
    for (std::size_t range = 0; range < weights[weight].ranges.size(); ++range) {
      const auto shard = std::ranges::find(tensor->shards, weights[weight].ranges[range],
                                           &TensorCatalog::Shard::range);
      if (shard == tensor->shards.end()) continue;  // The range is empty.
      for (const auto& [id, box, holders] :
           buckets_of(catalog, tensor - catalog.tensors.begin(), *shard)) {
        if (std::ranges::count(holders, rank) == 0) continue;
        items_.push_back({id, box, weight, range, holders.front() == rank, holders.size()});
      }
    }
  }

  bytes_ = table_offset + padded_to_cache_line(items_.size() * sizeof(Row));
  for (Item& item : items_) {
    item.offset = bytes_;
    bytes_ += padded_to_cache_line(item.box.count() * size_of(weights[item.weight].data.type()));
  }
  std::vector<std::size_t> by_id(items_.size());
  std::iota(by_id.begin(), by_id.end(), 0);
  std::ranges::sort(by_id, {}, [&](std::size_t item) { return items_[item].id; });
  for (std::size_t row = 0; row < by_id.size(); ++row) items_[by_id[row]].row = row;
}

Packer::Digest Packer::pack(std::span<const Weight> weights, std::byte* snapshot) const {
  const std::uint64_t rows = items_.size();
  std::memcpy(snapshot, &rows, sizeof rows);
  in_parallel(items_.size(), [&](std::size_t index) {
    const Weight& weight = weights[items_[index].weight];
    if (weight.data.on_device()) return;
    store(items_[index], weight, static_cast<const std::byte*>(weight.data.data()), 0, snapshot);
  });
  std::vector<std::byte> window;
  for (std::size_t index = 0; index < weights.size(); ++index) {
    if (!weights[index].data.on_device()) continue;
    const std::span own(std::ranges::lower_bound(items_, index, {}, &Item::weight),
                        std::ranges::upper_bound(items_, index, {}, &Item::weight));
    store_from_device(own, weights[index], window, snapshot);
  }

  Digest digest;
  for (const Item& item : items_) {
    const std::array words{item.id, table_of(snapshot)[item.row].checksum};
    const std::uint64_t term = checksum(words.data(), sizeof words);
    if (item.is_first) digest.first += term;
    digest.others += item.is_first ? term * (item.holders - 1) : -term;
  }
  return digest;
}

/// `window` holds the weight's elements from `window_start` on.
void Packer::store(const Item& item, const Weight& weight, const std::byte* window,
                   std::size_t window_start, std::byte* snapshot) {
  const std::size_t element = size_of(weight.data.type());
  const Box frame = frame_of(weight, item.range);
  const std::byte* from = window + (frame.first_of(item.box) - window_start) * element;
  table_of(snapshot)[item.row] = {
      item.id, item.offset, item.box.count() * element,
      pack_part(item.box, element, from, frame, snapshot + item.offset)};
}

/// Copies adjacent buckets to the host in one transfer, along with whatever lies between their
/// rows.
void Packer::store_from_device(std::span<const Item> items, const Weight& weight,
                               std::vector<std::byte>& window, std::byte* snapshot) {
  const std::size_t element = size_of(weight.data.type());
  while (!items.empty()) {
    const Box frame = frame_of(weight, items.front().range);
    const std::size_t start = frame.first_of(items.front().box);
    std::size_t end = start;
    std::size_t taken = 0;
    for (const Item& item : items) {
      if (item.range != items.front().range || frame.first_of(item.box) > end) break;
      if ((frame.first_of(item.box) - start) * element > window_bytes) break;
      end = std::max(end, frame.last_of(item.box) + 1);
      ++taken;
    }
    const Buffer part = weight.data.slice(start, end - start);
    window.resize(std::max(window.size(), part.bytes()));
    device::copy(part, {window.data(), part.count(), part.type()});
    in_parallel(taken,
                [&](std::size_t i) { store(items[i], weight, window.data(), start, snapshot); });
    items = items.subspan(taken);
  }
}

}  // namespace regroup::sync
