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
/// member: it finds the successor, or becomes it, and repeats what is still unanswered.
///
/// A state machine with no I/O, clock or threads, like Coordinator.
class Follower {
 public:
  /// Drops the line, and opens one to `endpoint`. An empty door only drops it.
  struct Dial {
    std::string endpoint;
  };

  /// Run a Coordinator behind this member's own door.
  struct TakeOver {};

  /// A MemberMessage goes down the line, and an CoordinatorMessage to the rest of the member.
  using Effect = std::variant<Dial, TakeOver, MemberMessage, CoordinatorMessage>;

  /// How a line has ended.
  enum class Loss : std::uint8_t {
    closed,
    refused,  ///< By another machine, which proves nothing: it may be a firewall's doing.
    absent,   ///< This machine's own kernel says that nobody of this job is at that door.
  };

  /// With no `coordinator`, an arbiter refers the member to each one. The first may take
  /// `patience` to answer.
  Follower(Hello hello, std::optional<std::string> coordinator, Duration patience, Time now);

  void send(MemberMessage request);
  void receive(CoordinatorMessage order, Time now);

  void lose_line(Loss loss, Time now);

  /// From the arbiter, while is_leaderless(): who holds office.
  void refer(const std::string& endpoint, Term term, Time now);

  /// Call once a Policy::heartbeat_interval().
  void tick(Heartbeat heartbeat, Time now);

  /// Ends the line for good. The coordinator counts that as a death.
  void hang_up();
  /// Likewise, and tells the rest of the member why.
  void end(End end);
  bool ended() const noexcept { return ended_; }

  std::vector<Effect> effects() { return std::exchange(effects_, {}); }

  /// It has no coordinator that answers.
  bool is_leaderless() const noexcept {
    return line_ == Line::closed || time_of(unanswered_) > timeout() ||
           (member() == MemberId::none && !uses_lease_store_);
  }
  /// Its coordinator has missed a few heartbeats. It should ask the arbiter whether there is a
  /// successor, who would wait only one heartbeat timeout for it.
  bool is_doubtful() const noexcept {
    return is_leaderless() || time_of(unanswered_) > timeout() / 4;
  }
  /// It has been adrift for so long that nobody should wait for a decision.
  bool has_given_up() const noexcept { return ended_ || time_of(leaderless_) > patience(); }
  /// For a successor that it hosts: how much longer the job waits for silent members.
  Duration patience_left() const noexcept { return job_patience_ - time_of(leaderless_); }
  bool uses_lease_store() const noexcept { return uses_lease_store_; }
  std::int64_t launch() const noexcept { return replicated_.launch; }
  /// It takes part in the latest view that it knows, and so may take over.
  bool admitted() const noexcept { return admitted_; }
  /// Callers who have it in line from before this generation must pass it over. It has been a spare
  /// since, and if it has come back, it is last in line.
  Generation successor_since() const noexcept { return successor_since_; }

  /// Until then some member is in a long phase, and no operation may time out.
  Time extended_deadline() const noexcept { return extended_deadline_; }

  MemberId member() const noexcept { return hello_.peer.member; }
  const Policy& policy() const noexcept { return hello_.policy; }
  /// Whether it is calling the address that it was started with.
  bool is_at_first_endpoint() const {
    return uses_lease_store_ || endpoints_.empty() ||
           endpoints_.front().endpoint == first_endpoint_;
  }
  /// The door of the coordinator that has refused it last, while no other has answered.
  const std::string& dead_endpoint() const noexcept { return dead_endpoint_; }
  /// The coordinator's door, or nothing while it has none.
  std::string endpoint() const {
    return line_ == Line::open ? endpoints_.front().endpoint : std::string();
  }
  const std::optional<Decision>& last() const noexcept { return last_; }

 private:
  enum class Line : std::uint8_t { closed, greeting, open };

  struct Successor {
    std::string endpoint;
    Generation since = std::numeric_limits<Generation>::max();
  };

  Duration timeout() const noexcept { return policy().heartbeat_timeout; }
  Duration time_of(std::int64_t beats) const noexcept {
    return beats * policy().heartbeat_interval();
  }

  Duration patience() const noexcept;
  void emit(MemberMessage request);
  void keep(CoordinatorState coordinator_state);
  void try_other_endpoint();
  void list_successors();
  void dial(Time now);
  void pass_on(Time now);
  void welcome(const Welcome& welcome);
  bool accept(Decision& decision);
  void accept(const Offer& offer);
  void remember(Report& report);
  Rejoin rejoin(Time now) const;

  Hello hello_;
  bool uses_lease_store_;
  const Duration join_patience_;
  Duration job_patience_ = policy().least_patience();
  std::vector<Effect> effects_;

  // The line.
  Line line_ = Line::closed;
  bool ended_ = false;
  bool hosting_ = false;
  std::deque<Successor> endpoints_;  ///< The one that it is at, then those to try after it.
  std::string first_endpoint_;
  std::string dead_endpoint_;
  Term term_ = 0;
  std::int64_t unanswered_ = 0;  ///< Counts heartbeats and not time, so our pauses do not count.
  std::int64_t leaderless_ = 0;  ///< Likewise, since it has heard a coordinator that is in office.
  bool was_hung_up_on_ = false;  ///< By the one whose door it is calling again.
  bool is_remote_ = false;       ///< Its last coordinator was on another machine.
  bool is_leaving_ = false;
  std::vector<StateDeclaration> known_states_;  ///< To whoever is at the line's other end.
  Time dialled_{};
  /// No coordinator has decided, nor will before then, to go on without this member.
  Time lease_expiry_{};

  // What it knows of the job.
  std::optional<Decision> last_;
  std::vector<Peer> known_peers_;
  CoordinatorState replicated_;
  bool admitted_ = false;
  Generation successor_since_ = 0;
  bool offered_ = false;
  Declaration declaration_;
  std::optional<Fault> stopped_by_;
  std::vector<MemberId> awaited_;
  Time extended_deadline_{};

  // What a successor must hear again.
  std::optional<Report> report_;
  std::optional<Claim> claim_;
  std::vector<MemberId> dead_peers_;
  StartUpLog start_up_log_;
  std::vector<MemberMessage> last_words_;
  std::vector<MemberMessage> reasons_;  ///< Why it is going to report, which must come before that.
};

}  // namespace regroup::protocol
