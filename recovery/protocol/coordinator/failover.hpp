#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "recovery/protocol/coordinator/effects.hpp"

namespace regroup::protocol {

/// What a member knows when it sets out to succeed the coordinator.
struct Candidacy {
  Policy policy;
  Decision last;                     ///< The last decision that the member has accepted.
  std::optional<EpochRecord> epoch;  ///< Set if a lease store has elected the member.
  Duration time_left{};              ///< See Follower::silence_time_left().
  bool expects_newcomers = true;     ///< See Coordinator::expect_newcomers().
};

/// What a failover learns from the members. A successor's Coordinator is constructed from it.
struct Handover : Candidacy {
  std::map<MemberId, Rejoin> present;  ///< The members that have reconnected, spares included.
  /// The participants that have neither reconnected nor are known to be dead, each with its control
  /// endpoint.
  std::map<MemberId, std::string> missing;
  Time last_tick{};

  // These are set when the failover wins.
  Term term = 0;
  Generation next_generation = 0;
  std::uint32_t last_id = 0;  ///< No earlier coordinator has given out a higher member id.
  CoordinatorState state;
};

/// A successor's roll call. The successor decides nothing about the job until this has won.
///
/// It adopts the latest decision that any member has accepted, and waits for the participants of
/// that decision's view to reconnect.
///
/// Without a lease store, every participant must reconnect or be known to be dead. If any is dead,
/// one that reconnects must also hold a valid lease. Otherwise all who reconnect might have been
/// evicted long ago, and only the dead could have said so.
///
/// With a lease store, silent participants are left behind after a heartbeat timeout. But if they
/// are most of the job, or hold the last copy of some state, the cause is more likely an outage or
/// that this is the wrong side of a partition. It then waits as long as a coordinator would.
///
/// A state machine with no I/O, clock or threads. Call advance() after each event.
class Failover {
 public:
  Failover(Effects& out, Candidacy candidacy, Time now);

  /// Returns false if the epoch record shows that the member has been excluded.
  bool rejoin(Rejoin rejoin, Time now);
  /// Returns false for a message that has no bearing on the failover.
  bool receive(MemberId from, MemberMessage message);
  void lose(MemberId member);
  /// The member's host has refused a probe. The member is probably dead, but a firewall would give
  /// the same answer.
  void note_refusal(MemberId member);
  void tick(Time now);

  /// Returns the handover if the failover has won. The object must not be used after that.
  std::optional<Handover> advance(Time now);

  const Policy& policy() const noexcept { return known_.policy; }
  bool stands_aside() const noexcept { return verdict_ == Verdict::short_handed; }
  bool has_failed() const noexcept { return verdict_ == Verdict::failed; }

 private:
  enum class Verdict : std::uint8_t {
    open,
    short_handed,  ///< Still open, but the members on the other side might do better.
    won,
    failed,  ///< A later generation may be running, and none of its ranks has reconnected.
  };

  void list_missing();
  Verdict verdict(Time now) const;
  bool has_valid_lease() const;
  Time stops_waiting_at() const;
  void complete_handover();

  Effects& out_;
  Handover known_;
  const Time began_;
  Time deadline_;  ///< For the participants to reconnect, if there is a lease store.
  Verdict verdict_ = Verdict::open;
  std::set<MemberId> listed_;    ///< The members that the epoch record names.
  std::set<MemberId> refusing_;  ///< The missing members whose hosts have refused a probe.
  bool trusts_refusals_ = true;
  std::set<MemberId> dead_;
  std::set<MemberId> ahead_;       ///< Present members with a later decision than `known_.last`.
  std::optional<MemberId> asked_;  ///< The member whose LastDecision is awaited.
};

}  // namespace regroup::protocol
