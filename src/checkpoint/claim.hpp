#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "regroup/types.hpp"

namespace regroup::checkpoint {

/// Keeps a second job out of a checkpoint folder.
///
/// The latest record of a RecordLog says which job has the folder. That job renews it, and it
/// lapses when an observer has seen no renewal for three leases, so that no two clocks are ever
/// compared.
class Claim {
 public:
  static constexpr Duration lease = std::chrono::seconds(1);
  static constexpr Duration lapse = 3 * lease;

  /// `job` is the same on all of its members. `on_loss` runs on the claim's thread, if another job
  /// takes the folder from this one.
  Claim(const std::filesystem::path& root, std::int64_t job, std::function<void()> on_loss);
  ~Claim();

  /// Takes the folder, unless this job has it. It waits up to three leases, and then says who has
  /// the folder if that job is alive. Throws std::system_error.
  std::optional<std::string> acquire();

  /// From now on this member renews the job's claim, unless one with an earlier turn has. It stops
  /// with no turn. The work is on a thread of its own, so a file system that hangs holds nobody up.
  void keep(std::optional<int> turn, Generation generation);

  /// The job is over, so the next need not wait.
  void release();

  /// Whether another job has the folder.
  bool is_lost() const;

  /// Whether others renew this job's claim. It watches until they do, or the claim lapses.
  bool is_kept() const;

  /// Whether others renew this job's claim in a later generation. It watches until they do, or the
  /// renewals end, or `patience` is over.
  bool is_kept_after(Generation generation, Duration patience) const;

  /// A file of that member's beside the records, for finding out whether all see the same folder.
  std::filesystem::path probe(MemberId member) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace regroup::checkpoint
