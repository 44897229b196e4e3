#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/mesh.hpp"

namespace regroup {

enum class Axis : std::uint8_t { tp, cp, dp, pp, expert_tp, ep, expert_dp };

/// A rule that picks a group out of any mesh: the world, the ranks along some axes of one grid, or
/// an embedding group. It is a plain value, which any thread may read.
class GroupRule {
 public:
  /// Every rule's index is below this.
  static constexpr int index_limit = 64;

  /// The world.
  GroupRule() = default;

  /// Accepts axes in any order, case and spacing. All four axes of a grid mean the world. Throws
  /// UsageError, listing the valid names.
  static GroupRule parse(std::string_view name);

  /// The group's index, which depends on the rule and not on its spelling. The world's is 0.
  int index() const noexcept { return index_; }

  /// Megatron's spelling, where it has one. parse() reads it back.
  std::string name() const;

  /// Whether the group's ranks run over all of `axis`. The world spans every axis of both grids, an
  /// embedding group none.
  bool spans(Axis axis) const noexcept;

  /// The ranks of the group that holds `rank`, ascending; empty if no group of this rule does. It
  /// takes time linear in the group's size.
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
