#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/mesh.hpp"

namespace regroup {

enum class Axis : std::uint8_t { tp, cp, dp, pp, expert_tp, ep, expert_dp };

/// Picks a group out of any mesh: the world, a set of one grid's axes, or an embedding group. A
/// value, which any thread may read.
class GroupRule {
 public:
  /// Every rule's index is below this.
  static constexpr int index_limit = 64;

  /// The world.
  GroupRule() = default;

  /// Takes axes in any order, case and spacing; all of a grid's axes are the world. Throws
  /// UsageError, listing the names that there are.
  static GroupRule parse(std::string_view name);

  /// Depends on the rule alone, not on its spelling. The world is 0.
  int index() const noexcept { return index_; }

  /// Megatron's spelling, where it has one. parse() reads it back.
  std::string name() const;

  /// Whether the group's ranks run over all of `axis`. The world spans every axis of both grids, an
  /// embedding group none.
  bool spans(Axis axis) const noexcept;

  /// The group that holds `rank`, ascending, in time linear in its size. Empty if none does.
  std::vector<Rank> members(const Mesh& mesh, Rank rank) const;

 private:
  explicit GroupRule(int index) noexcept : index_(index) {}

  int index_ = 0;
};

/// Splits an axis order or a group's name into lower-case words, at dashes, commas and spaces.
std::vector<std::string> axis_words(std::string_view text);

/// Joins `words` with dashes.
std::string join_axes(const std::vector<std::string>& words);

/// Whether Mesh(world, shape) would be valid, given a shape that is valid for some world.
bool fits(const MeshShape& shape, int world);

/// As in "tp=2 pp=2", with only what differs from the defaults; "dp only" if nothing does.
std::string to_string(const MeshShape& shape);

}  // namespace regroup
