#pragma once

#include <functional>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "src/collective/nccl/device_group.hpp"

namespace regroup::collective {

/// Gives a new generation its communicators during the repair: those of the last generation if all
/// ranks have kept them, and otherwise new ones for all that the last steps used, built together.
/// Built on first use, they would come one after another, and each takes seconds.
///
/// Every participant of the repair makes one and calls its functions in the order below, from the
/// thread that runs the recovery. They throw as operations do. Ranks are roster indices.
class Reconnector {
 public:
  struct Context {
    std::shared_ptr<DeviceEngine> engine;
    std::shared_ptr<DeviceGroup> repair_group;
    int world = 0;
    bool has_same_ranks = false;  ///< As when DeviceEngine::keep() was called.
    /// The ranks of each group that this member has declared and is in, by its index.
    std::map<int, std::vector<Rank>> groups;
    std::function<std::shared_ptr<DeviceGroup>(int index)> group;
  };

  /// A collective, in which the participants learn what the others have used and kept. Throws
  /// Terminated if this member is new to the device, and has another NCCL than the job.
  explicit Reconnector(Context context);

  /// Whether both this member and `peer` can use NCCL.
  bool reaches(Rank peer) const { return own().is_usable && reports_.at(peer).is_usable; }

  /// An optional collective. Each participant exchanges a word with up to four others over NCCL,
  /// two near and two far. Returns, on all, the pairs for which that has failed. It is no fault.
  std::vector<std::pair<Rank, Rank>> find_broken_links();

  /// Starts to build the communicators, with one for each of `repair_peers` in the repair group.
  /// Those peers must name this member too.
  void start(std::span<const Rank> repair_peers);

  /// Waits until they are built, and until all operations on the device have run.
  void finish();

  /// Aborts the repair group's communicators on all participants together. Call it after a barrier
  /// that follows finish(). A donor may leave the job next, and if it then aborted those
  /// communicators alone, it could hang until its peers had aborted theirs.
  void discard_repair_group();

 private:
  /// What one participant tells the others.
  struct Report {
    bool is_usable = false;
    bool has_used_device = false;
    bool has_kept = false;
    int nccl_version = 0;
    std::vector<int> groups;  ///< In ascending order.
    std::vector<CommunicatorUse> uses;
  };

  const Report& own() const { return reports_.at(self_); }
  Report make_report() const;
  void check_versions();
  std::vector<CommunicatorKey> wanted() const;
  void run(std::string_view operation, const std::function<void()>& work) const;

  const Context context_;
  DeviceEngine& engine_ = *context_.engine;
  const Rank self_ = context_.repair_group->side_channel().rank();
  std::vector<Report> reports_;
  bool keeps_ = false;
  bool is_building_ = false;
};

}  // namespace regroup::collective
