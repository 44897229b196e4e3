#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "src/base/stall.hpp"

namespace regroup::protocol {

/// Who waits for whom, across all groups, when a timeout has ended a generation.
///
/// A member that only waits is freed by the coordinator's Stop, and reports. One that stays silent
/// is busy or stuck outside the library, and the graph says whether it has held the others up.
class WaitGraph {
 public:
  struct Node {
    MemberId member = MemberId::none;
    std::string name;
    const Stall* stall = nullptr;  ///< It must outlive the graph.
    Duration age{};                ///< Of `stall`.
    bool silent = false;           ///< It has not reported.
  };

  struct Edge {
    MemberId from = MemberId::none;
    MemberId to = MemberId::none;
    const Stall::Wait* wait = nullptr;
  };

  /// Waits for members that are not among `nodes` are left out.
  explicit WaitGraph(std::vector<Node> nodes);

  /// The longest that anyone has waited for it, if anyone does.
  std::optional<Duration> longest_wait_for(MemberId member) const;

  /// Whether a silent member's waits lead to no other silent one that could explain its silence.
  bool is_root(MemberId member) const;

  /// Of the members that are not blocked themselves, the one that was awaited longest.
  std::optional<MemberId> latecomer() const;

  /// Members that are each blocked in an operation which the next has not begun. That is a deadlock
  /// even if they were seen at different times. Empty if there is none.
  std::vector<Edge> cycle() const;

  /// For people to read: how long it has been awaited, and the longest chain that ends at it.
  std::string describe_waits_for(MemberId member) const;
  /// One side of a cycle.
  std::string describe_side(const Edge& edge) const;

 private:
  struct Vertex {
    Node node;
    std::map<Stall::Channel, std::uint64_t> begun = {};
    std::vector<Edge> out = {};
    std::vector<Edge> in = {};
  };

  const std::string& name(MemberId member) const { return vertices_.at(member).node.name; }
  void add_waits_behind(const Edge& edge, std::vector<Edge>& edges) const;
  Duration waited(const Edge& edge) const;
  bool has_begun(const Edge& edge) const;
  const Edge* longest_edge_to(MemberId member) const;
  std::set<MemberId> reachable_from(MemberId member) const;

  std::map<MemberId, Vertex> vertices_;
};

}  // namespace regroup::protocol
