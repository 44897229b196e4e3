#pragma once

#include <mutex>

#include "recovery/protocol/view.hpp"
#include "regroup/group.hpp"
#include "src/checkpoint/store.hpp"

namespace regroup {

/// Gives each rank's part of a checkpoint to a second rank, on another host if there is one, for
/// stores that the ranks do not share. copy() runs on a writer's thread while the job trains. The
/// other functions are for the job's thread.
class PartCopier {
 public:
  /// `group` has all ranks, and no other use.
  explicit PartCopier(Group group) : group_(std::move(group)) {}

  /// Chooses the peers for the next copy(). Every rank must then call that.
  void prepare(const protocol::View& view, MemberId member);

  /// Sends this member's files of `id` to their second holder, and stores those that it is the
  /// second holder of. Returns whether every rank has, and `is_written` on every rank. Unless it
  /// was prepared, it just returns `is_written`.
  bool copy(const checkpoint::Store& store, const checkpoint::Id& id, bool is_written) noexcept;

  /// Call it once operations fail, before the group moves to the next generation. A copy() that is
  /// under way or yet to come then starts no more operations.
  void cancel();

 private:
  struct Route {
    MemberId member = MemberId::none;
    Rank to = 0;
    std::vector<Rank> from;
  };

  bool exchange(const Route& route, const checkpoint::Store& store, const checkpoint::Id& id);
  void run(const std::function<void(Batch&)>& fill);

  const Group group_;
  std::mutex mutex_;  ///< Guards `route_`, and is held during each operation.
  std::optional<Route> route_;
};

}  // namespace regroup
