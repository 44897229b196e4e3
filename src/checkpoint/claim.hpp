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
/// The latest record of a RecordLog says which job holds the folder, and that job keeps appending
/// records to renew its claim. A claim lapses when an observer has seen no renewal for three leases
/// on its own clock, so the clocks of two hosts are never compared.
///
/// Each Claim has a thread, "regroup-claim", for the renewals. All functions but keep() and probe()
/// block on the file system, on the caller's thread.
class Claim {
 public:
  static constexpr Duration lease = std::chrono::seconds(1);
  static constexpr Duration lapse = 3 * lease;

  /// `job` is a number that all members of the job share. `on_loss` runs once, on the claim's
  /// thread, if another job takes the folder from this one.
  Claim(const std::filesystem::path& root, std::int64_t job, std::function<void()> on_loss);
  ~Claim();

  /// The job that has held the folder last, or 0 if none has. Throws std::system_error.
  static std::int64_t last_job(const std::filesystem::path& root);

  /// Takes the folder, unless this job holds it already. Waits up to three leases for another job's
  /// claim to lapse. If that job is alive, returns a description of its process. Throws
  /// std::system_error.
  std::optional<std::string> acquire();

  /// Makes this member renew the job's claim in the background, or stop if `turn` is empty. Members
  /// with a later turn wait longer, and so renew only if the earlier ones have not. The renewals
  /// record `generation`.
  void keep(std::optional<int> turn, Generation generation);

  /// Marks the folder as free, so that the next job need not wait for the claim to lapse.
  void release();

  /// Whether another job holds the folder.
  bool is_lost() const;

  /// Whether some member is renewing this job's claim. Blocks until it sees a renewal, or the claim
  /// lapses.
  bool is_kept() const;

  /// Whether some member renews this job's claim in a generation after `generation`. Blocks until
  /// it sees such a renewal, or the claim lapses, or `timeout` has passed.
  bool is_kept_after(Generation generation, Duration timeout) const;

  /// The path of a file that `member` writes beside the records, to test whether all members see
  /// the same folder.
  std::filesystem::path probe(MemberId member) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace regroup::checkpoint
