#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "recovery/protocol/planner/planner.hpp"
#include "src/trace/events.hpp"

namespace regroup::protocol {

inline MemberId initial_member_id(Rank rank) { return static_cast<MemberId>(rank + 1); }
inline std::uint32_t number_of(MemberId id) { return static_cast<std::uint32_t>(id); }

/// A coordinator learns the job's policy from the first member. Until then the world size is 0.
inline bool is_known(const Policy& policy) { return policy.world_size > 0; }

/// An Offer of this position sends a spare past the program's start-up, to its steps.
inline constexpr Position after_first_step{1, 0};

/// The states of the whole job, given one declaration for each part of the model.
std::vector<StateDeclaration> all_states(const std::map<ModelCoords, Declaration>& declarations);

/// What the coordinator knows about one living member.
struct Member {
  Hello hello;
  Time last_heard{};
  Rank rank = -1;
  bool participant = false;           ///< It has a rank in the view, or is a donor in it.
  std::optional<Report> report = {};  ///< Its report on the current generation.
  std::optional<ModelCoords> model_coords = {};
  std::optional<Rank> initial_rank = {};  ///< See Survivor::initial_rank.
  std::optional<Time> offered_at = {};    ///< Set from a spare's Offer until its report.
  Duration build_time{};                  ///< How long it took from that Offer to the report.
  /// The states that it last declared. Members that have declared the same states share one list.
  std::shared_ptr<const std::vector<StateDeclaration>> states = {};
  bool leaving = false;
  bool saved = false;  ///< It has written its part of the emergency checkpoint.
  std::optional<ProgramFailure> failure = {};
  /// Other processes that have joined for its rank, each with the time of this member's first
  /// heartbeat since then.
  std::map<MemberId, std::optional<Time>> duplicates = {};

  // From its heartbeats and reports.
  std::int64_t step = 0;
  std::string long_phase = {};
  Time extended_deadline{};
  Stall stall = {};  ///< What it was waiting for in this generation, as of `stall_received`.
  Time stall_received{};
  /// It has itself asked to leave, as after a signal. Unlike a drained member, it may soon be
  /// killed.
  bool asks_to_leave = false;
  bool is_stuck = false;
  std::uint64_t saved_bytes = 0;
  std::int64_t checkpoint_step = -1;
  Time wrote_at{};  ///< When `saved_bytes` last grew.

  // While it is suspected of hanging: from a DumpStack until its report.
  std::optional<Time> dump_requested_at = {};
  std::string hang_evidence = {};

  MemberId id() const noexcept { return hello.peer.member; }
  std::string name() const;
  bool has_finished() const noexcept { return report && report->activity == Activity::finished; }
  /// Whether the generation cannot go on without this member.
  bool is_needed() const noexcept { return participant && !has_finished(); }
  /// The journal's entry for its joining.
  trace::Joined arrival(std::int64_t launch) const {
    return {launch, id(), hello.peer.host, hello.device, hello.pid};
  }
};

/// The living members of a job, the current view, what the members have declared, and the hosts and
/// devices that are barred from joining. The Coordinator shares it with its collaborators.
///
/// It counts the participants that have reported, finished and saved. So a participant's `report`,
/// `saved` and `participant` may only be changed through this class.
class Membership {
 public:
  /// A host or device is barred after its members have failed in this many generations.
  static constexpr std::size_t max_failures = 3;

  // The members.

  /// An initial member's id follows from its rank. Later ids rise, so a lower id is an older
  /// member.
  Member& add(Hello hello, std::optional<Rank> initial_rank, Time now);
  /// Adds a member that has its id from an earlier coordinator. It is a spare until adopt().
  Member& restore(const Rejoin& rejoin, Time now);
  std::uint32_t last_id() const noexcept { return last_id_; }
  void skip_ids(std::uint32_t last) { last_id_ = std::max(last_id_, last); }
  void remove(MemberId id);

  bool contains(MemberId id) const { return members_.contains(id); }
  Member& at(MemberId id) { return members_.at(id); }
  const Member& at(MemberId id) const { return members_.at(id); }
  Member* find(MemberId id);
  Member* holder_of(Rank rank);
  auto begin() const { return members_.begin(); }
  auto end() const { return members_.end(); }
  auto begin() { return members_.begin(); }
  auto end() { return members_.end(); }
  std::size_t size() const noexcept { return members_.size(); }
  bool any(auto predicate) const {
    return std::ranges::any_of(members_, predicate, &std::pair<const MemberId, Member>::second);
  }

  /// The members that neither take part in the view nor are initial members waiting for the first.
  const std::set<MemberId>& spares() const noexcept { return spares_; }
  /// A member with a rank that wants to leave, if there is one.
  const Member* leaver() const;
  void mark_leaving(Member& member);

  /// A fault of this member in the current generation.
  Fault fault_of(MemberId id, Cause cause, std::string evidence) const;
  /// Removes from `ids` the sender, and all that are not participants.
  void keep_other_participants(const Member& sender, std::vector<MemberId>& ids) const;

  /// How much longer a growth should wait, counted from its first chance, so that all workers of a
  /// returning host join in one recovery. Empty if no such host has a worker still on its way.
  std::optional<Duration> wait_for_whole_hosts(Duration least) const;

  // The view.

  const View& view() const noexcept { return view_; }
  bool has_view() const noexcept { return view_.world() > 0; }
  /// Makes the members of `view` the participants, with no report yet. Returns the previous view.
  View adopt(View view);
  /// The living participants, for a spare to connect to.
  PeerList peer_list() const;

  // Heartbeats and reports. Member::last_heard must be up to date.

  /// Returns whether the heartbeat is from a participant that is at work in the current generation.
  bool note_heartbeat(Member& member, Heartbeat& heartbeat);
  /// A donor that reports no state becomes a spare.
  void store_report(Member& member, Report report);
  /// The member is going to report again in this generation.
  void withdraw_report(Member& member);
  void mark_saved(Member& member);

  int participants() const noexcept { return participants_; }
  bool all_reported() const noexcept { return reported_ == participants_; }
  bool all_finished() const noexcept { return finished_ > 0 && finished_ == participants_; }
  bool all_saved() const noexcept { return saved_ == participants_; }

  /// The planner's input. The entries point into this object.
  std::vector<Survivor> survivors() const;
  /// The furthest position that any report shows.
  Position position() const { return agreed_position(survivors()); }
  /// Whether the reports prove that no survivor has committed a step.
  bool is_before_first_step() const;

  // Declarations.

  void remember_states(Member& member, const std::vector<StateDeclaration>& states);
  /// The job's mesh, once a participant has declared one.
  const std::optional<MeshShape>& shape() const noexcept { return shape_; }
  /// The states that the participants have declared, for all model coordinates.
  std::vector<StateDeclaration> states() const { return all_states(references_); }
  /// Whether `regroup run` has started any member, living or not.
  bool has_had_launchers() const noexcept { return has_had_launchers_; }
  /// Whether any member has communicated through a device.
  bool uses_devices() const noexcept { return uses_devices_; }
  /// Declaration::most_restart_size, once a participant has declared its state.
  int most_restart_size() const {
    return references_.empty() ? 0 : references_.begin()->second.most_restart_size;
  }
  /// How `declaration` differs from the reference for its model coordinates. The first complete
  /// declaration that a participant makes there becomes that reference.
  std::optional<std::string> compare(const Declaration& declaration, bool participant);

  // Barred hosts and devices.

  void count_failure(const Member& member);
  void bar_device(const Member& member);
  /// Why a newcomer's host or device is barred, if it is. The job's only host or device never is.
  std::optional<std::string> why_barred(const Hello& hello) const;

 private:
  using HostAndDevice = std::pair<std::string, std::string>;

  /// Adds the member to the counts and to `spares_` (+1), or takes it out of them (-1).
  void count(const Member& member, int sign);

  std::map<MemberId, Member> members_;
  View view_;
  std::uint32_t last_id_ = 0;
  bool has_had_launchers_ = false;
  bool uses_devices_ = false;
  int participants_ = 0;
  int reported_ = 0;
  int finished_ = 0;
  int saved_ = 0;
  std::set<MemberId> spares_;
  std::set<MemberId> leaving_;
  std::optional<MeshShape> shape_;
  std::map<ModelCoords, Declaration> references_;
  std::vector<std::shared_ptr<const std::vector<StateDeclaration>>> state_lists_;
  /// The generations in which members have failed there. The empty device stands for the whole
  /// host.
  std::map<HostAndDevice, std::set<Generation>> failures_;
  std::set<HostAndDevice> barred_;
};

}  // namespace regroup::protocol
