#include "recovery/job/replica_ring.hpp"

#include <fmt/format.h>

#include <array>

#include "recovery/job/digests.hpp"

namespace regroup {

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

std::vector<Runs> ReplicaRing::runs_of(const std::vector<Testimony>& ranks) const {
  std::vector<Runs> replicas(size());
  for (Rank rank = 0; rank < std::ssize(ranks); ++rank) {
    for (const auto run : {&Runs::first, &Runs::neighbour, &Runs::again, &Runs::third}) {
      std::uint64_t& joined = replicas[replica_of(rank)].*run;
      joined = chain_digests(joined, ranks[rank].runs.*run);
    }
  }
  return replicas;
}

std::vector<Testimony> ReplicaRing::gather(const Testimony& own) const {
  static_assert(std::has_unique_object_representations_v<Testimony>);
  std::vector<Testimony> all(mesh_.world());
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

}  // namespace regroup
