#pragma once

#include <string>
#include <vector>

#include "recovery/protocol/messages.hpp"
#include "src/mesh/group_rule.hpp"

// Samples of the messages that the members of a healthy job would send.
namespace regroup::test {

inline protocol::Policy policy_for(int world) {
  Options options;
  options.world_size = world;
  return protocol::Policy::of(options);
}

inline protocol::Hello hello_from(std::optional<Rank> rank, const protocol::Policy& policy,
                                  const std::string& host = "host") {
  return {
      rank, policy, {.host = host, .liveness_lock = host + " 1 2 3", .endpoint = "127.0.0.1:1"}};
}

/// A view with `per_host` consecutive ranks on each host.
inline protocol::View view_of(int world, const MeshShape& shape = {}, int per_host = 1) {
  protocol::View view{.shape = shape};
  for (Rank rank = 0; rank < world; ++rank) {
    protocol::Peer peer = hello_from(rank, {}, "host" + std::to_string(rank / per_host)).peer;
    peer.member = static_cast<MemberId>(rank + 1);
    view.ranks.push_back({peer, {rank}});
  }
  return view;
}

/// Every rank's report after `step`, with `arrays` arrays of `count` floats sharded over dp.
inline std::vector<protocol::Report> reports_of(const protocol::View& view, std::int64_t step,
                                                int replicas = 2, std::uint64_t count = 1200,
                                                std::uint32_t arrays = 1) {
  using namespace protocol;
  const Mesh mesh = view.mesh();
  Declaration declaration{.shape = view.shape, .complete = true};
  for (std::uint32_t i = 0; i < arrays; ++i) {
    declaration.states.push_back(
        {"w" + std::to_string(i), StateKind::sharded, "dp", DataType::float32, count});
  }
  std::vector<Report> reports(
      view.world(),
      {.generation = view.generation, .progress = Progress{{step}}, .declaration = declaration});
  for (const std::vector<Rank>& group : mesh.groups("dp")) {
    const Placement placement(view, group, replicas);
    for (Rank owner = 0; owner < placement.size(); ++owner) {
      reports[group[owner]].declaration.model_coords = model_coords_of(mesh, group[owner]);
      for (const Rank holder : placement.holders(owner)) {
        for (std::uint32_t i = 0; i < arrays; ++i) {
          reports[group[holder]].holdings.push_back(
              {i, no_stable_id, shard_range(count, 1, placement.size(), owner)});
        }
      }
    }
  }
  return reports;
}

/// The messages of a protocol::Effects, with the first view copied for each initial member.
auto addressed_messages(const auto& effects) {
  decltype(effects.messages) all;
  for (const auto& [to, message] : effects.messages) {
    for (const MemberId id : to == MemberId::none ? effects.initial_members : std::vector{to}) {
      all.emplace_back(id, message);
    }
  }
  return all;
}

}  // namespace regroup::test
