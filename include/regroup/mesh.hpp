#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/types.hpp"

namespace regroup {

/// How a model is split. Data parallelism (dp) takes the ranks that remain, and is the only axis
/// whose size changes when the job is resized.
struct MeshShape {
  int tp = 1;  ///< Tensor parallelism.
  int cp = 1;  ///< Context parallelism.
  int ep = 1;  ///< Expert parallelism.
  int pp = 1;  ///< Pipeline parallelism.
  /// The first axis varies fastest. Axes of size 1 may be left out. Case and spacing do not matter.
  std::string order = "tp-cp-ep-dp-pp";
  /// Model chunks on each pipeline stage. More than one needs pp > 1, and changes no group.
  int virtual_stages = 1;
  /// The decoder's first stage in an encoder-decoder model. It joins both embedding groups.
  std::optional<int> split_rank = {};

  bool operator==(const MeshShape&) const = default;
};

/// Where a rank lies in the dense grid (tp, cp, dp, pp) and in the expert grid (expert_tp, ep,
/// expert_dp, pp).
struct Coordinates {
  int tp = 0;
  int cp = 0;
  int dp = 0;
  int pp = 0;
  int expert_tp = 0;
  int ep = 0;
  int expert_dp = 0;

  bool operator==(const Coordinates&) const = default;
};

/// The seeds that Megatron gives a rank's generators.
struct Seeds {
  std::int64_t base = 0;    ///< The same across tp.
  std::int64_t tensor = 0;  ///< For tensor-parallel regions.
  std::int64_t expert = 0;  ///< For expert-parallel regions.
};

/// A world of ranks laid out as Megatron does. A plain value, for any thread: it sends nothing and
/// does not follow a resize. Functions throw UsageError for an unknown rank, name or chunk.
class REGROUP_API Mesh {
 public:
  /// Throws UsageError, with the arithmetic, if `world` ranks do not fill `shape`.
  explicit Mesh(int world = 1, MeshShape shape = {});

  /// The shape as given, but with `order` in lower case and joined by dashes.
  const MeshShape& shape() const noexcept { return shape_; }
  int world() const noexcept { return world_; }
  int dp() const noexcept { return world_ / (shape_.tp * shape_.cp * shape_.pp); }
  int expert_dp() const noexcept { return world_ / (shape_.tp * shape_.ep * shape_.pp); }
  Rank first_rank() const noexcept { return 0; }
  Rank last_rank() const noexcept { return world_ - 1; }

  Coordinates coordinates(Rank rank) const;

  /// The names of Megatron's groups. "world", and any other set of one grid's axes such as "cp-pp",
  /// are valid names too.
  static std::vector<std::string> group_names();

  /// The ranks of every group of that name.
  std::vector<std::vector<Rank>> groups(std::string_view name) const;

  /// The ranks of the group of that name that holds `rank`. Empty if no group does, as for
  /// "embedding" on a middle stage.
  std::vector<Rank> group_of(std::string_view name, Rank rank) const;

  /// The world ranks before and after `rank` in its pipeline. The first and last stages wrap
  /// around.
  Rank previous_stage(Rank rank) const;
  Rank next_stage(Rank rank) const;

  /// Whether `rank` holds the start, or the end, of the model. With `chunk`, whether it holds that
  /// in this virtual stage.
  bool is_first_stage(Rank rank, std::optional<int> chunk = {}) const;
  bool is_last_stage(Rank rank, std::optional<int> chunk = {}) const;

  /// The seeds for `rank`, derived from `seed`, which is from 1 to 2^62. With `vary_by_dp` they
  /// depend on the dp coordinate, and so change when a resize gives a member another rank.
  Seeds seeds(std::int64_t seed, Rank rank, bool vary_by_dp = false) const;

 private:
  friend class GroupRule;

  int world_;
  MeshShape shape_;
  Coordinates sizes_;
  Coordinates strides_;  // How far apart in rank the neighbours along each axis are.
};

}  // namespace regroup
