#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "src/base/stall.hpp"

namespace regroup::protocol {

/// Who waits for whom, across all groups, when a timeout has ended a generation. It is immutable.
///
/// A member that only waits in an operation is freed by the coordinator's Stop, and reports. A
/// member that does not report is busy or stuck outside the library, and the graph shows whether it
/// has held the others up.
class WaitGraph {
 public:
  struct Node {
    MemberId member = MemberId::none;
    std::string name;
    const Stall* stall = nullptr;  ///< It must outlive the graph.
    Duration age{};                ///< How long ago `stall` was received.
    bool silent = false;           ///< The member has not reported.
  };

  struct Edge {
    MemberId from = MemberId::none;
    MemberId to = MemberId::none;
    const Stall::Wait* wait = nullptr;
  };

  /// Waits for members that are not among `nodes` are left out.
  explicit WaitGraph(std::vector<Node> nodes);

  /// The longest time for which any other member has waited for `member`, if any waits for it.
  std::optional<Duration> longest_wait_for(MemberId member) const;

  /// Whether a silent member is a root cause: its waits lead to no other silent member that could
  /// explain its silence.
  bool is_root(MemberId member) const;

  /// Among the members that are not blocked themselves, the one that has been awaited longest.
  std::optional<MemberId> latecomer() const;

  /// A cycle of members, each blocked in an operation that the next has not begun. That is a
  /// deadlock even if their stalls were recorded at different times. Empty if there is no such
  /// cycle.
  std::vector<Edge> cycle() const;

  /// For people to read: how long `member` has been awaited, and the longest chain of waits that
  /// ends at it.
  std::string describe_waits_for(MemberId member) const;
  /// For people to read: one edge of a cycle.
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
