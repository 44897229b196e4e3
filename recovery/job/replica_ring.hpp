#pragma once

#include <array>
#include <string>
#include <vector>

#include "recovery/job/judgement.hpp"
#include "regroup/group.hpp"
#include "regroup/mesh.hpp"

namespace regroup {

/// A rank of two that disagreed has stood aside, so that a spare can compute its share.
struct Dispute {
  std::int64_t step = 0;  ///< 0 if there is none.
  // Of the member that has stood aside:
  Runs runs;
  std::int64_t first_unaudited = 0;
  MemberId member = MemberId::none;  ///< None if it has a rank after all.
  Rank rank = -1;
  bool has_alarmed = false;  ///< Only its values were not finite. Otherwise an audit has differed.
  bool is_newcomer = false;
  std::array<char, 6> padding{};
};

/// What one rank tells all others about a run of a step. It travels as bytes.
struct RunReport {
  Runs runs;
  std::uint64_t platform = 0;
  /// The first step that the rank has committed since its last clean audit, or 0.
  std::int64_t first_unaudited = 0;
  std::int64_t bad_begin = 0;  ///< Bad microbatches that the other ranks may not know of.
  std::int64_t bad_end = 0;
  Dispute dispute;

  bool alarms = false;
  bool skips = false;
  bool is_programs_call = false;  ///< The alarm or the skip is not an optimizer's.
  bool is_non_finite = false;     ///< A value that the rank has computed by itself is not finite.
  bool lacks_digests = false;
  // What the rank remembers, and a newcomer learns here. See Verdicts.
  bool is_proven = false;
  bool are_passes_like = false;
  bool has_told = false;
  bool has_evicted_newcomer = false;
  bool is_newcomer = false;
  std::array<char, 6> padding{};
};

using RunReports = std::vector<RunReport>;  ///< By rank.

/// The lowest rank that has `flag` set, or -1.
Rank first_with(const std::vector<RunReport>& all, bool RunReport::*flag);
inline bool any_has(const std::vector<RunReport>& all, bool RunReport::*flag) {
  return first_with(all, flag) >= 0;
}
bool have_one_platform(const std::vector<RunReport>& all);

/// The ranks of one generation, as a ring of replicas that can compute each other's shares. With
/// experts, a rank's gradients depend on other ranks' shares, so all ranks are one replica.
class ReplicaRing {
 public:
  /// `world` has all ranks of `mesh`.
  ReplicaRing(Mesh mesh, Group world) : mesh_(std::move(mesh)), world_(std::move(world)) {}

  int size() const noexcept { return mesh_.shape().ep > 1 ? 1 : mesh_.dp(); }
  int replica_of(Rank rank) const { return mesh_.coordinates(rank).dp % size(); }
  std::vector<Rank> ranks_of(int replica) const;
  /// As in "rank 3" or "ranks 2, 3".
  std::string name_of(int replica) const;
  /// The rank that has this rank's place in the replica `shift` places on.
  Rank neighbour(int shift) const;

  /// Joins the digests of each replica's ranks.
  std::vector<Runs> runs_of(const std::vector<RunReport>& ranks) const;

  // Collectives of the world.

  std::vector<RunReport> gather(const RunReport& own) const;
  /// Returns the `bytes` of neighbour(shift).
  std::string exchange(std::string_view bytes, int shift) const;

  /// The rank at which a wrong value has entered `replica`, or -1 if that is not certain. `again`
  /// and `third` are this rank's ExchangeLog of those runs.
  Rank first_wrong(int replica, const Exchanges& again, const Exchanges& third) const;

 private:
  Mesh mesh_;
  Group world_;
};

}  // namespace regroup
