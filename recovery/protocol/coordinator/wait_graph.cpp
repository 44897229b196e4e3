#include "recovery/protocol/coordinator/wait_graph.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "src/base/units.hpp"

namespace regroup::protocol {
namespace {

constexpr std::size_t max_links_shown = 6;

std::string describe(const Stall::Wait& wait) {
  return fmt::format("{}, operation {} of group {}", wait.call, wait.sequence, wait.group);
}

}  // namespace

WaitGraph::WaitGraph(std::vector<Node> nodes) {
  for (Node& node : nodes) {
    Vertex& vertex = vertices_[node.member];
    for (const auto& [channel, begun] : node.stall->counts) vertex.begun[channel] = begun;
    vertex.node = std::move(node);
  }
  for (auto& [id, vertex] : vertices_) {
    for (const Stall::Wait& wait : vertex.node.stall->waits) {
      for (const MemberId awaited : wait.awaited) {
        const auto target = vertices_.find(awaited);
        if (target == vertices_.end() || awaited == id) continue;
        vertex.out.push_back({id, awaited, &wait});
        target->second.in.push_back(vertex.out.back());
      }
    }
  }
  std::vector<Edge> indirect;
  for (const auto& [id, vertex] : vertices_) {
    for (const Edge& edge : vertex.out) add_waits_behind(edge, indirect);
  }
  for (const Edge& edge : indirect) vertices_.at(edge.from).out.push_back(edge);
}

/// In an operation that passes through one hub member, the others wait only for the hub. This adds
/// edges from them to the members that the hub waits for in the same operation.
void WaitGraph::add_waits_behind(const Edge& edge, std::vector<Edge>& edges) const {
  if (edge.wait->awaited.size() != 1) return;
  for (const Edge& next : vertices_.at(edge.to).out) {
    if (next.wait->channel == edge.wait->channel && next.wait->sequence == edge.wait->sequence &&
        !has_begun(next)) {
      edges.push_back({edge.from, next.to, edge.wait});
    }
  }
}

Duration WaitGraph::waited(const Edge& edge) const {
  return edge.wait->waited + vertices_.at(edge.from).node.age;
}

bool WaitGraph::has_begun(const Edge& edge) const {
  const auto& begun = vertices_.at(edge.to).begun;
  const auto count = begun.find(edge.wait->channel);
  return count != begun.end() && count->second >= edge.wait->sequence;
}

const WaitGraph::Edge* WaitGraph::longest_edge_to(MemberId member) const {
  const std::vector<Edge>& in = vertices_.at(member).in;
  if (in.empty()) return nullptr;
  return &*std::ranges::max_element(in, {}, [&](const Edge& edge) { return waited(edge); });
}

std::optional<Duration> WaitGraph::longest_wait_for(MemberId member) const {
  const Edge* edge = longest_edge_to(member);
  return edge != nullptr ? std::optional(waited(*edge)) : std::nullopt;
}

std::set<MemberId> WaitGraph::reachable_from(MemberId member) const {
  std::set<MemberId> seen{member};
  for (std::vector<MemberId> open{member}; !open.empty();) {
    const Vertex& vertex = vertices_.at(open.back());
    open.pop_back();
    for (const Edge& edge : vertex.out) {
      if (seen.insert(edge.to).second) open.push_back(edge.to);
    }
  }
  return seen;
}

bool WaitGraph::is_root(MemberId member) const {
  return std::ranges::none_of(reachable_from(member), [&](MemberId other) {
    return vertices_.at(other).node.silent && !reachable_from(other).contains(member);
  });
}

std::optional<MemberId> WaitGraph::latecomer() const {
  std::optional<MemberId> found;
  Duration longest = Duration::min();
  for (const auto& [id, vertex] : vertices_) {
    const std::optional<Duration> awaited = longest_wait_for(id);
    if (!awaited || std::ranges::any_of(vertex.node.stall->waits, &Stall::Wait::blocks)) continue;
    if (*awaited > longest) found = id;
    longest = std::max(longest, *awaited);
  }
  return found;
}

/// Searches depth first with an explicit stack, because a chain can be as long as the job is large.
std::vector<WaitGraph::Edge> WaitGraph::cycle() const {
  std::map<MemberId, std::size_t> edges_tried;
  std::set<MemberId> on_path;
  std::vector<Edge> path;
  for (const auto& [start, unused] : vertices_) {
    for (MemberId at = start;;) {
      const Vertex& vertex = vertices_.at(at);
      on_path.insert(at);
      if (std::size_t& next = edges_tried[at]; next < vertex.out.size() && !vertex.node.silent) {
        const Edge& edge = vertex.out[next++];
        if (!edge.wait->blocks || has_begun(edge)) continue;
        path.push_back(edge);
        at = edge.to;
        if (on_path.contains(at)) return {std::ranges::find(path, at, &Edge::from), path.end()};
      } else {
        on_path.erase(at);
        if (path.empty()) break;
        at = path.back().from;
        path.pop_back();
      }
    }
  }
  return {};
}

std::string WaitGraph::describe_waits_for(MemberId member) const {
  // Search breadth first, against the edges. The chain that is shown starts at the farthest member,
  // and among those at the one that has waited longest.
  std::map<MemberId, const Edge*> towards{{member, nullptr}};
  std::vector<MemberId> farthest{member};
  while (true) {
    std::vector<MemberId> farther;
    for (const MemberId id : farthest) {
      for (const Edge& edge : vertices_.at(id).in) {
        if (towards.emplace(edge.from, &edge).second) farther.push_back(edge.from);
      }
    }
    if (farther.empty()) break;
    farthest = std::move(farther);
  }
  const std::size_t held_up = towards.size() - 1;
  if (held_up == 0) return "nobody waits for it";
  const MemberId last =
      std::ranges::max(farthest, {}, [&](MemberId id) { return waited(*towards[id]); });
  std::vector<const Edge*> chain;
  for (const Edge* edge = towards[last]; edge != nullptr; edge = towards[edge->to]) {
    chain.insert(chain.begin(), edge);
    if (chain.size() > max_links_shown) chain.pop_back();
  }

  std::string text = fmt::format("it has held up {} {} for {}: {} waits for it in {}", held_up,
                                 held_up == 1 ? "rank" : "ranks",
                                 format_duration(longest_wait_for(member).value()),
                                 name(chain[0]->from), describe(*chain[0]->wait));
  for (std::size_t i = 1; i < chain.size(); ++i) {
    text += fmt::format("; {} for {} in {}", name(chain[i]->from), name(chain[i]->to),
                        describe(*chain[i]->wait));
  }
  return text;
}

std::string WaitGraph::describe_side(const Edge& edge) const {
  return fmt::format("{} is in {}, which {} has not reached", name(edge.from), describe(*edge.wait),
                     name(edge.to));
}

}  // namespace regroup::protocol
