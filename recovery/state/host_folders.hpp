#pragma once

#include "recovery/state/part_copier.hpp"
#include "recovery/state/parts.hpp"

namespace regroup {

/// Writes checkpoints when the checkpoint folder's path leads to another folder on each host. Each
/// part then goes into two of those. No folder shows whether a checkpoint is complete, so the
/// writers tell each other, and each finalizes the checkpoint in its own folder. For the job's
/// thread.
class HostFolders {
 public:
  /// `copies` is for the PartCopier, and `writing` is passed to Store::write().
  HostFolders(const checkpoint::Store& store, int keep, Group copies,
              std::function<void(const checkpoint::Id&)> writing);

  /// A collective of the world. Like submit_share(), but all ranks skip the checkpoint if one is
  /// still writing the last after `timeout`.
  void save(const StateHolder& holder, protocol::Position position, Duration timeout,
            const Group& world);

  /// See PartCopier::cancel().
  void interrupt() { copier_->cancel(); }
  bool drain(Duration timeout) { return writer_.drain(timeout); }

 private:
  /// The writer's thread shares it, and may outlive this object if the disk is stuck.
  const std::shared_ptr<PartCopier> copier_;
  checkpoint::BackgroundWriter writer_;
};

/// Store::finalize_partial(), whose failure is only logged.
void finalize_own_folder(const checkpoint::Store& store, const checkpoint::Id& id,
                         const std::string& mesh, int keep) noexcept;

}  // namespace regroup
