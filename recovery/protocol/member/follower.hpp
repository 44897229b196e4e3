#pragma once

#include <deque>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// A member's side of the control protocol. It hides a change of coordinator from the rest of the
/// member: it finds the successor, or makes this member the successor, and repeats the messages
/// that are still unanswered.
///
/// A state machine with no I/O, clock or threads. Each call is one event, and effects() returns
/// what the driver must do about it.
class Follower {
 public:
  /// Close the connection, and open one to `endpoint` unless that is empty.
  struct Dial {
    std::string endpoint;
  };

  /// Start a successor at this member's own control endpoint.
  struct StartFailover {};

  /// A MemberMessage must be sent to the coordinator, and a CoordinatorMessage delivered to the
  /// rest of the member.
  using Effect = std::variant<Dial, StartFailover, MemberMessage, CoordinatorMessage>;

  /// How a connection has ended.
  enum class Loss : std::uint8_t {
    closed,
    refused,  ///< Another machine has refused it. That proves nothing, as a firewall may have.
    absent,   ///< This machine's own kernel says that no process of this job listens there.
  };

  /// Without a `coordinator`, the member learns of each coordinator through note_leader(). The
  /// first coordinator may take `join_timeout` to answer.
  Follower(Hello hello, std::optional<std::string> coordinator, Duration join_timeout, Time now);

  void send(MemberMessage message);
  void receive(CoordinatorMessage message, Time now);

  void lose_connection(Loss loss, Time now);

  /// The lease store names this leader. Call it while suspects_coordinator().
  void note_leader(const std::string& endpoint, Term term, Time now);

  /// Call it once every Policy::heartbeat_interval().
  void tick(Heartbeat heartbeat, Time now);

  /// Closes the connection for good. The coordinator counts that as a death.
  void disconnect();
  /// Disconnects, and delivers `end` to the rest of the member.
  void end(End end);
  bool ended() const noexcept { return ended_; }

  std::vector<Effect> effects() { return std::exchange(effects_, {}); }

  /// Whether the member has no coordinator that answers.
  bool is_leaderless() const noexcept {
    return connection_ == ConnectionState::closed || time_of(unanswered_) > timeout() ||
           (!has_joined() && !uses_lease_store_);
  }
  /// Whether the coordinator has left a few heartbeats unanswered. The member should then ask the
  /// lease store for a successor already, because a successor waits only one heartbeat timeout for
  /// it.
  bool suspects_coordinator() const noexcept {
    return is_leaderless() || time_of(unanswered_) > timeout() / 4;
  }
  /// Whether the member has been leaderless for so long that it should stop waiting for a decision.
  bool has_given_up() const noexcept { return ended_ || time_of(leaderless_) > give_up_timeout(); }
  /// How much longer the job waits for silent members. A successor in this process starts with
  /// that.
  Duration silence_time_left() const noexcept { return outage_timeout_ - time_of(leaderless_); }
  bool uses_lease_store() const noexcept { return uses_lease_store_; }
  std::int64_t launch() const noexcept { return replicated_.launch; }
  /// Whether the member is a participant of the latest view that it knows, and so may be a
  /// successor.
  bool admitted() const noexcept { return admitted_; }
  /// The generation from which this member's turn in the order of succession dates. A caller that
  /// knows the member from an earlier generation has an outdated order, because the member has been
  /// a spare since, and has lost its turn. Such a caller must be told to skip the member.
  Generation successor_since() const noexcept { return successor_since_; }

  /// Until then some member is in a long phase, and no operation may time out.
  Time extended_deadline() const noexcept { return extended_deadline_; }

  MemberId member() const noexcept { return hello_.peer.member; }
  bool has_joined() const noexcept { return member() != MemberId::none; }
  const Policy& policy() const noexcept { return hello_.policy; }
  /// Whether the member is connecting to the address that it was started with.
  bool is_at_first_endpoint() const {
    return uses_lease_store_ || endpoints_.empty() ||
           endpoints_.front().endpoint == first_endpoint_;
  }
  /// The control endpoint of a coordinator that is known to be dead, until a successor is found.
  const std::string& dead_endpoint() const noexcept { return dead_endpoint_; }
  /// The coordinator's control endpoint. Empty unless the member is connected and welcomed.
  std::string endpoint() const {
    return connection_ == ConnectionState::open ? endpoints_.front().endpoint : std::string();
  }
  /// The last decision that the member has accepted, without its transfers.
  const std::optional<Decision>& last() const noexcept { return last_; }

 private:
  enum class ConnectionState : std::uint8_t { closed, greeting, open };

  struct Successor {
    std::string endpoint;
    Generation since = std::numeric_limits<Generation>::max();
  };

  Duration timeout() const noexcept { return policy().heartbeat_timeout; }
  Duration time_of(std::int64_t beats) const noexcept {
    return beats * policy().heartbeat_interval();
  }

  bool has_finished() const { return report_ && report_->activity == Activity::finished; }
  Duration give_up_timeout() const noexcept;
  void emit(MemberMessage message);
  void adopt_state(CoordinatorState coordinator_state);
  void try_other_endpoint();
  void list_successors();
  void dial(Time now);
  void try_next_successor(Time now);
  void welcome(const Welcome& welcome);
  bool accept(Decision& decision);
  void accept(const Offer& offer);
  void remember(Report& report);
  Rejoin rejoin(Time now) const;

  Hello hello_;
  bool uses_lease_store_;
  const Duration join_timeout_;
  Duration outage_timeout_ = policy().min_outage_timeout();
  std::vector<Effect> effects_;

  // The connection.
  ConnectionState connection_ = ConnectionState::closed;
  bool ended_ = false;
  bool is_hosting_ = false;
  std::deque<Successor> endpoints_;  ///< The current endpoint, and then those to try after it.
  std::string first_endpoint_;
  std::string dead_endpoint_;
  Term term_ = 0;
  /// Heartbeats since any answer. Counting heartbeats instead of time leaves out pauses of this
  /// process.
  std::int64_t unanswered_ = 0;
  std::int64_t leaderless_ = 0;  ///< Heartbeats since a message from an established coordinator.
  bool was_closed_by_peer_ = false;  ///< The endpoint being redialled had closed our connection.
  bool is_remote_ = false;           ///< The last coordinator was on another machine.
  bool is_leaving_ = false;
  std::vector<StateDeclaration> known_states_;  ///< What the other end knows. See abridge().
  Time dialled_{};
  /// Until then, no coordinator can have decided to go on without this member.
  Time lease_expiry_{};

  // What the member knows about the job.
  std::optional<Decision> last_;
  std::vector<Peer> known_peers_;
  CoordinatorState replicated_;
  Store store_;  ///< A replica, if a coordinator has placed one here. See StoreServer.
  bool admitted_ = false;
  Generation successor_since_ = 0;
  bool offered_ = false;
  Declaration declaration_;
  std::optional<Fault> stopped_by_;  ///< The fault in the last Stop.
  std::vector<MemberId> awaited_;
  Time extended_deadline_{};

  // The messages that must be sent again to a successor.
  std::optional<Report> report_;
  std::optional<Claim> claim_;
  std::optional<StoreRequest> store_request_;
  std::vector<MemberId> dead_peers_;
  StartUpLog start_up_log_;
  std::vector<MemberMessage> final_messages_;
  std::vector<MemberMessage> report_reasons_;  ///< They must arrive before the report.
};

}  // namespace regroup::protocol
