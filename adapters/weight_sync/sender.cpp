#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <set>
#include <thread>

#include "adapters/weight_sync/server.hpp"
#include "adapters/weight_sync/snapshot.hpp"
#include "adapters/weight_sync/weights.hpp"
#include "regroup/weight_sync.hpp"
#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/log.hpp"

namespace regroup {
namespace {

using namespace sync;
using namespace std::chrono_literals;

/// Quoting a catalog at most doubles its size, so it fits a message.
constexpr std::size_t max_catalog_bytes = wire::max_message_bytes / 2;

/// What each rank brings to a publication.
struct Roll {
  std::uint64_t name;      // Of this sender.
  std::uint64_t manifest;  // The checksum of its text.
  std::uint64_t roster;    // Of the names for which it has a catalog.
  std::int64_t version;
  std::int64_t stamp;  // The least that it would give.
  std::int64_t run;
  std::int64_t copies;
  std::int64_t has_public_address;
  std::int64_t is_out_of_patience;
};

template <class T>
std::vector<T> gather_all(const Group& group, const T& own) {
  std::vector<T> all(group.size());
  group.all_gather({&own, sizeof own, DataType::uint8},
                   {all.data(), all.size() * sizeof own, DataType::uint8});
  return all;
}

std::uint64_t checksum_of(std::string_view text) { return checksum(text.data(), text.size()); }

Manifest manifest_of(const Coordinates& place, std::span<const Weight> weights) {
  Manifest manifest{place.pp, place.ep};
  for (const auto& [name, data, shape, axis, ranges, chunk] : weights) {
    manifest.entries.push_back({name, data.type(), shape, axis, ranges, chunk});
  }
  return manifest;
}

}  // namespace

class WeightSender::Impl {
 public:
  Impl(Group group, const Coordinates& place, std::vector<Weight> weights,
       const SyncOptions& options)
      : group_(std::move(group)),
        weights_(checked(std::move(weights))),
        manifest_(encode(manifest_of(place, weights_))),
        copies_(options.copies),
        server_(Settings(options)) {}

  void publish(std::int64_t version) {
    const std::vector<Roll> rolls = call_roll(version);
    std::vector<std::uint64_t> names;
    Notice notice{.run = std::numeric_limits<std::int64_t>::max(), .version = version};
    for (const Roll& roll : rolls) {
      names.push_back(roll.name);
      notice.stamp = std::max(notice.stamp, roll.stamp);
      if (roll.run != 0) notice.run = std::min(notice.run, roll.run);
    }
    notice.run = std::min(notice.run, notice.stamp);
    const std::uint64_t roster = checksum(names.data(), names.size() * sizeof names[0]);
    if (std::ranges::any_of(rolls, [&](const Roll& roll) { return roll.roster != roster; })) {
      make_catalog(rolls);
      roster_ = roster;
    }

    std::shared_ptr<SharedRegion> snapshot = server_.blank(packer_->snapshot_bytes());
    // Whoever gets past this exchange knows that every rank has its part of the version.
    notice.identity =
        identify(version, gather_all(group_, packer_->pack(weights_, snapshot->data())));
    notice.catalog = catalog_checksum_;
    server_.offer(last_ = notice, catalog_, std::move(snapshot));
    if (group_.rank() == 0 && std::ranges::none_of(rolls, &Roll::has_public_address)) {
      server_.claim_receivers();
    }
  }

  int await_receivers(int count, Duration patience) {
    const Clock::time_point deadline = deadline_after(patience);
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
  /// Before the first publication, it also waits for some rank to get a public address.
  std::vector<Roll> call_roll(std::int64_t version) {
    const Settings& settings = server_.settings();
    for (const Clock::time_point start = Clock::now();; std::this_thread::sleep_for(10ms)) {
      // The wall clock puts a restarted job's stamps after those of its predecessor.
      const Duration now = std::chrono::system_clock::now().time_since_epoch();
      std::vector<Roll> rolls =
          gather_all(group_, Roll{name_, manifest_checksum_, roster_, version,
                                  std::max<std::int64_t>(last_.stamp + 1, now.count()), last_.run,
                                  copies_, server_.has_public_address() ? 1 : 0,
                                  Clock::now() - start > settings.timeout ? 1 : 0});
      for (const Roll& roll : rolls) {
        require(roll.version == rolls[0].version && roll.copies == rolls[0].copies,
                "rank 0 publishes version {} with {} copies, but rank {} version {} with {}",
                rolls[0].version, rolls[0].copies, &roll - rolls.data(), roll.version, roll.copies);
      }
      const auto any = [&](std::int64_t Roll::*field) {
        return std::ranges::any_of(rolls, [&](const Roll& roll) { return roll.*field != 0; });
      };
      if (any(&Roll::has_public_address)) last_reachable_ = Clock::now();
      if (any(&Roll::has_public_address) || any(&Roll::run)) {
        warn_if_unreachable();
        return rolls;
      }
      require(!any(&Roll::is_out_of_patience),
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

  /// Of the ranks with equal manifests, only the first sends its own.
  void make_catalog(std::span<const Roll> rolls) {
    std::vector<Holding> holdings;
    std::map<std::uint64_t, std::size_t> indices;
    for (Rank rank = 0; rank < std::ssize(rolls); ++rank) {
      const auto [index, is_new] = indices.try_emplace(rolls[rank].manifest, holdings.size());
      (is_new ? holdings.emplace_back() : holdings[index->second]).ranks.push_back(rank);
    }
    const Rank self = group_.rank();
    const Holding& own = holdings[indices.at(manifest_checksum_)];
    const auto manifests = group_.all_gather_bytes(own.ranks.front() == self ? manifest_ : "");
    const auto endpoints = group_.all_gather_bytes(to_string(server_.endpoint()));
    const auto machines = group_.all_gather_bytes(server_.settings().machine);
    for (Holding& holding : holdings) {
      holding.manifest = decode_manifest(manifests[holding.ranks.front()]);
    }

    renumber_layers(holdings);
    Catalog catalog = compile(holdings);
    catalog.copies = copies_;
    for (std::size_t rank = 0; rank < rolls.size(); ++rank) {
      catalog.senders.push_back({endpoints[rank], machines[rank]});
    }
    Packer packer(catalog, self, own.manifest, weights_);
    std::string text = encode(std::move(catalog));
    require(text.size() <= max_catalog_bytes,
            "the weights' names and shapes take {} bytes; the limit is {}", text.size(),
            max_catalog_bytes);
    packer_ = std::move(packer);
    catalog_checksum_ = checksum_of(text);
    catalog_ = std::make_shared<const std::string>(encode(CatalogText{std::move(text)}));
  }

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
  std::vector<Weight> weights_;
  const std::string manifest_;
  const std::uint64_t manifest_checksum_ = checksum_of(manifest_);
  const std::uint64_t name_ = checksum_of(random_key());
  const int copies_;
  Server server_;

  // These follow the group's members.
  std::uint64_t roster_ = 0;
  std::optional<Packer> packer_;
  std::shared_ptr<const std::string> catalog_;  // As a message.
  std::uint64_t catalog_checksum_ = 0;

  Notice last_;
  Clock::time_point last_reachable_ = Clock::now();
  bool warned_of_copies_ = false;
};

WeightSender::WeightSender(Job& job, std::vector<Weight> weights, const SyncOptions& options)
    : WeightSender(job.world(), job.mesh().coordinates(job.rank()), std::move(weights), options) {}

WeightSender::WeightSender(Group group, const Coordinates& place, std::vector<Weight> weights,
                           const SyncOptions& options)
    : impl_(std::make_unique<Impl>(std::move(group), place, std::move(weights), options)) {}

WeightSender::WeightSender(WeightSender&& other) noexcept = default;
WeightSender& WeightSender::operator=(WeightSender&& other) noexcept = default;
WeightSender::~WeightSender() = default;

void WeightSender::publish(std::int64_t version) { impl_->publish(version); }

int WeightSender::await_receivers(int count, Duration patience) {
  return impl_->await_receivers(count, patience);
}

void WeightSender::rebind(std::span<const Buffer> data) { impl_->rebind(data); }

}  // namespace regroup
