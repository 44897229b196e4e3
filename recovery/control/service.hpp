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
#include <vector>

#include "recovery/control/connection.hpp"
#include "recovery/control/resumable_connection.hpp"
#include "recovery/protocol/messages.hpp"
#include "src/health/liveness_lock.hpp"
#include "src/trace/journal.hpp"
#include "src/trace/status.hpp"

namespace regroup {

class LeaderElector;

namespace protocol {
class CoordinatorRole;
struct Effects;
}  // namespace protocol

/// A control endpoint, and the protocol::CoordinatorRole behind it if there is one. Only callers
/// that prove the job's key get an answer.
///
/// A job's first coordinator runs in a Service of its own. Every member has one too, which refuses
/// callers with NotLeader until the member becomes a successor. It works on its own thread,
/// "regroup-coord", and may be called from any thread.
class Service {
 public:
  struct Status {
    std::optional<protocol::Policy> policy;
    std::optional<protocol::End> outcome;
    protocol::Position ended_at;  ///< Set with the outcome.
    bool has_stepped = false;     ///< Set with the outcome.
    std::size_t members = 0;
    /// The job has restarted its workers at this time, and none of the new ones has joined yet.
    std::optional<protocol::Time> restarting_since;
  };

  enum class Start : std::uint8_t { with_coordinator, without_coordinator };

  /// Throws UsageError if the address is not loopback and the key is empty, and std::system_error
  /// if it cannot listen. A coordinator writes its journal into `run_dir`.
  Service(const Address& address, const std::string& job_key, std::filesystem::path run_dir = {},
          Start start = Start::with_coordinator, std::optional<std::string> job_name = {});
  ~Service();

  /// The numeric address, with the actual port.
  const Address& address() const noexcept { return address_; }
  Status status() const;

  /// What `regroup status` would show. Empty if there is no coordinator, or if the thread does not
  /// answer within a second.
  std::optional<trace::Status> inspect();

  // For the launcher. See Command::Verb::absent, Coordinator::expect_newcomers() and
  // Command::Verb::stop.
  void lose_initial_member(Rank rank);
  void expect_newcomers(bool expected);
  void stop_job();

  /// Records in the journal that a job which had finished has failed after all.
  void record_failure(const std::string& why);

  /// Stops logging and journalling. For a job that is about to be killed, whose deaths are
  /// expected.
  void silence() noexcept { silenced_ = true; }

  // For a member's control endpoint.

  /// Runs `role` at this endpoint, and at `also_at` too if it can listen there. A role that a lease
  /// store has elected needs an `elector`, which must live until stop().
  void host(std::shared_ptr<protocol::CoordinatorRole> role, LeaderElector* elector,
            std::optional<Address> also_at);
  void commit_epoch(std::optional<protocol::EpochRecord> epoch);
  void lose_leadership();
  /// See protocol::Follower::successor_since().
  void set_successor_since(Generation generation) noexcept { successor_since_ = generation; }
  /// The member has ended. Once no coordinator runs here, the endpoint closes, as it would if the
  /// member had died.
  void retire();
  /// Ends the thread. After that, nothing calls the elector.
  void stop();

 private:
  /// One open connection.
  struct Session {
    std::shared_ptr<Connection> connection;
    /// When to close the connection. Set before its greeting, and after its End has been sent.
    std::optional<protocol::Time> expires;
    MemberId member = MemberId::none;
    bool is_in_process = false;      ///< The member runs in this process.
    bool is_of_last_launch = false;  ///< Its member has been told to restart, and is ignored.
    std::string token;               ///< Set if the connection is a ResumableConnection.
    std::unique_ptr<LivenessWatch> watch;
  };

  Address listen(const Address& address);
  Session& open_session(std::shared_ptr<Connection> connection);
  void resume(Session& session, const ResumableConnection::Greeting& greeting);
  void propose_epoch(protocol::EpochRecord proposal);
  void receive(Session& session, std::string_view text);
  void greet(Session& session, protocol::MemberMessage message);
  void admit(Session& session, MemberId id, const std::string& liveness_lock);
  void lose(Session& session, std::string evidence);
  void close(Session& session);
  void yield_leadership();
  void step_down();
  void begin_launch();
  void begin_next_launch();
  Duration tick();
  void post(std::function<void(protocol::CoordinatorRole&, protocol::Time now)> event);
  void post_death(MemberId id, const char* evidence);
  void apply_effects();
  void update_status();
  void send(const protocol::Effects& effects);
  void record(std::vector<trace::Event> events);
  void probe(MemberId id, const std::string& endpoint, Duration timeout);

  const std::string job_key_;
  /// Callers with a rank need this Hello::job_name. Unless it is given, the first such member sets
  /// it.
  std::optional<std::string> job_name_;
  const std::filesystem::path run_dir_;
  EventLoop loop_;
  Address address_;
  std::once_flag stopped_;

  // Only for the loop's thread.
  std::shared_ptr<protocol::CoordinatorRole> role_;
  LeaderElector* elector_ = nullptr;
  std::unique_ptr<LeaderElector> own_elector_;  ///< A first coordinator has no Client to own one.
  std::string master_;                          ///< Hello::master, of rank 0 if that has joined.
  std::optional<trace::Journal> journal_;
  std::optional<Address> also_at_;
  bool retired_ = false;
  bool expects_newcomers_ = true;
  std::map<const Connection*, Session> sessions_;
  std::map<MemberId, Session*> members_;
  std::map<std::string, std::shared_ptr<ResumableConnection>> resumables_;  ///< By token.
  std::set<MemberId> probed_;  ///< The members for which a probe is under way.

  std::atomic<bool> silenced_ = false;
  std::atomic<Generation> successor_since_ = 0;
  mutable std::mutex mutex_;  ///< Guards `status_`.
  Status status_;
};

/// The control plane's clock.
protocol::Time control_time();

/// Names a job that starts now. See trace::Joined.
std::int64_t launch_stamp();

}  // namespace regroup
