#pragma once

#include <filesystem>
#include <vector>

#include "src/checkpoint/names.hpp"

namespace regroup::checkpoint {

/// What the names at the top of a checkpoint folder said, when it was listed.
struct Catalog {
  explicit Catalog(const std::filesystem::path& root);

  bool is_revoked(const Id& id) const;

  std::vector<Id> folders;  ///< Best first; revoked and empty ones too.
  std::vector<Revocation> revocations;
};

/// Removes what ranks below the best `keep` checkpoints that are sound and not revoked, and what
/// dead writers left long ago. Any number of processes may do so at once: each removes a checkpoint
/// only after it has seen `keep` better ones, so nobody removes the best `keep`.
void prune(const std::filesystem::path& root, int keep);

}  // namespace regroup::checkpoint
