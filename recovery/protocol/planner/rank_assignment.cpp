#include "recovery/protocol/planner/rank_assignment.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {
namespace {

constexpr int nobody = -1;

/// Orders the candidates, best first: survivors by how much of their data-parallel replica is left
/// and then by rank, and after them the spares, host by host.
std::vector<int> by_preference(const MeshShape& shape, int last_world,
                               std::span<const Candidate> candidates) {
  std::vector<int> replica_of(candidates.size(), nobody);
  std::vector<int> survivors(last_world);
  const std::optional<Mesh> last = mesh_if_valid(last_world, shape);
  std::map<std::string_view, int> on_host;
  const bool has_spares = std::ranges::any_of(candidates, [](const auto& c) { return c.rank < 0; });
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (has_spares) ++on_host[candidates[i].host];
    if (candidates[i].rank < 0) continue;
    replica_of[i] = last ? last->coordinates(candidates[i].rank).dp : 0;
    ++survivors[replica_of[i]];
  }
  const auto key = [&](int i) {
    const std::string_view host = candidates[i].host;
    return replica_of[i] == nobody
               ? std::tuple(0, -on_host.at(host), host)
               : std::tuple(-survivors[replica_of[i]], candidates[i].rank, std::string_view());
  };
  std::vector<int> order(candidates.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, key);
  return order;
}

/// Returns a candidate for each rank of `mesh`, or nothing if some rank is left without one.
std::vector<int> fill(const Mesh& mesh, bool is_full_size, bool keep_ranks,
                      std::span<const Candidate> candidates, std::span<const int> order) {
  std::vector<int> assigned(mesh.world(), nobody);
  std::vector<int> waiting(order.begin(), order.end());
  const auto assign_each = [&](auto wanted_rank) {
    std::erase_if(waiting, [&](int index) {
      const Candidate& candidate = candidates[index];
      const Rank rank = wanted_rank(candidate);
      if (rank < 0 || rank >= mesh.world() || assigned[rank] != nobody) return false;
      if (candidate.model_coords && *candidate.model_coords != model_coords_of(mesh, rank))
        return false;
      assigned[rank] = index;
      return true;
    });
  };
  // Survivors go first, so that no spare takes a survivor's rank.
  const auto initial_rank_of_survivor = [](const Candidate& c) {
    return c.rank >= 0 ? c.initial_rank.value_or(-1) : -1;
  };
  if (is_full_size) assign_each(initial_rank_of_survivor);
  if (keep_ranks) assign_each([](const Candidate& c) { return c.rank; });
  const auto is_survivor = [&](int index) { return candidates[index].rank >= 0; };
  if (is_full_size && std::ranges::none_of(waiting, is_survivor)) {
    // A spare that has built its model goes before one that only prefers the same rank.
    assign_each(
        [](const Candidate& c) { return c.model_coords ? c.initial_rank.value_or(-1) : -1; });
    assign_each([](const Candidate& c) { return c.initial_rank.value_or(-1); });
  }

  std::map<ModelCoords, std::deque<int>> by_coords;
  std::deque<int> flexible;
  for (const int index : waiting) {
    const std::optional<ModelCoords>& model_coords = candidates[index].model_coords;
    (model_coords ? by_coords[*model_coords] : flexible).push_back(index);
  }
  for (Rank rank = 0; rank < mesh.world(); ++rank) {
    if (assigned[rank] != nobody) continue;
    std::deque<int>& matching = by_coords[model_coords_of(mesh, rank)];
    std::deque<int>& queue = matching.empty() ? flexible : matching;
    if (queue.empty()) return {};
    assigned[rank] = queue.front();
    queue.pop_front();
  }
  return assigned;
}

/// Improves an assignment whose tensor-parallel groups span hosts, because those groups communicate
/// the most. It leaves alone a group that was already together in the last view. In a job of full
/// size, it never moves an assigned member to another rank.
class TensorGroups {
 public:
  TensorGroups(const Mesh& mesh, int last_world, bool is_full_size,
               std::span<const Candidate> candidates, std::vector<int>& assigned)
      : mesh_(mesh),
        is_full_size_(is_full_size),
        candidates_(candidates),
        assigned_(assigned),
        rank_of_(candidates.size(), nobody),
        is_movable_(candidates.size(), true) {
    const std::optional<Mesh> last = mesh_if_valid(last_world, mesh.shape());
    for (std::vector<Rank>& group : mesh.groups("tp")) {
      const bool is_newly_split = spans_hosts(group) && !(last && was_together(group, *last));
      for (const Rank rank : group) {
        rank_of_[assigned[rank]] = rank;
        is_movable_[assigned[rank]] = is_newly_split && !is_full_size;
      }
      if (is_newly_split) split_.push_back(std::move(group));
    }
  }

  void consolidate() {
    if (split_.empty()) return;
    for (int i = 0; i < std::ssize(candidates_); ++i) on_host_[candidates_[i].host].push_back(i);
    for (const std::vector<Rank>& group : split_) {
      if (std::ranges::any_of(group, [&](Rank rank) { return fill_from(group, at(rank).host); }))
        continue;
      static_cast<void>(std::ranges::any_of(
          on_host_, [&](const auto& host) { return fill_from(group, host.first); }));
    }
  }

 private:
  const Candidate& at(Rank rank) const { return candidates_[assigned_[rank]]; }

  bool spans_hosts(const std::vector<Rank>& group) const {
    return std::ranges::any_of(group,
                               [&](Rank rank) { return at(rank).host != at(group[0]).host; });
  }

  bool was_together(const std::vector<Rank>& group, const Mesh& last) const {
    const auto former_group = [&](Rank rank) {
      const Coordinates former = last.coordinates(at(rank).rank);
      return std::tuple(former.dp, former.cp, former.pp);
    };
    return std::ranges::all_of(group, [&](Rank rank) {
      return at(rank).rank >= 0 && former_group(rank) == former_group(group[0]);
    });
  }

  bool suits(const Candidate& candidate, Rank rank) const {
    return !candidate.model_coords || (*candidate.model_coords == model_coords_of(mesh_, rank) &&
                                       (!is_full_size_ || candidate.initial_rank == rank));
  }

  /// Fills the whole group with candidates from that host, or changes nothing and returns false.
  bool fill_from(const std::vector<Rank>& group, std::string_view host) {
    const std::vector<int>& pool = on_host_.at(host);
    if (pool.size() < group.size()) return false;
    std::map<int, Rank> moves;
    for (const Rank rank : group) {
      if (at(rank).host == host) continue;
      const auto found = std::ranges::find_if(pool, [&](int i) {
        return is_movable_[i] && !moves.contains(i) &&
               std::ranges::count(group, rank_of_[i]) == 0 && suits(candidates_[i], rank) &&
               (rank_of_[i] == nobody || suits(at(rank), rank_of_[i]));
      });
      if (found == pool.end()) return false;
      moves[*found] = rank;
    }
    for (const auto& [newcomer, rank] : moves) {
      const int displaced = std::exchange(assigned_[rank], newcomer);
      rank_of_[displaced] = std::exchange(rank_of_[newcomer], rank);
      if (rank_of_[displaced] != nobody) assigned_[rank_of_[displaced]] = displaced;
    }
    for (const Rank rank : group) is_movable_[assigned_[rank]] = false;
    return true;
  }

  const Mesh& mesh_;
  const bool is_full_size_;
  const std::span<const Candidate> candidates_;
  std::vector<int>& assigned_;
  std::vector<Rank> rank_of_;
  std::vector<bool> is_movable_;
  std::vector<std::vector<Rank>> split_;
  std::map<std::string_view, std::vector<int>> on_host_;
};

/// An upper bound on the world size, from the pair of pipeline stage and tensor slice that has the
/// fewest candidates.
int upper_bound(const MeshShape& shape, std::span<const Candidate> candidates) {
  std::vector<int> available(static_cast<std::size_t>(shape.tp) * shape.pp);
  std::int64_t flexible = 0;
  for (const auto& [model_coords, rank, initial_rank, host] : candidates) {
    if (!model_coords) {
      ++flexible;
    } else if (model_coords->tp < shape.tp && model_coords->pp < shape.pp) {
      ++available[model_coords->pp * shape.tp + model_coords->tp];
    }
  }
  const std::int64_t scarcest = std::ranges::min(available) + flexible;
  return static_cast<int>(std::min(std::ssize(candidates), scarcest * std::ssize(available)));
}

}  // namespace

std::optional<Mesh> mesh_if_valid(int world, const MeshShape& shape) {
  return fits(shape, world) ? std::optional(Mesh(world, shape)) : std::nullopt;
}

std::vector<int> assign_ranks(const MeshShape& shape, int last_world,
                              std::span<const Candidate> candidates, int least, int most,
                              int full_size) {
  const std::vector<int> order = by_preference(shape, last_world, candidates);
  for (int world = std::min(most, upper_bound(shape, candidates)); world >= least; --world) {
    if (!fits(shape, world)) continue;
    const Mesh mesh(world, shape);
    std::vector<int> assigned =
        fill(mesh, world >= full_size, world == last_world, candidates, order);
    // A spare with no model may have taken the only rank that suits a spare with one. So try again
    // without regard to initial ranks.
    if (assigned.empty()) assigned = fill(mesh, false, world == last_world, candidates, order);
    if (assigned.empty()) continue;
    if (shape.tp > 1)
      TensorGroups(mesh, last_world, world >= full_size, candidates, assigned).consolidate();
    return assigned;
  }
  return {};
}

}  // namespace regroup::protocol
