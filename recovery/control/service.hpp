#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "recovery/control/connection.hpp"
#include "recovery/control/resumable_connection.hpp"
#include "recovery/protocol/coordinator/coordinator.hpp"
#include "src/health/liveness_lock.hpp"
#include "src/trace/journal.hpp"

namespace regroup {

class LeaderElector;

/// A door, and the protocol::Coordinator behind it if there is one, on a thread of their own. Only
/// those who prove the job's key are heard. Any thread.
class Service {
 public:
  struct Status {
    std::optional<protocol::Policy> policy;
    std::optional<protocol::End> outcome;
    protocol::Position ended_at;  ///< Set with the outcome.
    bool has_stepped = false;     ///< Likewise.
    std::size_t members = 0;
  };

  /// Runs a job's first coordinator. Throws UsageError for an address that is not loopback if the
  /// key is empty, and std::system_error if it cannot listen. Its journal goes into `run_dir`.
  Service(const Address& address, const std::string& job_key,
          const std::filesystem::path& run_dir = {});

  /// A member's door. It defers callers until it is given a coordinator to host().
  struct Standby {};
  Service(const Address& address, const std::string& job_key, Standby endpoint,
          const std::filesystem::path& run_dir = {});

  ~Service();

  /// Numeric.
  const Address& address() const noexcept { return address_; }
  Status status() const;

  /// What `regroup status` would show. Empty with no coordinator, or if its thread is held up for
  /// a second.
  std::optional<trace::Status> inspect();

  // See protocol::Coordinator.
  void lose_initial_member(Rank rank);
  void expect_newcomers(bool expected);
  void stop_job();

  /// Records in the journal that a job which had finished has failed after all.
  void record_failure(const std::string& why);

  /// Logs nothing more. For a job that is about to be killed, whose deaths are no news.
  void silence() noexcept { silenced_ = true; }

  // For a member's door.

  /// It listens at `also_at` too, if it can. A coordinator with a charter needs an `elector`, which
  /// must live until stop().
  void host(protocol::Coordinator coordinator, LeaderElector* elector,
            std::optional<Address> also_at);
  void commit_epoch(std::optional<protocol::EpochRecord> epoch);
  void lose_leadership();
  /// See protocol::Follower::successor_since().
  void set_successor_since(Generation generation) noexcept { successor_since_ = generation; }
  /// The member has ended. With nothing to host, the door closes, as it would at its death.
  void retire();
  /// Ends its thread, and with that its calls to the arbiter.
  void stop();

 private:
  struct Session {
    std::shared_ptr<Connection> connection;
    /// Set while it is no member's: before its greeting, and after its End.
    std::optional<protocol::Time> expires;
    MemberId member = MemberId::none;
    bool is_host = false;  ///< The member shares this process.
    std::string token;     ///< If the connection is a ResumableConnection.
    std::unique_ptr<LivenessWatch> watch;
  };

  Service(const Address& address, const std::string& job_key, std::filesystem::path run_dir,
          bool is_first);

  Address listen(const Address& address);
  Session& accept(std::shared_ptr<Connection> connection);
  void answer_line(Session& session, const ResumableConnection::Greeting& greeting);
  void consult_lease_store(protocol::EpochRecord proposal);
  void receive(Session& session, std::string_view text);
  void greet(Session& session, protocol::MemberMessage request);
  void admit(Session& session, MemberId id, const std::string& liveness_lock);
  void lose(Session& session, std::string evidence);
  void close(Session& session);
  void give_way();
  void step_down();
  Duration tick();
  void post(std::function<void(protocol::Coordinator&)> event);
  void apply_effects();
  void send(const protocol::Effects& effects);
  void record(std::vector<trace::Event> events);
  void probe(MemberId id, const std::string& endpoint, Duration patience);

  const std::string job_key_;
  const std::filesystem::path run_dir_;
  EventLoop loop_;
  Address address_;
  std::once_flag stopped_;

  // The loop's thread alone.
  std::optional<protocol::Coordinator> coordinator_;
  LeaderElector* elector_ = nullptr;
  std::unique_ptr<LeaderElector> own_elector_;  ///< Of a first coordinator, which has no member.
  std::string master_;
  std::optional<trace::Journal> journal_;
  std::optional<Address> also_at_;
  bool retired_ = false;
  std::map<const Connection*, Session> sessions_;
  std::map<MemberId, Session*> members_;
  std::map<std::string, std::shared_ptr<ResumableConnection>> lines_;  ///< By token.
  std::set<MemberId> probed_;

  std::atomic<bool> silenced_ = false;
  std::atomic<Generation> successor_since_ = 0;
  mutable std::mutex mutex_;
  Status status_;
};

/// The control plane's clock.
protocol::Time control_time();

/// Names a job that starts now. See trace::Joined.
std::int64_t launch_stamp();

}  // namespace regroup
