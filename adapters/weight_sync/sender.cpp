#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <map>
#include <set>
#include <thread>

#include "adapters/weight_sync/server.hpp"
#include "adapters/weight_sync/snapshot.hpp"
#include "adapters/weight_sync/weights.hpp"
#include "recovery/control/wire.hpp"
#include "regroup/weight_sync.hpp"
#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/log.hpp"
#include "src/device/memory.hpp"

namespace regroup {
namespace {

using namespace sync;
using namespace std::chrono_literals;

/// Encoding a catalog's text as a string at most doubles its size, so a CatalogText fits a message.
constexpr std::size_t max_catalog_bytes = wire::max_message_bytes / 2;

/// What each rank tells the others at the start of publish(). It is sent as raw bytes.
struct SenderInfo {
  std::uint64_t id;         // Random, and fixed for the life of the sender.
  std::uint64_t inventory;  // The checksum of the sender's encoded inventory.
  // The checksum of the senders' ids, at the time when this sender made its catalog.
  std::uint64_t senders_checksum;
  std::int64_t version;
  std::int64_t stamp;  // The lowest stamp that this sender accepts for the version.
  std::int64_t run;
  std::int64_t copies;
  std::int64_t has_public_address;
  std::int64_t has_timed_out;
  std::int64_t has_undeclared;
};

template <class T>
std::vector<T> gather_all(const Group& group, const T& own) {
  std::vector<T> all(group.size());
  group.all_gather({&own, sizeof own, DataType::uint8},
                   {all.data(), all.size() * sizeof own, DataType::uint8});
  return all;
}

std::uint64_t checksum_of(std::string_view text) { return checksum(text.data(), text.size()); }

/// The checksum of at most `limit` elements from the middle of `data`.
std::int64_t checksum_of_middle(const Buffer& data, std::size_t limit) {
  const std::size_t count = std::min(data.count(), limit);
  const Buffer part = data.slice((data.count() - count) / 2, count);
  std::vector<std::byte> copy(part.on_device() ? part.bytes() : 0);
  if (!copy.empty()) device::copy(part, {copy.data(), count, part.type()});
  return static_cast<std::int64_t>(
      checksum(copy.empty() ? part.data() : copy.data(), part.bytes()));
}

/// A weight that was given with no ranges, and so may be a part whose split was left out.
struct Undeclared {
  std::size_t weight = 0;
  std::size_t tensor = 0;  // Its index in the catalog.
};

std::vector<Undeclared> undeclared_among(std::span<const Weight> weights) {
  std::vector<Undeclared> found;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].ranges.empty()) found.push_back({i});
  }
  return found;
}

Inventory inventory_of(const Coordinates& coordinates, std::span<const Weight> weights) {
  Inventory inventory{coordinates.pp, coordinates.ep};
  for (const auto& [name, data, shape, axis, ranges, chunk] : weights) {
    inventory.entries.push_back({name, data.type(), shape, axis, ranges, chunk});
  }
  return inventory;
}

}  // namespace

/// Agrees on a catalog with the other training ranks, copies this rank's buckets of each version
/// into a snapshot, and hands the snapshot to the Server. For one thread.
class WeightSender::Impl {
 public:
  Impl(Group group, const Coordinates& coordinates, std::vector<Weight> weights,
       const SyncOptions& options)
      : group_(std::move(group)),
        undeclared_(undeclared_among(weights)),
        weights_(checked(std::move(weights))),
        inventory_(encode(inventory_of(coordinates, weights_))),
        copies_(options.copies),
        server_(Settings(options)) {}

  void publish(std::int64_t version) {
    const std::vector<SenderInfo> infos = gather_infos(version);
    std::vector<std::uint64_t> ids;
    Notice notice{.run = std::numeric_limits<std::int64_t>::max(), .version = version};
    for (const SenderInfo& info : infos) {
      ids.push_back(info.id);
      notice.stamp = std::max(notice.stamp, info.stamp);
      if (info.run != 0) notice.run = std::min(notice.run, info.run);
    }
    notice.run = std::min(notice.run, notice.stamp);
    const std::uint64_t senders_checksum = checksum(ids.data(), ids.size() * sizeof ids[0]);
    const bool is_new_catalog = std::ranges::any_of(
        infos, [&](const SenderInfo& info) { return info.senders_checksum != senders_checksum; });
    if (is_new_catalog) {
      senders_checksum_ = 0;  // Until the new catalog has passed its check.
      make_catalog(infos);
    }
    // Parts that begin equal, such as zeros, differ all over once they are trained. So later
    // versions need only a sample.
    if (infos.size() > 1 && std::ranges::any_of(infos, &SenderInfo::has_undeclared))
      refuse_undeclared_splits(is_new_catalog ? max_elements : 4096);
    senders_checksum_ = senders_checksum;

    std::shared_ptr<SharedRegion> snapshot = server_.next_snapshot(packer_->snapshot_bytes());
    // A rank that completes this all_gather knows that every rank has packed its part of the
    // version.
    notice.identity =
        identify(version, gather_all(group_, packer_->pack(weights_, snapshot->data())));
    notice.catalog = catalog_checksum_;
    server_.offer(last_ = notice, catalog_, std::move(snapshot));
    if (group_.rank() == 0 && std::ranges::none_of(infos, &SenderInfo::has_public_address)) {
      server_.redirect_receivers_here();
    }
  }

  int await_receivers(int count, Duration max_wait) {
    const Clock::time_point deadline = deadline_after(max_wait);
    for (Duration pause = 250us;; pause = std::min<Duration>(2 * pause, 10ms)) {
      std::vector<std::uint64_t> own = server_.switched();
      own.push_back(Clock::now() >= deadline ? 1 : 0);
      std::set<std::uint64_t> receivers;
      bool expired = false;
      for (const std::string& bytes : group_.all_gather_bytes(
               {reinterpret_cast<const char*>(own.data()), own.size() * sizeof own[0]})) {
        std::vector<std::uint64_t> words(bytes.size() / sizeof own[0]);
        std::memcpy(words.data(), bytes.data(), bytes.size());
        expired = expired || words.back() != 0;
        receivers.insert(words.begin(), words.end() - 1);
      }
      if (expired || std::ssize(receivers) >= count) return static_cast<int>(receivers.size());
      std::this_thread::sleep_for(pause);
    }
  }

  void rebind(std::span<const Buffer> data) { sync::rebind(weights_, data); }

 private:
  /// A collective. Before the first publication, it repeats until some rank listens at a public
  /// address.
  std::vector<SenderInfo> gather_infos(std::int64_t version) {
    const Settings& settings = server_.settings();
    for (const Clock::time_point start = Clock::now();; std::this_thread::sleep_for(10ms)) {
      // Stamps come from the wall clock, so that those of a restarted job are higher than the old
      // job's.
      const Duration now = std::chrono::system_clock::now().time_since_epoch();
      std::vector<SenderInfo> infos =
          gather_all(group_, SenderInfo{id_, inventory_checksum_, senders_checksum_, version,
                                        std::max<std::int64_t>(last_.stamp + 1, now.count()),
                                        last_.run, copies_, server_.has_public_address() ? 1 : 0,
                                        Clock::now() - start > settings.timeout ? 1 : 0,
                                        undeclared_.empty() ? 0 : 1});
      for (const SenderInfo& info : infos) {
        require(info.version == infos[0].version && info.copies == infos[0].copies,
                "rank 0 publishes version {} with {} copies, but rank {} version {} with {}",
                infos[0].version, infos[0].copies, &info - infos.data(), info.version, info.copies);
      }
      const auto any = [&](std::int64_t SenderInfo::*field) {
        return std::ranges::any_of(infos, [&](const SenderInfo& info) { return info.*field != 0; });
      };
      if (any(&SenderInfo::has_public_address)) last_reachable_ = Clock::now();
      if (any(&SenderInfo::has_public_address) || any(&SenderInfo::run)) {
        warn_if_unreachable();
        return infos;
      }
      require(!any(&SenderInfo::has_timed_out),
              "no training rank can listen at {}: it is in use, or on none of their hosts",
              settings.address);
    }
  }

  void warn_if_unreachable() {
    if (group_.rank() != 0 || Clock::now() - last_reachable_ < 1min) return;
    last_reachable_ = Clock::now();
    log::warning("no training rank listens at {} now, so new receivers cannot find the weights",
                 server_.settings().address);
  }

  /// A collective. Among ranks with equal inventories, only the first sends its inventory.
  void make_catalog(std::span<const SenderInfo> infos) {
    std::vector<SharedInventory> distinct;
    std::map<std::uint64_t, std::size_t> indices;
    for (Rank rank = 0; rank < std::ssize(infos); ++rank) {
      const auto [index, is_new] = indices.try_emplace(infos[rank].inventory, distinct.size());
      (is_new ? distinct.emplace_back() : distinct[index->second]).ranks.push_back(rank);
    }
    const Rank self = group_.rank();
    const SharedInventory& own = distinct[indices.at(inventory_checksum_)];
    const auto inventories = group_.all_gather_bytes(own.ranks.front() == self ? inventory_ : "");
    const auto endpoints = group_.all_gather_bytes(to_string(server_.endpoint()));
    const auto machines = group_.all_gather_bytes(server_.settings().machine);
    for (SharedInventory& shared : distinct) {
      shared.inventory = decode_inventory(inventories[shared.ranks.front()]);
    }

    renumber_layers(distinct);
    TensorCatalog catalog = compile(distinct);
    catalog.copies = copies_;
    for (std::size_t rank = 0; rank < infos.size(); ++rank) {
      catalog.senders.push_back({endpoints[rank], machines[rank]});
    }
    Packer packer(catalog, self, own.inventory, weights_);
    std::string text = encode(catalog);
    require(text.size() <= max_catalog_bytes,
            "the weights' names and shapes take {} bytes; the limit is {}", text.size(),
            max_catalog_bytes);
    packer_ = std::move(packer);
    names_.clear();
    for (TensorCatalog::Tensor& tensor : catalog.tensors) names_.push_back(std::move(tensor.name));
    for (auto& [weight, tensor] : undeclared_) {
      tensor =
          std::ranges::lower_bound(names_, own.inventory.entries[weight].name) - names_.begin();
    }
    catalog_checksum_ = checksum_of(text);
    catalog_ = std::make_shared<const std::string>(encode(CatalogText{std::move(text)}));
  }

  /// A collective. Parts that are given with no ranges look like copies, and a receiver would get
  /// any of them. So this compares up to `limit` elements of each such weight across the ranks.
  void refuse_undeclared_splits(std::size_t limit) const {
    // For each tensor, the greatest checksum and the complement of the least.
    std::vector<std::int64_t> bounds(2 * names_.size(), std::numeric_limits<std::int64_t>::min());
    for (const auto& [weight, tensor] : undeclared_) {
      bounds[2 * tensor] = checksum_of_middle(weights_[weight].data, limit);
      bounds[2 * tensor + 1] = ~bounds[2 * tensor];
    }
    group_.all_reduce(bounds, ReduceOp::max);
    Problems problems;
    for (std::size_t tensor = 0; tensor < names_.size(); ++tensor) {
      if (bounds[2 * tensor] > ~bounds[2 * tensor + 1])
        problems.add("ambiguous", names_[tensor], "it has no ranges, and differs between ranks");
    }
    problems.raise(
        "give each part of a split tensor its ranges, and a whole tensor whose copies may differ "
        "one range over its whole axis");
  }

  /// Computes Notice::identity, and warns once if the copies of some bucket differ.
  std::int64_t identify(std::int64_t version, std::span<const Packer::Digest> digests) {
    std::array<std::uint64_t, 2> words{static_cast<std::uint64_t>(version), 0};
    std::uint64_t difference = 0;
    for (const Packer::Digest& digest : digests) {
      words[1] += digest.first;
      difference += digest.others;
    }
    if (difference != 0 && group_.rank() == 0 && !std::exchange(warned_of_copies_, true)) {
      log::warning(
          "in version {}, ranks have different values under one name, and receivers may get "
          "either: is a split tensor given as a whole one?",
          version);
    }
    return static_cast<std::int64_t>(checksum(words.data(), sizeof words) >> 1 | 1);
  }

  const Group group_;
  std::vector<Undeclared> undeclared_;
  std::vector<Weight> weights_;
  const std::string inventory_;
  const std::uint64_t inventory_checksum_ = checksum_of(inventory_);
  const std::uint64_t id_ = checksum_of(random_key());
  const int copies_;
  Server server_;

  // These are made again whenever the group's members change.
  std::uint64_t senders_checksum_ = 0;
  std::optional<Packer> packer_;
  std::vector<std::string> names_;              // Of the catalog's tensors.
  std::shared_ptr<const std::string> catalog_;  // An encoded CatalogText.
  std::uint64_t catalog_checksum_ = 0;

  Notice last_;
  Clock::time_point last_reachable_ = Clock::now();
  bool warned_of_copies_ = false;
};

WeightSender::WeightSender(Job& job, std::vector<Weight> weights, const SyncOptions& options)
    : WeightSender(job.world(), job.mesh().coordinates(job.rank()), std::move(weights), options) {}

WeightSender::WeightSender(Group group, const Coordinates& coordinates, std::vector<Weight> weights,
                           const SyncOptions& options)
    : impl_(std::make_unique<Impl>(std::move(group), coordinates, std::move(weights), options)) {}

WeightSender::WeightSender(WeightSender&& other) noexcept = default;
WeightSender& WeightSender::operator=(WeightSender&& other) noexcept = default;
WeightSender::~WeightSender() = default;

void WeightSender::publish(std::int64_t version) { impl_->publish(version); }

int WeightSender::await_receivers(int count, Duration patience) {
  return impl_->await_receivers(count, patience);
}

void WeightSender::rebind(std::span<const Buffer> data) { impl_->rebind(data); }

}  // namespace regroup
