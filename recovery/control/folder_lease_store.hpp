#pragma once

#include <chrono>
#include <filesystem>
#include <future>

#include "recovery/control/lease_store.hpp"
#include "src/checkpoint/record_log.hpp"

namespace regroup {

/// The arbiter of a job that has a shared checkpoint folder. Leadership and charter are one record
/// of a RecordLog there, which the coordinator renews by writing it again. It lapses when an
/// observer has seen no new one for Claim's time. A job's lineage is its launch.
class FolderLeaseStore final : public LeaseStore {
 public:
  /// `master` is Options::master. It tells a returning node from a second job on the same folder.
  FolderLeaseStore(std::filesystem::path root, std::string master);

  /// Whether the job that `master` names is running. It may watch the folder for a few seconds.
  bool has_living_job();

  /// For a job's first coordinator: claims the folder and takes office in term 0. False if another
  /// job has it.
  bool found(Lineage launch, const std::string& endpoint);

  const char* name() const override { return "the checkpoint folder"; }
  std::optional<Leadership> leadership() override;
  std::optional<Record> record() override;
  std::optional<protocol::EpochRecord> campaign(const std::optional<Record>& last,
                                                const std::string& endpoint) override;
  void vacate(const Leadership& leadership) override { vacant_ = leadership.lease; }
  Lineage own_lineage() const override { return own_.record.lineage; }
  bool renew() override;
  bool amend(const protocol::EpochRecord& epoch) override;
  bool stand_aside() override;
  void resign(bool job_is_over) override;

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    Record record;
    std::string endpoint;  ///< Empty while the office is vacant.
    std::string master;
  };

  Entry read();
  bool write(const Entry& entry);
  bool rewrite(const std::function<bool(Entry&)>& change);

  template <class Result>
  Result within(Duration patience, std::function<Result()> work);

  const std::filesystem::path root_;
  const std::string master_;
  const checkpoint::RecordLog log_;
  std::future<void> call_;  ///< The last one, which may still hang in the file system.
  Entry own_;
  std::int64_t seen_ = 0;  ///< A revision,
  Clock::time_point seen_at_;
  std::int64_t vacant_ = 0;  ///< and the one in which the office was last found vacant.
};

}  // namespace regroup
