#include "recovery/protocol/coordinator/store_server.hpp"

namespace regroup::protocol {

StoreReply StoreServer::serve(MemberId from, const StoreRequest& request) {
  const std::uint64_t before = store_.revision;
  StoreReply reply = store_.apply(from, request);
  if (store_.revision == before) return reply;
  for (const MemberId holder : holders_) out_.send(holder, StoreWrite{from, request});
  place_replicas();
  return reply;
}

void StoreServer::place_replicas() {
  const std::pair now(members_.size(), members_.last_id());
  if (store_.revision == 0 || std::exchange(placed_for_, now) == now) return;
  std::erase_if(holders_, [&](MemberId id) { return !members_.contains(id); });
  std::set<std::string_view> hosts;
  for (const MemberId id : holders_) hosts.insert(members_.at(id).hello.peer.host);
  const auto place = [&](MemberId id) {
    if (holders_.insert(id).second) out_.send(id, store_);
  };
  for (const auto& [id, member] : members_) {
    if (hosts.size() < wanted_replicas && hosts.insert(member.hello.peer.host).second) place(id);
  }
  for (const auto& [id, member] : members_) {
    if (holders_.size() < wanted_replicas) place(id);
  }
}

}  // namespace regroup::protocol
