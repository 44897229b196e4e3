#pragma once

#include <chrono>
#include <filesystem>
#include <future>

#include "recovery/control/lease_store.hpp"
#include "src/checkpoint/record_log.hpp"

namespace regroup {

/// A LeaseStore in a job's shared checkpoint folder. The leadership and the epoch record are one
/// record of a RecordLog there, and the leader renews its lease by writing the record again. The
/// lease has expired when an observer has seen no new record for checkpoint::Claim::lapse. A job's
/// lineage is its launch stamp.
class FolderLeaseStore final : public LeaseStore {
 public:
  /// `master` is Options::master. It distinguishes a returning node from a second job that uses the
  /// same folder.
  FolderLeaseStore(std::filesystem::path root, std::string master);

  /// Whether the job that `master` names is running. It may watch the folder for a few seconds.
  bool has_living_job();

  /// For a job's first coordinator: claims the folder, and becomes the leader in term 0. Returns
  /// false if another job has the folder.
  bool begin_job(Lineage launch, const std::string& endpoint);

  const char* name() const override { return "the checkpoint folder"; }
  std::optional<Leadership> leadership() override;
  std::optional<Record> record() override;
  std::optional<protocol::EpochRecord> campaign(const std::optional<Record>& last,
                                                const std::string& endpoint) override;
  void vacate(const Leadership& leadership) override { vacant_revision_ = leadership.lease; }
  Lineage own_lineage() const override { return own_.record.lineage; }
  bool renew() override;
  bool amend(const protocol::EpochRecord& epoch) override;
  bool stand_aside() override;
  void resign(bool job_is_over) override;

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    Record record;
    std::string endpoint;  ///< Empty while there is no leader.
    std::string master;
  };

  Entry read();
  bool write(const Entry& entry);
  bool rewrite(const std::function<bool(Entry&)>& change);

  template <class Result>
  Result with_timeout(Duration timeout, std::function<Result()> work);

  const std::filesystem::path root_;
  const std::string master_;
  const checkpoint::RecordLog log_;
  std::future<void> call_;  ///< The last call into the file system, which may still be hanging.
  Entry own_;
  std::int64_t seen_revision_ = 0;  ///< The latest revision, first seen at `seen_at_`.
  Clock::time_point seen_at_;
  std::int64_t vacant_revision_ = 0;  ///< The revision that was last found to have no leader.
};

}  // namespace regroup
