#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "recovery/protocol/coordinator/links.hpp"
#include "recovery/protocol/coordinator/membership.hpp"
#include "recovery/protocol/coordinator/stragglers.hpp"
#include "recovery/protocol/coordinator/takeover.hpp"
#include "recovery/protocol/coordinator/wait_graph.hpp"
#include "recovery/protocol/planner/planner.hpp"
#include "src/trace/events.hpp"
#include "src/trace/status.hpp"

namespace regroup::protocol {

/// What the coordinator's driver must do, in this order.
struct Effects {
  struct Note {
    bool alarming = false;
    std::string text;
  };

  std::vector<trace::Event> events;  ///< For the journal.
  /// Excluded while they may still be running. For each that it kills, the driver calls lose().
  std::vector<Peer> kills;
  /// One for no member is for all of `initial_members`: the first view is too large to copy for
  /// each.
  std::vector<std::pair<MemberId, CoordinatorMessage>> orders;
  std::vector<MemberId> initial_members;
  /// Endpoints to knock at. The driver calls lose() for one that its own machine refuses, and
  /// note_refusal() for one that another does.
  std::map<MemberId, std::string> probes;
  /// For the arbiter. The driver calls commit_epoch() once that has it, or drops the coordinator.
  std::optional<EpochRecord> proposal;
  std::vector<Note> notes;

  /// For a driver that would rather have an order for each founder.
  Effects&& spelt_out() &&;
};

/// Decides who is in the job. It is not on a step's path: while all is well it only hears
/// heartbeats.
///
/// A state machine with no I/O, clock or threads. Each call is one event, and effects() gives what
/// follows from it. `now` comes from any monotonic clock.
class Coordinator {
 public:
  /// The member's id, or the End or NotLeader with which to turn it away.
  using Admission = std::variant<MemberId, CoordinatorMessage>;

  /// A job's first. It has a charter if an arbiter has elected it. `launch` is trace::Joined's.
  explicit Coordinator(std::optional<EpochRecord> epoch = {}, std::int64_t launch = 0)
      : epoch_record_(std::move(epoch)), replicated_{.launch = launch} {}

  /// A successor, from the last decision that its own member has accepted. See
  /// Follower::patience_left().
  Coordinator(const Policy& policy, Decision last, std::optional<EpochRecord> epoch, Time now,
              Duration patience = {});

  /// For a job's first, if other machines can reach it. Where the job has a checkpoint folder, it
  /// then proposes a charter before the job forms, and commit_epoch() says if that folder can hold
  /// one.
  void seek_lease_store() noexcept { seeks_lease_store_ = true; }

  Admission join(Hello hello, Time now);
  Admission rejoin(Rejoin rejoin, Time now);

  /// A member that has been excluded is not heard.
  void receive(MemberId from, MemberMessage request, Time now);

  /// The member is known to be dead, or has hung up.
  void lose(MemberId member, std::string evidence, Time now);

  void note_refusal(MemberId member, Time now);

  /// Some member's connection has broken, and the member has called again.
  void note_outage() { links_.reset_after_outage(); }

  /// From a launcher: whether it can still start a worker. If not, nobody waits for one.
  void expect_newcomers(bool expected, Time now);

  Answer command(const Command& command, Time now);
  void commit_epoch(std::optional<EpochRecord> epoch, Time now);

  /// Call about once a Policy::heartbeat_interval().
  void tick(Time now);

  Effects effects() { return std::exchange(effects_, {}); }

  trace::Status status(Time now) const;
  const Membership& members() const noexcept { return members_; }
  /// That of the first member to join.
  const std::optional<Policy>& known_policy() const noexcept { return policy_; }
  const std::optional<End>& outcome() const noexcept { return outcome_; }
  bool has_stepped() const noexcept { return replicated_.has_stepped; }
  bool is_leader() const noexcept { return !takeover_; }
  /// It is waiting for silent members. They may be well, and able to go on by themselves, so the
  /// arbiter should let them elect a coordinator of their own.
  bool stands_aside() const noexcept { return stands_aside_; }
  /// The driver must drop it.
  bool has_lost_leadership() const noexcept { return has_lost_leadership_; }
  std::int64_t launch() const noexcept { return replicated_.launch; }
  /// Whether members that it has lost touch with may go on under another coordinator.
  bool may_have_rival() const noexcept { return !unfenced_.empty() || takeover_; }

 private:
  enum class Phase : std::uint8_t { convening, gathering, running, collecting, saving, ended };

  /// From a fault until the job is training again, however many generations that takes.
  struct Incident {
    Time began;
    bool faulty = false;
    std::string summary = {};
  };

  /// What is known of the way in which the present generation ends.
  struct Ending {
    std::optional<Fault> fault;
    bool lost_member = false;
    bool lost_link = false;
    bool yielding = false;
    bool waiting = false;  ///< For a replacement.
    /// From when all had reported, or from a later loss.
    std::optional<Time> deciding_since;
    std::optional<Time> timeout_reported;
    bool explained = false;       ///< That timeout has been looked into.
    bool undoes_opening = false;  ///< See Decision.
    std::optional<Time> all_hung_since;
    std::optional<Time> proposed;
    std::optional<Time> reconsider;  ///< When time alone may change the decision.
  };

  /// A participant that has been excluded, and is not known to have stopped.
  struct UnfencedMember {
    Time lease_expiry{};  ///< It may believe until then that it is a member.
    bool had_rank = false;
  };

  /// What becomes of an excluded member's process.
  enum class Parting : std::uint8_t { killed, saves };

  struct Milestone {
    std::int64_t step = 0;
    Time at{};
  };

  // coordinator.cpp: what members say.
  void handle(Member& member, Heartbeat& heartbeat);
  void handle(Member& member, const Declaration& declaration);
  void handle(Member& member, Report& report);
  void handle(Member& member, ProbeReply& findings);
  void handle(Member& member, const Resumed& resumed);
  void handle(Member& member, const Saved& saved);
  void handle(Member& member, const Claim& claim);
  void handle(Member& member, const PeerDied& death);
  void handle(Member& member, const BadDevice& bad);
  void handle(Member& member, const StopRequest& request);
  void handle(Member& member, const End& end);
  void handle(Member& member, StartUpLog& log);
  void refuse_rivals(Member& initial_member);
  void hear_complaints(const Member& member, const Report& report);
  void replicate();

  // decide.cpp: from one generation to the next.
  void advance();
  void enter(Phase phase);
  void found();
  void seek_boundary();
  bool wants_growth();
  void interrupt(Fault fault);
  void decide();
  bool settle_links();
  bool wait_until_fenced();
  bool wait_for_spares(const Decision& decision);
  std::variant<Invitations, Plan, End> choose(std::span<const Survivor> survivors) const;
  std::string why_stop(Position position) const;
  bool is_epoch_committed(const Decision& decision);
  void carry_out(Plan plan);
  void announce(Decision decision);
  void finish(End end);
  Situation situation(std::span<const Survivor> survivors) const;

  // attend.cpp: single members, and deadlines.
  bool conforms(const Member& member, const Declaration& declaration);
  void tend_spares();
  void send_offers(const Invitations& invitations);
  void offer(Member& member, Offer offer);
  void send_start_up_log(MemberId id);
  PeerList peer_list() const;
  void exclude(MemberId member, Cause cause, std::string evidence,
               Parting parting = Parting::killed);
  void expel(const Peer& peer);
  void dismiss(MemberId member, End end);
  void watch_members();
  void watch_phase();

  // last_copies.cpp: members that would take committed steps with them.
  bool depends_on(const std::set<MemberId>& ids) const;
  void handle(Member& member, const ProgramFailure& failure);
  bool settle_failures(std::span<const Survivor> survivors);
  void undo_opening(Position position);
  void watch_silence();
  Duration silence_limit(const Member& member) const;
  Duration patience_with_silence() const;
  void note_step(std::int64_t step);
  void watch_grace_period();
  void have_all_save(std::string why);

  // blame.cpp: hangs and stragglers.
  void hear_doings(Member& member, Heartbeat& heartbeat);
  WaitGraph wait_graph() const;
  void seek_hung_members();
  void seek_hang_of_all();
  void evict_hung(const Member& member);
  bool ignores_dump_request(const Member& member) const;
  void handle(Member& member, const Backtrace& backtrace);
  bool explain_timeout();
  void record_timing(const Member& member, const StepTiming& lap);
  void replace_stragglers();

  // status.cpp: for onlookers.
  void record(const Fault& fault);
  void count(const Fault& fault);
  void record_arrival(const Member& member);
  const char* state() const;
  const char* state_of(const Member& member) const;

  // convene.cpp: taking over.
  void convene();
  void become_leader(const Takeover& takeover);
  void seat_members(const Takeover& takeover);
  std::optional<End> readmit_spare(const Rejoin& rejoin);

  static bool is_loss(Cause cause) {
    return cause == Cause::died || cause == Cause::frozen || cause == Cause::hung;
  }
  static bool is_unexplained(const Fault& fault) {
    return fault.cause == Cause::timeout && fault.member == MemberId::none;
  }

  const Policy& policy() const { return policy_.value(); }
  void send(MemberId to, CoordinatorMessage order) {
    effects_.orders.emplace_back(to, std::move(order));
  }
  void welcome(MemberId id) { send(id, Welcome{id, term_, replicated_}); }
  void note(bool alarming, std::string text) {
    effects_.notes.push_back({alarming, std::move(text)});
  }

  std::optional<EpochRecord> epoch_record_;  ///< The latest that the arbiter is known to have.
  Term term_ = epoch_record_ ? epoch_record_->term : 0;
  bool seeks_lease_store_ = false;
  bool stands_aside_ = false;
  bool has_lost_leadership_ = false;
  std::optional<Takeover> takeover_;
  Phase phase_ = Phase::gathering;
  Time phase_began_{};
  Time now_{};
  Time last_tick_{};

  std::optional<Policy> policy_;
  Membership members_;
  View view_;
  /// Until a repair is complete, the state still lies as it did in this view.
  std::optional<View> view_before_repair_;
  Generation next_generation_ = 1;
  CoordinatorState replicated_;
  CoordinatorState last_replicated_;
  StartUpLog start_up_log_;
  std::string stop_request_;  ///< Who has asked first, and why.
  std::set<Rank> absent_initial_members_;
  bool expects_newcomers_ = true;
  int world_limit_ = 0;             ///< The latest that a member has reported.
  bool may_grow_ = false;           ///< Something has changed since growth was last considered.
  std::optional<Time> growth_due_;  ///< With or without the rest of a returning host.

  int spares_due_ = 0;  ///< The predecessor's, that have yet to call.
  Time spares_due_by_{};

  Ending ending_;
  std::map<MemberId, UnfencedMember> unfenced_;
  Links links_;
  std::optional<Incident> incident_;
  std::map<Position, int> tries_;
  Time link_tried_at_{};
  std::optional<Time> urgent_since_;  ///< A member must be gone within the grace period.
  bool checkpoint_wanted_ = false;
  Time extended_deadline_{};  ///< The latest Member::extended_deadline.
  std::optional<Position> last_failure_;
  std::int64_t furthest_step_ = 0;
  std::optional<Milestone> first_step_;  ///< That this coordinator has heard of.
  Time last_step_at_{};
  Time lenient_until_{};       ///< Nobody is evicted for silence before then.
  bool has_sleepers_ = false;  ///< Members that were evicted with a last copy, and may yet wake.
  Stragglers stragglers_;
  trace::Status counters_;

  std::optional<End> outcome_;
  Effects effects_;
};

}  // namespace regroup::protocol
