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

namespace regroup {

class EtcdLeaseStore;
class FolderLeaseStore;

/// Does a process's business with the arbiter, on a thread of its own: it finds the coordinator,
/// stands for the office when that is vacant, and holds it if it wins. While a member has a
/// coordinator and is not that itself, it leaves the arbiter alone. Any thread.
class LeaderElector {
 public:
  /// What it needs to know of a member whose coordinator does not answer.
  struct CandidateState {
    MemberId member = MemberId::none;
    bool admitted = false;
    std::string dead_endpoint;
    std::int64_t launch = 0;
    bool may_stand = false;  ///< Or else it only looks for a successor.
  };

  /// They run on the elector's thread.
  struct Hooks {
    /// Empty if found() has failed.
    std::function<void(std::optional<protocol::EpochRecord>)> epoch_committed;
    std::function<void()> leadership_lost;
    // These are for a member.
    std::function<void(const std::string& endpoint, protocol::Term)> refer = {};
    std::function<void(protocol::EpochRecord)> elected = {};
    std::function<void(protocol::End)> end = {};
  };

  /// With etcd if `options` name that, and else with their checkpoint folder.
  LeaderElector(const Options& options, std::string endpoint, Hooks hooks);
  /// Gives up the office.
  ~LeaderElector();

  void update(std::optional<CandidateState> candidate);

  /// For a first coordinator that nobody has elected: makes the checkpoint folder its arbiter.
  void found(std::int64_t launch);

  void propose(protocol::EpochRecord epoch);
  /// See protocol::Coordinator::stands_aside().
  void stand_aside(bool does) noexcept { stands_aside_ = does; }
  void resign(bool job_is_over);

 private:
  using Clock = std::chrono::steady_clock;

  void work();
  void seek_job();
  void seek_coordinator(const CandidateState& candidate);
  void stand(const std::optional<LeaseStore::Record>& record);
  void become_leader();
  void serve();

  const Duration lease_time_;
  const bool is_initial_member_;
  const std::string endpoint_;
  const Hooks hooks_;
  const std::unique_ptr<EtcdLeaseStore> etcd_;  // One of these two is the arbiter.
  const std::unique_ptr<FolderLeaseStore> folder_;
  LeaseStore& lease_store_;
  EventLoop loop_;
  std::atomic<bool> stands_aside_ = false;

  // The loop's thread alone.
  LeaseStore::Lineage lineage_ = 0;
  bool is_leader_ = false;
  bool unavailable_ = false;
  std::optional<protocol::EpochRecord> proposal_;
  Clock::time_point renewed_{};
  Clock::time_point rest_until_{};
  std::optional<Clock::time_point> vacant_since_;

  std::mutex mutex_;
  std::optional<CandidateState> candidate_;
};

/// Whether the checkpoint folder may be the arbiter of the job that `options` describe.
bool may_meet_in_folder(const Options& options);

/// Whether that folder shows the job to be running already, so that a node which would start its
/// coordinator is in fact coming back. It may watch the folder for a few seconds.
bool is_running_in_folder(const Options& options);

}  // namespace regroup
