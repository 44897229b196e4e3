#pragma once

#include <filesystem>
#include <vector>

#include "src/checkpoint/names.hpp"
#include "src/checkpoint/storage.hpp"

namespace regroup::checkpoint {

/// One listing of a checkpoint folder: the checkpoints and revocations that its names stand for.
struct Catalog {
  Catalog(Storage& storage, const std::filesystem::path& root);

  bool is_revoked(const Id& id) const;

  std::vector<Id> folders;  ///< Best first. Includes revoked and empty checkpoints.
  std::vector<Revocation> revocations;
};

/// Removes whatever ranks below the best `keep` checkpoints that are sound and not revoked, and
/// what dead writers left long ago. Any number of processes may prune at once. Each removes a
/// checkpoint only after it has seen `keep` better ones, so none removes one of the best `keep`.
///
/// With `is_partial` the folder has only some parts of each checkpoint, and one is sound if it has
/// been finalized.
void prune(Storage& storage, const std::filesystem::path& root, int keep, bool is_partial = false);

}  // namespace regroup::checkpoint
