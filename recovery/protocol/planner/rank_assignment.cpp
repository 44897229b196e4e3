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

/// Candidates, best first: by how whole their model copy is, then by rank. Spares go host by host.
std::vector<int> by_preference(const MeshShape& shape, int last_world,
                               std::span<const Candidate> candidates) {
  std::vector<int> copy_of(candidates.size(), nobody);
  std::vector<int> survivors(last_world);
  const std::optional<Mesh> last =
      fits(shape, last_world) ? std::optional(Mesh(last_world, shape)) : std::nullopt;
  std::map<std::string_view, int> on_host;
  const bool has_spares = std::ranges::any_of(candidates, [](const auto& c) { return c.rank < 0; });
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (has_spares) ++on_host[candidates[i].host];
    if (candidates[i].rank < 0) continue;
    copy_of[i] = last ? last->coordinates(candidates[i].rank).dp : 0;
    ++survivors[copy_of[i]];
  }
  const auto key = [&](int i) {
    const std::string_view host = candidates[i].host;
    return copy_of[i] == nobody
               ? std::tuple(0, -on_host.at(host), host)
               : std::tuple(-survivors[copy_of[i]], candidates[i].rank, std::string_view());
  };
  std::vector<int> order(candidates.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return key(a) < key(b); });
  return order;
}

std::vector<int> fill(const Mesh& mesh, bool is_whole, bool keep_ranks,
                      std::span<const Candidate> candidates, std::span<const int> order) {
  std::vector<int> seated(mesh.world(), nobody);
  std::vector<int> waiting(order.begin(), order.end());
  const auto seat_each_at = [&](auto wanted_rank) {
    std::erase_if(waiting, [&](int index) {
      const Candidate& candidate = candidates[index];
      const Rank rank = wanted_rank(candidate);
      if (rank < 0 || rank >= mesh.world() || seated[rank] != nobody) return false;
      if (candidate.model_coords && *candidate.model_coords != model_coords_of(mesh, rank))
        return false;
      seated[rank] = index;
      return true;
    });
  };
  // Members that hold state go first, so that no spare takes the rank of one.
  const auto home_of_survivor = [](const Candidate& c) {
    return c.rank >= 0 ? c.initial_rank.value_or(-1) : -1;
  };
  if (is_whole) seat_each_at(home_of_survivor);
  if (keep_ranks) seat_each_at([](const Candidate& c) { return c.rank; });
  const auto is_survivor = [&](int index) { return candidates[index].rank >= 0; };
  if (is_whole && std::ranges::none_of(waiting, is_survivor)) {
    // A spare that has built its model goes before one that only prefers the same rank.
    seat_each_at(
        [](const Candidate& c) { return c.model_coords ? c.initial_rank.value_or(-1) : -1; });
    seat_each_at([](const Candidate& c) { return c.initial_rank.value_or(-1); });
  }

  std::map<ModelCoords, std::deque<int>> by_place;
  std::deque<int> flexible;
  for (const int index : waiting) {
    const std::optional<ModelCoords>& model_coords = candidates[index].model_coords;
    (model_coords ? by_place[*model_coords] : flexible).push_back(index);
  }
  for (Rank rank = 0; rank < mesh.world(); ++rank) {
    if (seated[rank] != nobody) continue;
    std::deque<int>& placed = by_place[model_coords_of(mesh, rank)];
    std::deque<int>& queue = placed.empty() ? flexible : placed;
    if (queue.empty()) return {};
    seated[rank] = queue.front();
    queue.pop_front();
  }
  return seated;
}

/// Mends a seating whose tensor-parallel groups span hosts, since those talk the most. It leaves
/// alone a group that has been so before, and in a whole job moves nobody to another's rank.
class TensorGroups {
 public:
  TensorGroups(const Mesh& mesh, int last_world, bool is_whole,
               std::span<const Candidate> candidates, std::vector<int>& seated)
      : mesh_(mesh),
        is_whole_(is_whole),
        candidates_(candidates),
        seated_(seated),
        rank_of_(candidates.size(), nobody),
        is_movable_(candidates.size(), true) {
    const auto last = fits(mesh.shape(), last_world) ? std::optional(Mesh(last_world, mesh.shape()))
                                                     : std::nullopt;
    for (std::vector<Rank>& group : mesh.groups("tp")) {
      const bool needs_mending = spans_hosts(group) && !(last && was_together(group, *last));
      for (const Rank rank : group) {
        rank_of_[seated[rank]] = rank;
        is_movable_[seated[rank]] = needs_mending && !is_whole;
      }
      if (needs_mending) split_.push_back(std::move(group));
    }
  }

  void mend() {
    if (split_.empty()) return;
    for (int i = 0; i < std::ssize(candidates_); ++i) on_host_[candidates_[i].host].push_back(i);
    for (const std::vector<Rank>& group : split_) {
      if (std::ranges::any_of(group, [&](Rank rank) { return staff(group, at(rank).host); }))
        continue;
      static_cast<void>(std::ranges::any_of(
          on_host_, [&](const auto& host) { return staff(group, host.first); }));
    }
  }

 private:
  const Candidate& at(Rank rank) const { return candidates_[seated_[rank]]; }

  bool spans_hosts(const std::vector<Rank>& group) const {
    return std::ranges::any_of(group,
                               [&](Rank rank) { return at(rank).host != at(group[0]).host; });
  }

  bool was_together(const std::vector<Rank>& group, const Mesh& last) const {
    const auto former_group = [&](Rank rank) {
      const Coordinates model_coords = last.coordinates(at(rank).rank);
      return std::tuple(model_coords.dp, model_coords.cp, model_coords.pp);
    };
    return std::ranges::all_of(group, [&](Rank rank) {
      return at(rank).rank >= 0 && former_group(rank) == former_group(group[0]);
    });
  }

  bool suits(const Candidate& candidate, Rank rank) const {
    return !candidate.model_coords || (*candidate.model_coords == model_coords_of(mesh_, rank) &&
                                       (!is_whole_ || candidate.initial_rank == rank));
  }

  /// Fills all of the group from that host, or changes nothing.
  bool staff(const std::vector<Rank>& group, std::string_view host) {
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
      const int displaced = std::exchange(seated_[rank], newcomer);
      rank_of_[displaced] = std::exchange(rank_of_[newcomer], rank);
      if (rank_of_[displaced] != nobody) seated_[rank_of_[displaced]] = displaced;
    }
    for (const Rank rank : group) is_movable_[seated_[rank]] = false;
    return true;
  }

  const Mesh& mesh_;
  const bool is_whole_;
  const std::span<const Candidate> candidates_;
  std::vector<int>& seated_;
  std::vector<Rank> rank_of_;
  std::vector<bool> is_movable_;
  std::vector<std::vector<Rank>> split_;
  std::map<std::string_view, std::vector<int>> on_host_;
};

/// No world can be larger than its scarcest stage and tensor slice allow.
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
  const std::int64_t scarcest = *std::min_element(available.begin(), available.end()) + flexible;
  return static_cast<int>(std::min(std::ssize(candidates), scarcest * std::ssize(available)));
}

}  // namespace

std::vector<int> stable_id(const MeshShape& shape, int last_world,
                           std::span<const Candidate> candidates, int least, int most,
                           int full_size) {
  const std::vector<int> order = by_preference(shape, last_world, candidates);
  for (int world = std::min(most, upper_bound(shape, candidates)); world >= least; --world) {
    if (!fits(shape, world)) continue;
    const Mesh mesh(world, shape);
    std::vector<int> seated =
        fill(mesh, world >= full_size, world == last_world, candidates, order);
    // A spare that could take any place may have taken one that another is bound to.
    if (seated.empty()) seated = fill(mesh, false, world == last_world, candidates, order);
    if (seated.empty()) continue;
    if (shape.tp > 1) TensorGroups(mesh, last_world, world >= full_size, candidates, seated).mend();
    return seated;
  }
  return {};
}

}  // namespace regroup::protocol
