#include "regroup/mesh.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "src/base/check.hpp"
#include "src/base/units.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup {
namespace {

using Order = std::vector<std::string>;

/// What a word of the order stands for in each grid; null where that grid has no such axis.
struct OrderAxis {
  std::string_view word;
  int Coordinates::*dense;
  int Coordinates::*expert;
};

constexpr std::array<OrderAxis, 5> order_axes = {{
    {"tp", &Coordinates::tp, &Coordinates::expert_tp},
    {"cp", &Coordinates::cp, nullptr},
    {"ep", nullptr, &Coordinates::ep},
    {"dp", &Coordinates::dp, &Coordinates::expert_dp},
    {"pp", &Coordinates::pp, &Coordinates::pp},
}};

const OrderAxis* find_axis(std::string_view word) {
  const auto* axis = std::ranges::find(order_axes, word, &OrderAxis::word);
  return axis == order_axes.end() ? nullptr : axis;
}

bool contains(const Order& order, std::string_view word) {
  return std::find(order.begin(), order.end(), word) != order.end();
}

void check_size(std::string_view name, int size) {
  require(size >= 1 && size <= max_ranks, "{} must be from 1 to {}, not {}", name, max_ranks, size);
}

void check_shape(const MeshShape& shape) {
  check_size("tp", shape.tp);
  check_size("cp", shape.cp);
  check_size("ep", shape.ep);
  check_size("pp", shape.pp);
  check_size("virtual_stages", shape.virtual_stages);
  require(shape.virtual_stages == 1 || shape.pp > 1, "{} virtual stages need pp > 1",
          shape.virtual_stages);
  const int split = shape.split_rank.value_or(0);
  require(split >= 0 && split < shape.pp,
          "split rank {} is not a stage: with pp={} they are 0 to {}", split, shape.pp,
          shape.pp - 1);
}

/// The number of ranks in one copy of the model. `middle` is cp for the dense grid, and ep for the
/// expert grid.
std::int64_t ranks_per_copy(const MeshShape& shape, int middle) {
  return std::int64_t{shape.tp} * middle * shape.pp;
}

void check_divides(int world, const MeshShape& shape, std::string_view name, int middle) {
  const std::int64_t copy = ranks_per_copy(shape, middle);
  require(world % copy == 0,
          "a world of {} is not divisible by tp * {} * pp = {} * {} * {} = {}: {} left over", world,
          name, shape.tp, middle, shape.pp, copy, world % copy);
}

Order read_order(std::string_view text) {
  Order order = axis_words(text);
  for (auto word = order.begin(); word != order.end(); ++word) {
    require(find_axis(*word) != nullptr,
            "order {} has an unknown axis {}; the axes are tp, cp, ep, dp and pp", quote(text),
            quote(*word));
    require(std::find(order.begin(), word, *word) == word, "order {} names {} twice", quote(text),
            *word);
  }
  return order;
}

void check_complete(const Order& order, const Coordinates& sizes) {
  for (const OrderAxis& axis : order_axes) {
    const int size = std::max(axis.dense != nullptr ? sizes.*axis.dense : 1,
                              axis.expert != nullptr ? sizes.*axis.expert : 1);
    require(size == 1 || contains(order, axis.word), "order \"{}\" leaves out {}, whose size is {}",
            join_axes(order), axis.word, size);
  }
}

/// The stride of each axis of one grid. Axes of the other grid get 1.
Coordinates lay_out(const Order& order, const Coordinates& sizes,
                    int Coordinates::*OrderAxis::*grid) {
  Coordinates strides{1, 1, 1, 1, 1, 1, 1};
  int stride = 1;
  for (const std::string& word : order) {
    if (const auto axis = find_axis(word)->*grid) {
      strides.*axis = stride;
      stride *= sizes.*axis;
    }
  }
  return strides;
}

bool holds_chunk(const MeshShape& shape, std::optional<int> chunk, int wanted) {
  if (!chunk) return true;
  require(*chunk >= 0 && *chunk < shape.virtual_stages,
          "there is no chunk {}: the virtual stages are 0 to {}", *chunk, shape.virtual_stages - 1);
  return *chunk == wanted;
}

}  // namespace

Mesh::Mesh(int world, MeshShape shape) : world_(world), shape_(std::move(shape)) {
  check_size("the world size", world_);
  check_shape(shape_);
  const Order order = read_order(shape_.order);
  shape_.order = join_axes(order);
  check_divides(world_, shape_, "cp", shape_.cp);
  check_divides(world_, shape_, "ep", shape_.ep);
  sizes_ = {shape_.tp, shape_.cp, dp(), shape_.pp, shape_.tp, shape_.ep, expert_dp()};
  check_complete(order, sizes_);

  const Coordinates dense = lay_out(order, sizes_, &OrderAxis::dense);
  const Coordinates expert = lay_out(order, sizes_, &OrderAxis::expert);
  require(
      shape_.pp == 1 || dense.pp == expert.pp,
      "order \"{}\" puts pipeline stages {} ranks apart in the dense grid (cp={}) but {} in the "
      "expert grid (ep={}); put pp last",
      shape_.order, dense.pp, shape_.cp, expert.pp, shape_.ep);
  strides_ = {dense.tp,         dense.cp,  dense.dp,        dense.pp,
              expert.expert_tp, expert.ep, expert.expert_dp};
}

Coordinates Mesh::coordinates(Rank rank) const {
  require(rank >= 0 && rank < world_, "there is no rank {} in a world of {}", rank, world_);
  const auto along = [&](int Coordinates::*axis) {
    return sizes_.*axis == 1 ? 0 : rank / strides_.*axis % sizes_.*axis;
  };
  return {along(&Coordinates::tp),       along(&Coordinates::cp),        along(&Coordinates::dp),
          along(&Coordinates::pp),       along(&Coordinates::expert_tp), along(&Coordinates::ep),
          along(&Coordinates::expert_dp)};
}

std::vector<std::string> Mesh::group_names() {
  return {"tp",
          "cp",
          "dp",
          "pp",
          "dp-cp",
          "tp-cp",
          "tp-dp",
          "tp-dp-cp",
          "tp-pp",
          "embedding",
          "position_embedding",
          "ep",
          "expert_tp",
          "expert_dp",
          "expert_tp-ep",
          "expert_tp-ep-pp"};
}

std::vector<std::vector<Rank>> Mesh::groups(std::string_view name) const {
  const GroupRule rule = GroupRule::parse(name);
  std::vector<std::vector<Rank>> groups;
  std::vector<bool> placed(world_);
  for (Rank rank = 0; rank < world_; ++rank) {
    if (placed[rank]) continue;
    std::vector<Rank> members = rule.members(*this, rank);
    for (const Rank member : members) placed[member] = true;
    if (!members.empty()) groups.push_back(std::move(members));
  }
  return groups;
}

std::vector<Rank> Mesh::group_of(std::string_view name, Rank rank) const {
  return GroupRule::parse(name).members(*this, rank);
}

Rank Mesh::previous_stage(Rank rank) const {
  return rank + (is_first_stage(rank) ? shape_.pp - 1 : -1) * strides_.pp;
}

Rank Mesh::next_stage(Rank rank) const {
  return rank + (is_last_stage(rank) ? 1 - shape_.pp : 1) * strides_.pp;
}

bool Mesh::is_first_stage(Rank rank, std::optional<int> chunk) const {
  const int stage = coordinates(rank).pp;
  return holds_chunk(shape_, chunk, 0) && stage == 0;
}

bool Mesh::is_last_stage(Rank rank, std::optional<int> chunk) const {
  const int stage = coordinates(rank).pp;
  return holds_chunk(shape_, chunk, shape_.virtual_stages - 1) && stage == shape_.pp - 1;
}

Seeds Mesh::seeds(std::int64_t seed, Rank rank, bool vary_by_dp) const {
  require(seed >= 1 && seed <= std::int64_t{1} << 62, "a seed must be from 1 to 2^62, not {}",
          seed);
  const Coordinates at = coordinates(rank);
  const std::int64_t base = seed + 100 * at.pp + (vary_by_dp ? 10 * at.dp : 0);
  return {base, base + 2718 + at.tp, base + 1024 + 100 * at.ep + at.expert_tp};
}

bool fits(const MeshShape& shape, int world) {
  const std::int64_t dense = ranks_per_copy(shape, shape.cp);
  const std::int64_t expert = ranks_per_copy(shape, shape.ep);
  if (world < 1 || world > max_ranks || world % dense != 0 || world % expert != 0) return false;
  // The grids' pipeline strides need no check: dp scales both alike, so if they agree for one world
  // they agree for all. What remains is that an order without dp allows only dp = 1.
  return (world == dense && world == expert) || contains(axis_words(shape.order), "dp");
}

std::string to_string(const MeshShape& shape) {
  std::string text;
  const auto add = [&](std::string_view name, const auto& value, const auto& usual) {
    if (value != usual) text += fmt::format("{}{}={}", text.empty() ? "" : " ", name, value);
  };
  add("tp", shape.tp, 1);
  add("cp", shape.cp, 1);
  add("ep", shape.ep, 1);
  add("pp", shape.pp, 1);
  add("order", join_axes(axis_words(shape.order)), MeshShape{}.order);
  add("virtual_stages", shape.virtual_stages, 1);
  add("split_rank", shape.split_rank.value_or(-1), -1);
  return text.empty() ? "dp only" : text;
}

}  // namespace regroup
