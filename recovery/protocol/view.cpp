#include "recovery/protocol/view.hpp"

#include <algorithm>
#include <set>
#include <string_view>

namespace regroup::protocol {

ModelCoords model_coords_of(const Mesh& mesh, Rank rank) {
  const Coordinates at = mesh.coordinates(rank);
  return {at.tp, at.pp, at.ep, at.expert_tp};
}

std::vector<ModelCoords> all_model_coords(const Mesh& mesh) {
  std::set<ModelCoords> all;
  for (Rank rank = 0; rank < mesh.world(); ++rank) all.insert(model_coords_of(mesh, rank));
  return {all.begin(), all.end()};
}

std::string_view host_of(std::string_view endpoint) {
  return endpoint.substr(0, endpoint.rfind(':'));
}

bool is_on_loopback(std::string_view endpoint) {
  return endpoint.starts_with("127.") || endpoint.starts_with("[::1]");
}

bool Peer::shares_machine_with(const Peer& other) const {
  const std::size_t end = liveness_lock.find(' ');
  return end != std::string::npos &&
         other.liveness_lock.starts_with(std::string_view(liveness_lock).substr(0, end + 1));
}

std::vector<Peer> succession(const View& view) {
  std::vector<Peer> peers;
  for (int index = 0; index < view.participants(); ++index) {
    if (!view.peer(index).endpoint.empty()) peers.push_back(view.peer(index));
  }
  std::ranges::sort(peers, {}, [](const Peer& peer) { return std::pair(peer.since, peer.member); });
  return peers;
}

std::optional<int> View::index_of(MemberId member) const {
  for (int index = 0; index < participants(); ++index) {
    if (peer(index).member == member) return index;
  }
  return std::nullopt;
}

EpochRecord EpochRecord::of(const View& view) {
  EpochRecord epoch{view.term, view.generation};
  for (const View::Slot& slot : view.ranks) epoch.ranks.push_back(slot.peer.member);
  for (const Peer& donor : view.donors) epoch.donors.push_back(donor.member);
  return epoch;
}

bool EpochRecord::lists(MemberId member) const {
  return ranks.empty() || std::ranges::count(ranks, member) != 0 ||
         std::ranges::count(donors, member) != 0;
}

}  // namespace regroup::protocol
