#include "src/mesh/group_rule.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "src/base/check.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

// The low four bits of an index say which axes of a grid the rule spans, and the fifth says which
// grid. The pp axis is in both grids; a rule of pp alone counts as dense.
constexpr int world_index = 0;
constexpr int all_axes = 15;
constexpr int expert_flag = 16;
constexpr int embedding = 32;
constexpr int position_embedding = 33;
static_assert(position_embedding < GroupRule::index_limit);

struct GridAxis {
  std::string_view name;
  Axis axis;
  int Coordinates::*field;
};

using Grid = std::array<GridAxis, 4>;

// In the order in which Megatron spells them.
constexpr Grid dense_grid = {{
    {"tp", Axis::tp, &Coordinates::tp},
    {"dp", Axis::dp, &Coordinates::dp},
    {"cp", Axis::cp, &Coordinates::cp},
    {"pp", Axis::pp, &Coordinates::pp},
}};
constexpr Grid expert_grid = {{
    {"expert_tp", Axis::expert_tp, &Coordinates::expert_tp},
    {"ep", Axis::ep, &Coordinates::ep},
    {"expert_dp", Axis::expert_dp, &Coordinates::expert_dp},
    {"pp", Axis::pp, &Coordinates::pp},
}};

template <class Visit>
void for_each_axis(int index, Visit visit) {
  const Grid& grid = (index & expert_flag) != 0 ? expert_grid : dense_grid;
  for (std::size_t i = 0; i < grid.size(); ++i) {
    if ((index >> i & 1) != 0) visit(grid[i]);
  }
}

/// A bit for each axis of `grid` that `words` name. 0 unless all words are distinct axes of `grid`.
int axis_bits(const Grid& grid, const std::vector<std::string>& words) {
  int bits = 0;
  for (const std::string& word : words) {
    const auto* axis = std::ranges::find(grid, word, &GridAxis::name);
    const int bit = 1 << (axis - grid.begin());
    if (axis == grid.end() || (bits & bit) != 0) return 0;
    bits |= bit;
  }
  return bits;
}

std::vector<Rank> embedding_members(const MeshShape& shape, bool with_last_stage, Rank rank,
                                    int stage, int stride) {
  std::vector<Rank> members;
  for (const int holder : {0, shape.split_rank.value_or(0), with_last_stage ? shape.pp - 1 : 0}) {
    const Rank member = rank + (holder - stage) * stride;
    if (members.empty() || member > members.back()) members.push_back(member);
  }
  if (std::find(members.begin(), members.end(), rank) == members.end()) members.clear();
  return members;
}

}  // namespace

std::vector<std::string> axis_words(std::string_view text) {
  constexpr std::string_view separators = "-, \t\r\n";
  std::vector<std::string> words;
  for (std::size_t begin = text.find_first_not_of(separators); begin != std::string_view::npos;) {
    const std::size_t end = text.find_first_of(separators, begin);
    words.push_back(to_lower(text.substr(begin, end - begin)));
    begin = text.find_first_not_of(separators, end);
  }
  return words;
}

std::string join_axes(const std::vector<std::string>& words) {
  return fmt::format("{}", fmt::join(words, "-"));
}

GroupRule GroupRule::parse(std::string_view name) {
  const std::vector<std::string> words = axis_words(name);
  if (words.size() == 1) {
    if (words[0] == "world") return GroupRule(world_index);
    if (words[0] == "embedding") return GroupRule(embedding);
    if (words[0] == "position_embedding") return GroupRule(position_embedding);
  }
  const int dense = axis_bits(dense_grid, words);
  const int expert = axis_bits(expert_grid, words);
  if (dense == all_axes || expert == all_axes) return GroupRule(world_index);
  if (dense != 0) return GroupRule(dense);
  if (expert != 0) return GroupRule(expert_flag | expert);
  throw UsageError(fmt::format(
      "there is no group {}; a name is world, embedding, position_embedding, some of tp-dp-cp-pp, "
      "or some of expert_tp-ep-expert_dp-pp",
      quote(name)));
}

std::string GroupRule::name() const {
  if (index_ == world_index) return "world";
  if (index_ == embedding) return "embedding";
  if (index_ == position_embedding) return "position_embedding";
  std::vector<std::string> words;
  for_each_axis(index_, [&](const GridAxis& axis) { words.emplace_back(axis.name); });
  return join_axes(words);
}

bool GroupRule::spans(Axis axis) const noexcept {
  if (index_ == world_index) return true;
  if (index_ >= embedding) return false;
  bool found = false;
  for_each_axis(index_, [&](const GridAxis& spanned) { found |= spanned.axis == axis; });
  return found;
}

std::vector<Rank> GroupRule::members(const Mesh& mesh, Rank rank) const {
  const Coordinates at = mesh.coordinates(rank);
  if (index_ == world_index) {
    std::vector<Rank> members(mesh.world());
    std::iota(members.begin(), members.end(), 0);
    return members;
  }
  if (index_ >= embedding) {
    return embedding_members(mesh.shape(), index_ == embedding, rank, at.pp, mesh.strides_.pp);
  }

  struct Extent {
    int stride = 0;
    int size = 1;
  };
  std::array<Extent, 4> extents;
  auto* extent = extents.data();
  Rank first = rank;
  std::size_t count = 1;
  for_each_axis(index_, [&](const GridAxis& axis) {
    *extent = {mesh.strides_.*axis.field, mesh.sizes_.*axis.field};
    first -= at.*axis.field * extent->stride;
    count *= extent->size;
    ++extent;
  });
  std::sort(extents.begin(), extents.end(), [](Extent a, Extent b) { return a.stride < b.stride; });

  // Take the axes from the smallest stride up. Each repeats the ranks listed so far, shifted by its
  // stride.
  std::vector<Rank> members(count, first);
  std::size_t period = 1;
  for (const auto [stride, size] : extents) {
    for (std::size_t i = period; i < period * size; ++i) members[i] = members[i - period] + stride;
    period *= size;
  }
  return members;
}

}  // namespace regroup
