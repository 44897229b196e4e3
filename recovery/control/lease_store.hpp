#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "recovery/protocol/coordinator/takeover.hpp"

namespace regroup {

/// A store outside the job that settles which coordinator may begin a generation.
///
/// It holds two things. The office says where the coordinator is, and lapses unless that renews it.
/// The charter has the term and the latest generation, and changes only by compare-and-swap: safety
/// rests on that alone, and on no clock.
///
/// Calls block for a bounded time. They throw std::runtime_error if the store does not answer, and
/// a write may then have happened all the same. One thread at a time.
class LeaseStore {
 public:
  /// Tells a job from an earlier one in the same place.
  using Lineage = std::int64_t;

  struct Leadership {
    std::string endpoint;
    protocol::Term term = 0;
    Lineage lineage = 0;
    std::int64_t lease = 0;
    /// Whether a process that has yet to join, started as this one was, belongs to that job.
    bool is_open_to_us = true;
  };

  struct Record {
    protocol::EpochRecord epoch = {};
    Lineage lineage = 0;
    std::int64_t revision = 0;
    bool is_over = false;  ///< The job has ended.
  };

  virtual ~LeaseStore() = default;

  /// For messages.
  virtual const char* name() const = 0;

  /// Empty while it is vacant.
  virtual std::optional<Leadership> leadership() = 0;
  virtual std::optional<Record> record() = 0;

  /// Takes the vacant office in the term after `last`'s, or founds the job if there is none. Empty
  /// if another was first.
  virtual std::optional<protocol::EpochRecord> campaign(const std::optional<Record>& last,
                                                        const std::string& endpoint) = 0;

  /// Its holder is dead, so nobody need wait for it to lapse.
  virtual void vacate(const Leadership& leadership) = 0;

  // For the winner of a campaign. Those that return false do so once a later term has begun.

  virtual Lineage own_lineage() const = 0;
  virtual bool renew() = 0;
  virtual bool amend(const protocol::EpochRecord& epoch) = 0;
  /// Leaves the office vacant, until it calls renew() or another takes it.
  virtual bool stand_aside() = 0;
  virtual void resign(bool job_is_over) = 0;
};

}  // namespace regroup
