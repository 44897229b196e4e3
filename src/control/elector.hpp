#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "control/arbiter.hpp"
#include "control/connection.hpp"

namespace regroup {

class EtcdArbiter;
class FolderArbiter;

/// Does a process's business with the arbiter, on a thread of its own: it finds the coordinator,
/// stands for the office when that is vacant, and holds it if it wins. While a member has a
/// coordinator and is not that itself, it leaves the arbiter alone. Any thread.
class Elector {
 public:
  /// What it needs to know of a member whose coordinator does not answer.
  struct Plight {
    MemberId member = MemberId::none;
    bool admitted = false;
    std::string dead_door;
    std::int64_t launch = 0;
    bool may_stand = false;  ///< Or else it only looks for a successor.
  };

  /// They run on the elector's thread.
  struct Hooks {
    /// Empty if found() has failed.
    std::function<void(std::optional<protocol::Charter>)> ratified;
    std::function<void()> deposed;
    // These are for a member.
    std::function<void(const std::string& door, protocol::Term)> refer = {};
    std::function<void(protocol::Charter)> elected = {};
    std::function<void(protocol::End)> end = {};
  };

  /// With etcd if `options` name that, and else with their checkpoint folder.
  Elector(const Options& options, std::string door, Hooks hooks);
  /// Gives up the office.
  ~Elector();

  void update(std::optional<Plight> plight);

  /// For a first coordinator that nobody has elected: makes the checkpoint folder its arbiter.
  void found(std::int64_t launch);

  void propose(protocol::Charter charter);
  /// See protocol::Coordinator::stands_aside().
  void stand_aside(bool does) noexcept { stands_aside_ = does; }
  void resign(bool job_is_over);

 private:
  using Clock = std::chrono::steady_clock;

  void work();
  void seek_job();
  void seek_coordinator(const Plight& plight);
  void stand(const std::optional<Arbiter::Record>& record);
  void take_office();
  void serve();

  const Duration lease_time_;
  const bool is_founder_;
  const std::string door_;
  const Hooks hooks_;
  const std::unique_ptr<EtcdArbiter> etcd_;  // One of these two is the arbiter.
  const std::unique_ptr<FolderArbiter> folder_;
  Arbiter& arbiter_;
  EventLoop loop_;
  std::atomic<bool> stands_aside_ = false;

  // The loop's thread alone.
  Arbiter::Lineage lineage_ = 0;
  bool in_office_ = false;
  bool unavailable_ = false;
  std::optional<protocol::Charter> proposal_;
  Clock::time_point renewed_{};
  Clock::time_point rest_until_{};
  std::optional<Clock::time_point> vacant_since_;

  std::mutex mutex_;
  std::optional<Plight> plight_;
};

/// Whether the checkpoint folder may be the arbiter of the job that `options` describe.
bool may_meet_in_folder(const Options& options);

/// Whether that folder shows the job to be running already, so that a node which would start its
/// coordinator is in fact coming back. It may watch the folder for a few seconds.
bool is_running_in_folder(const Options& options);

}  // namespace regroup
