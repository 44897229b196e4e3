#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "src/checkpoint/part.hpp"

namespace regroup::checkpoint {

/// A checkpoint is torn, altered, incomplete or of a later format. what() names the file or range.
class Damaged : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A later release wrote it. It is likely sound, so a job must not pass it over and then prune it.
class LaterFormat : public Damaged {
 public:
  using Damaged::Damaged;
};

/// Reads one complete checkpoint, from any number of threads. A failure that is not the
/// checkpoint's, such as a lack of permission or of descriptors, throws std::system_error.
class Reader {
 public:
  /// Reads the manifests, and checks that the files cover every array. Throws Damaged.
  explicit Reader(const std::filesystem::path& folder);
  ~Reader();

  const Id& id() const noexcept;
  const std::string& mesh() const noexcept;
  const std::vector<Array>& arrays() const noexcept;  ///< In the order of their keys.

  /// The names of the parts that can be read, and the size of their shards together.
  std::vector<std::string> parts() const;
  std::uint64_t bytes() const noexcept;

  /// Fills `values` from element `offset` of an array, verifying every block that it uses. Falls
  /// back on another copy of a bad block, and throws Damaged if there is none. Throws UsageError
  /// for a key, type or range that arrays() does not have.
  void read(const std::string& key, std::uint64_t offset, Buffer values) const;

  /// Reads every block of every copy. Throws Damaged if some range has no good copy; otherwise
  /// describes the damage that other copies make up for, if any.
  std::vector<std::string> verify() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// A job's checkpoint folder. Members share it with no lock and no leader, and any may die at any
/// instant. Functions throw std::system_error when the file system fails them.
class Store {
 public:
  explicit Store(std::filesystem::path root);

  const std::filesystem::path& root() const noexcept { return root_; }
  std::filesystem::path folder(const Id& id) const;

  /// Every checkpoint that is not revoked, whole or not, best first. None if `root` is missing.
  std::vector<Id> list() const;

  /// The checkpoints that list() leaves out, in the same order.
  std::vector<Id> revoked() const;

  /// The highest run that has left a trace here, revocations included; 0 if none has.
  std::uint32_t last_run() const;

  /// Writes a part durably. It appears whole or not at all, and a failure leaves nothing of it
  /// behind. Does nothing if it exists; the same writer with other pieces makes another part, so
  /// a last gasp can follow a periodic checkpoint of the same step. `midway` runs with about half
  /// of the bytes written. Throws UsageError for a part that contradicts itself.
  void write(const Part& part, const std::function<void()>& midway = {}) const;

  /// Whether any member has finished a part of `id`.
  bool begun(const Id& id) const;

  /// Of all files of `id`, finished or not.
  std::uint64_t bytes_so_far(const Id& id) const;

  /// Whether `root` is itself a checkpoint, and not a folder of them.
  bool is_one_checkpoint() const;

  /// If `id` is complete and not revoked: publishes its manifest, moves the tracker file to it
  /// unless a better one is published, removes what ranks below the best `keep` complete
  /// checkpoints, and returns true. Each writer calls it after write(); it is idempotent.
  bool publish(const Id& id, int keep) const;

  /// Records durably that the job went back to `target` in (`run`, `generation`). Whatever ranks
  /// above `target` and below that generation is revoked, even if it is written later.
  void revoke(const Id& target, std::uint32_t run, Generation generation) const;

 private:
  std::filesystem::path root_;
};

}  // namespace regroup::checkpoint
