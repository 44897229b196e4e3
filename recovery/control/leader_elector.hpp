#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "recovery/control/connection.hpp"
#include "recovery/control/lease_store.hpp"
#include "recovery/protocol/messages.hpp"

namespace regroup {

class EtcdLeaseStore;
class FolderLeaseStore;

/// Talks to the lease store for one process: it finds the leader, campaigns when there is none, and
/// renews the lease if it wins. A member that is connected to another process's coordinator puts no
/// load on the store.
///
/// It works on its own thread, "regroup-lease", because the store's calls block. It may be called
/// from any thread.
class LeaderElector {
 public:
  /// What the elector needs to know about a member whose coordinator does not answer.
  struct CandidateState {
    MemberId member = MemberId::none;
    bool admitted = false;
    std::string dead_endpoint;
    std::int64_t launch = 0;
    bool may_campaign = false;  ///< If false, the elector only looks for a successor.
  };

  /// The hooks run on the elector's thread.
  struct Hooks {
    /// Answers propose() and claim_folder(). The record is empty if claim_folder() has failed.
    std::function<void(std::optional<protocol::EpochRecord>)> epoch_committed;
    std::function<void()> leadership_lost;
    // Only a member's elector calls these.
    std::function<void(const std::string& endpoint, protocol::Term)> leader_found = {};
    std::function<void(protocol::EpochRecord)> elected = {};
    std::function<void(protocol::End)> end = {};
  };

  /// The lease store is etcd if `options` name that, and otherwise their checkpoint folder.
  /// `endpoint` is this process's control endpoint.
  LeaderElector(const Options& options, std::string endpoint, Hooks hooks);
  /// Gives up the leadership.
  ~LeaderElector();

  /// Sets the member for which a coordinator must be found. Empty while it has one.
  void update(std::optional<CandidateState> candidate);

  /// For a first coordinator that nobody has elected: makes the checkpoint folder its lease store.
  void claim_folder(std::int64_t launch);

  void propose(protocol::EpochRecord epoch);
  /// See protocol::CoordinatorRole::stands_aside().
  void stand_aside(bool stands_aside) noexcept { stands_aside_ = stands_aside; }
  void resign(bool job_is_over);

 private:
  using Clock = std::chrono::steady_clock;

  void poll();
  void find_job();
  void find_coordinator(const CandidateState& candidate);
  void campaign(const std::optional<LeaseStore::Record>& record);
  void become_leader();
  void hold_leadership();

  const Duration lease_time_;
  const bool is_initial_member_;
  const std::string endpoint_;
  const Hooks hooks_;
  const std::unique_ptr<EtcdLeaseStore> etcd_;  // Exactly one of these two is set.
  const std::unique_ptr<FolderLeaseStore> folder_;
  LeaseStore& lease_store_;
  EventLoop loop_;
  std::atomic<bool> stands_aside_ = false;

  // Only for the loop's thread.
  LeaseStore::Lineage lineage_ = 0;
  bool is_leader_ = false;
  bool unavailable_ = false;  ///< The store did not answer the last time.
  std::optional<protocol::EpochRecord> proposal_;
  Clock::time_point renewed_{};
  Clock::time_point campaigns_after_{};
  std::optional<Clock::time_point> vacant_since_;

  std::mutex mutex_;  ///< Guards `candidate_`.
  std::optional<CandidateState> candidate_;
};

/// Whether the checkpoint folder may be the lease store of the job that `options` describe.
bool may_use_folder_store(const Options& options);

/// Whether that folder shows that the job is already running. A node that would start the first
/// coordinator is then in fact returning to the job. It may watch the folder for a few seconds.
bool is_running_in_folder(const Options& options);

}  // namespace regroup
