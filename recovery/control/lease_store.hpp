#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "recovery/protocol/view.hpp"

namespace regroup {

/// A store outside the job that settles which coordinator may begin a generation.
///
/// It holds two things. The leadership says where the coordinator is, and lapses unless the
/// coordinator renews its lease. The epoch record has the term and the latest generation, and
/// changes only by compare-and-swap. Safety rests on that swap alone, and not on any clock.
///
/// Calls block for a bounded time. They throw std::runtime_error if the store does not answer, and
/// a write may then have happened all the same. Use it from one thread at a time.
class LeaseStore {
 public:
  /// Distinguishes a job from an earlier one that used the same etcd keys or the same folder.
  using Lineage = std::int64_t;

  struct Leadership {
    std::string endpoint;
    protocol::Term term = 0;
    Lineage lineage = 0;
    std::int64_t lease = 0;
    /// Whether a new process with this process's options belongs to the leader's job.
    bool is_open_to_us = true;
  };

  struct Record {
    protocol::EpochRecord epoch = {};
    Lineage lineage = 0;
    std::int64_t revision = 0;
    bool is_over = false;  ///< The job has ended.
  };

  virtual ~LeaseStore() = default;

  /// The store's name in log messages.
  virtual const char* name() const = 0;

  /// Empty while there is no leader.
  virtual std::optional<Leadership> leadership() = 0;
  virtual std::optional<Record> record() = 0;

  /// Tries to become the leader in the term after that of `last`, or to begin a new job if there is
  /// no `last`. Returns nothing if another process was first.
  virtual std::optional<protocol::EpochRecord> campaign(const std::optional<Record>& last,
                                                        const std::string& endpoint) = 0;

  /// Ends the lease of a leader that is known to be dead, so that nobody has to wait for its
  /// expiry.
  virtual void vacate(const Leadership& leadership) = 0;

  // For the winner of a campaign. A result of false means that a later term has begun.

  virtual Lineage own_lineage() const = 0;
  virtual bool renew() = 0;
  /// Replaces the epoch record, within the own term.
  virtual bool amend(const protocol::EpochRecord& epoch) = 0;
  /// Releases the lease, but keeps the term. renew() takes it back, unless another process has won
  /// meanwhile.
  virtual bool stand_aside() = 0;
  virtual void resign(bool job_is_over) = 0;
};

}  // namespace regroup
