#include "protocol/seating.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>

#include "mesh/group_rule.hpp"

namespace regroup::protocol {
namespace {

constexpr int nobody = -1;

/// Candidates, best first: by how whole their model copy is, then by rank.
std::vector<int> by_preference(const MeshShape& shape, int last_world,
                               std::span<const Candidate> candidates) {
  std::vector<int> copy_of(candidates.size(), nobody);
  std::vector<int> survivors(last_world);
  const std::optional<Mesh> last =
      fits(shape, last_world) ? std::optional(Mesh(last_world, shape)) : std::nullopt;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (candidates[i].rank < 0) continue;
    copy_of[i] = last ? last->coordinates(candidates[i].rank).dp : 0;
    ++survivors[copy_of[i]];
  }
  const auto key = [&](int i) {
    return std::pair(copy_of[i] == nobody ? 0 : -survivors[copy_of[i]], candidates[i].rank);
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
      if (candidate.place && *candidate.place != place_of(mesh, rank)) return false;
      seated[rank] = index;
      return true;
    });
  };
  // Members that hold state go first, so that no spare takes the rank of one.
  const auto home_of_survivor = [](const Candidate& c) {
    return c.rank >= 0 ? c.home.value_or(-1) : -1;
  };
  if (is_whole) seat_each_at(home_of_survivor);
  if (keep_ranks) seat_each_at([](const Candidate& c) { return c.rank; });
  const auto is_survivor = [&](int index) { return candidates[index].rank >= 0; };
  if (is_whole && std::ranges::none_of(waiting, is_survivor)) {
    // A spare that has built its model goes before one that only prefers the same rank.
    seat_each_at([](const Candidate& c) { return c.place ? c.home.value_or(-1) : -1; });
    seat_each_at([](const Candidate& c) { return c.home.value_or(-1); });
  }

  std::map<Place, std::deque<int>> by_place;
  std::deque<int> flexible;
  for (const int index : waiting) {
    const std::optional<Place>& place = candidates[index].place;
    (place ? by_place[*place] : flexible).push_back(index);
  }
  for (Rank rank = 0; rank < mesh.world(); ++rank) {
    if (seated[rank] != nobody) continue;
    std::deque<int>& placed = by_place[place_of(mesh, rank)];
    std::deque<int>& queue = placed.empty() ? flexible : placed;
    if (queue.empty()) return {};
    seated[rank] = queue.front();
    queue.pop_front();
  }
  return seated;
}

/// No world can be larger than its scarcest stage and tensor slice allow.
int upper_bound(const MeshShape& shape, std::span<const Candidate> candidates) {
  std::vector<int> available(static_cast<std::size_t>(shape.tp) * shape.pp);
  std::int64_t flexible = 0;
  for (const auto& [place, rank, home] : candidates) {
    if (!place) {
      ++flexible;
    } else if (place->tp < shape.tp && place->pp < shape.pp) {
      ++available[place->pp * shape.tp + place->tp];
    }
  }
  const std::int64_t scarcest = *std::min_element(available.begin(), available.end()) + flexible;
  return static_cast<int>(std::min(std::ssize(candidates), scarcest * std::ssize(available)));
}

}  // namespace

std::vector<int> seat(const MeshShape& shape, int last_world, std::span<const Candidate> candidates,
                      int least, int most, int full_size) {
  const std::vector<int> order = by_preference(shape, last_world, candidates);
  for (int world = std::min(most, upper_bound(shape, candidates)); world >= least; --world) {
    if (!fits(shape, world)) continue;
    const Mesh mesh(world, shape);
    std::vector<int> seated =
        fill(mesh, world >= full_size, world == last_world, candidates, order);
    // A spare that could take any place may have taken one that another is bound to.
    if (seated.empty()) seated = fill(mesh, false, world == last_world, candidates, order);
    if (!seated.empty()) return seated;
  }
  return {};
}

}  // namespace regroup::protocol
