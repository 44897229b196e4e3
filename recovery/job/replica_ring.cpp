#include "recovery/job/replica_ring.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "recovery/job/digests.hpp"

namespace regroup {

Rank first_with(const std::vector<RunReport>& all, bool RunReport::*flag) {
  const auto found = std::ranges::find(all, true, flag);
  return found == all.end() ? -1 : static_cast<Rank>(found - all.begin());
}

bool have_one_platform(const std::vector<RunReport>& all) {
  return std::ranges::count(all, all.front().platform, &RunReport::platform) == std::ssize(all);
}

std::vector<Rank> ReplicaRing::ranks_of(int replica) const {
  std::vector<Rank> ranks;
  for (Rank rank = 0; rank < mesh_.world(); ++rank) {
    if (replica_of(rank) == replica) ranks.push_back(rank);
  }
  return ranks;
}

std::string ReplicaRing::name_of(int replica) const {
  const std::vector<Rank> ranks = ranks_of(replica);
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

Rank ReplicaRing::neighbour(int shift) const {
  const Rank self = world_.rank();
  if (shift % size() == 0) return self;
  return mesh_.group_of("dp", self).at((replica_of(self) + size() + shift) % size());
}

std::vector<Runs> ReplicaRing::runs_of(const std::vector<RunReport>& ranks) const {
  std::vector<Runs> replicas(size());
  for (Rank rank = 0; rank < std::ssize(ranks); ++rank) {
    for (const auto run : {&Runs::first, &Runs::neighbour, &Runs::again, &Runs::third}) {
      std::uint64_t& joined = replicas[replica_of(rank)].*run;
      joined = chain_digests(joined, ranks[rank].runs.*run);
    }
  }
  return replicas;
}

std::vector<RunReport> ReplicaRing::gather(const RunReport& own) const {
  static_assert(std::has_unique_object_representations_v<RunReport>);
  std::vector<RunReport> all(mesh_.world());
  world_.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

std::string ReplicaRing::exchange(std::string_view bytes, int shift) const {
  if (shift % size() == 0) return std::string(bytes);
  const Rank source = neighbour(shift);
  const Rank target = neighbour(-shift);
  const std::array<std::int64_t, 1> sent{std::ssize(bytes)};
  std::array<std::int64_t, 1> coming{};
  world_.batch().send(sent, target).recv(coming, source).run();

  std::string other(coming[0], '\0');
  Batch batch = world_.batch();
  if (!bytes.empty()) batch.send(bytes, target);
  if (!other.empty()) batch.recv(other, source);
  if (!bytes.empty() || !other.empty()) batch.run();
  return other;
}

Rank ReplicaRing::first_wrong(int replica, const Exchanges& again, const Exchanges& third) const {
  const std::string bytes =
      exchange({reinterpret_cast<const char*>(third.data()), std::span(third).size_bytes()},
               -third_shift(size()));
  Exchanges right(bytes.size() / sizeof(Exchanges::value_type));
  std::ranges::copy(bytes, reinterpret_cast<char*>(right.data()));
  const Departure own = first_departure(again, right);
  std::vector<Departure> all(mesh_.world());
  world_.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));

  // The outvoted replica has no part in either run of the next one's share. Where those differ, the
  // program does not repeat itself, and a departure shows nothing.
  const std::vector<Rank> ranks = ranks_of(replica);
  const std::vector<Rank> controls = ranks_of((replica + 1) % size());
  std::vector<Rank> origins;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const Departure found = all[ranks[i]];
    if (found.is_sent != 0 && found.sent_before < all[controls[i]].sent_before) {
      origins.push_back(ranks[i]);
    }
  }
  return origins.size() == 1 ? origins.front() : -1;
}

}  // namespace regroup
