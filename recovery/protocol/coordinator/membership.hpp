#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "recovery/protocol/planner/planner.hpp"

namespace regroup::protocol {

inline MemberId initial_member_id(Rank rank) { return static_cast<MemberId>(rank + 1); }

struct Member {
  Hello hello;
  Time last_heard{};
  Rank rank = -1;
  bool participant = false;  ///< It has a rank, or is still donating.
  std::optional<Report> report = {};
  std::optional<ModelCoords> model_coords = {};
  std::optional<Rank> initial_rank = {};  ///< See Survivor::home.
  std::optional<Time> offered_at = {};    ///< From an Offer until its report.
  Duration build_time{};                  ///< How long that took.
  /// As it last declared them. Members that have declared the same share them.
  std::shared_ptr<const std::vector<StateDeclaration>> states = {};
  bool leaving = false;
  bool saved = false;
  std::optional<ProgramFailure> failure = {};
  std::vector<MemberId> rivals = {};  ///< Started for its rank too, since its last heartbeat.

  // From its heartbeats.
  std::int64_t step = 0;
  std::string long_phase = {};
  Time extended_deadline{};
  Stall stall = {};  ///< In this generation, as of `stall_heard`.
  Time stall_heard{};
  bool asks_to_leave = false;  ///< As after a signal, which a kill may follow. A drain has none.
  bool is_stuck = false;
  std::uint64_t saved_bytes = 0;
  Time wrote_at{};  ///< When those last grew.

  std::optional<Time> dump_requested_at = {};  ///< From a DumpStack until its report.
  std::string charge = {};                     ///< The evidence on which it was summoned.

  MemberId id() const noexcept { return hello.peer.member; }
  std::string name() const;
  bool has_finished() const noexcept { return report && report->activity == Activity::finished; }
};

/// The living members of a job, and what it has learnt about who may join.
class Membership {
 public:
  /// A host or device is kept out after failing in this many generations.
  static constexpr std::size_t most_failures = 3;

  /// Ids rise from the founders' on, so a lower id is an older member.
  Member& add(Hello hello, std::optional<Rank> initial_member, Time now);
  /// Adds a member that has its id from an earlier coordinator.
  Member& restore(const Rejoin& rejoin, Time now);
  std::uint32_t last_id() const noexcept { return last_id_; }
  void skip_ids(std::uint32_t last) { last_id_ = std::max(last_id_, last); }
  void remove(MemberId id);
  Member* find(MemberId id);
  const Member* find(MemberId id) const { return const_cast<Membership*>(this)->find(id); }
  Member* holder_of(Rank rank);

  auto begin() const { return members_.begin(); }
  auto end() const { return members_.end(); }
  auto begin() { return members_.begin(); }
  auto end() { return members_.end(); }
  std::size_t size() const noexcept { return members_.size(); }

  /// Makes `view`'s members the participants, with no report yet.
  void adopt(const View& view);

  /// Files a report. A donor that reports no state has become a spare.
  void file(Member& member, Report report);

  void remember_states(Member& member, const std::vector<StateDeclaration>& states);

  /// How much longer a growth should wait, from its first chance, so that a host that is coming
  /// back does so at once. Nothing if no such host has a worker on its way.
  std::optional<Duration> wait_for_whole_hosts(Duration least) const;

  /// The member is going to report again in this generation.
  void withdraw_report(Member& member);

  int participants() const noexcept { return participants_; }
  bool all_reported() const noexcept { return reported_ == participants_; }
  bool all_finished() const noexcept { return finished_ > 0 && finished_ == participants_; }
  bool all_saved() const noexcept { return saved_ == participants_; }
  void mark_saved(Member& member);

  /// Those who neither take part nor have been launched for a rank.
  const std::set<MemberId>& spares() const noexcept { return spares_; }

  /// A rank that wants to leave, if there is one.
  const Member* leaver() const;
  void mark_leaving(Member& member);

  /// The furthest that any report shows.
  Position position() const { return agreed_position(survivors()); }

  /// They point into this object.
  std::vector<Survivor> survivors() const;

  /// The job's mesh, once a participant has declared one.
  const std::optional<MeshShape>& shape() const noexcept { return shape_; }

  /// What the participants have declared, in all places.
  std::vector<StateDeclaration> states() const;

  /// How `declaration` differs from what participants in its place have declared. If it is a
  /// participant's and the first there, it becomes the standard.
  std::optional<std::string> compare(const Declaration& declaration, bool participant);

  void record_failure(const Member& member, Generation generation);
  void bar_device(const Member& member);

  /// Why a newcomer is kept out, if it is. The last host or device never is.
  std::optional<std::string> objection(const Hello& hello) const;

 private:
  void count(const Member& member, int sign);

  std::map<MemberId, Member> members_;
  std::uint32_t last_id_ = 0;
  int participants_ = 0;
  int reported_ = 0;
  int finished_ = 0;
  int saved_ = 0;
  std::set<MemberId> spares_;
  std::set<MemberId> leaving_;
  std::optional<MeshShape> shape_;
  std::map<ModelCoords, Declaration> standards_;
  std::vector<std::shared_ptr<const std::vector<StateDeclaration>>> state_lists_;
  /// By host and device; the empty device stands for the whole host.
  std::map<std::pair<std::string, std::string>, std::set<Generation>> failures_;
  std::set<std::pair<std::string, std::string>> barred_;
};

}  // namespace regroup::protocol
