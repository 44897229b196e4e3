#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "recovery/protocol/declaration.hpp"
#include "recovery/protocol/delta.hpp"
#include "recovery/protocol/placement.hpp"
#include "regroup/errors.hpp"
#include "src/base/stall.hpp"

/// What members and the coordinator say to each other, over one ordered connection each.
namespace regroup::protocol {

/// A reading of the sender's or the receiver's own monotonic clock.
using Time = Duration;

/// What no report would tell a successor. Every member keeps a copy.
struct CoordinatorState {
  struct Grant {
    std::uint32_t injection = 0;
    MemberId member = MemberId::none;

    bool operator==(const Grant&) const = default;
  };

  std::uint64_t revision = 0;
  std::uint32_t last_id = 0;
  std::vector<Grant> grants;
  int restarts = 0;
  bool has_stepped = false;
  bool paused = false;
  bool stopping = false;
  std::int64_t launch = 0;        ///< See trace::Joined.
  int spares = 0;                 ///< How many a successor may expect to call.
  bool uses_lease_store = false;  ///< Only the arbiter's choice may succeed the coordinator.

  bool operator==(const CoordinatorState&) const = default;
};

// From a member.

struct Hello {
  std::optional<Rank> rank;  ///< The rank that it was launched for.
  Policy policy;
  Peer peer;  ///< With no id yet.
  std::string device;
  int pid = 0;
  int process_group = 0;
  std::uint32_t last_run = 0;          ///< In the checkpoint folder.
  std::optional<Rank> preferred_rank;  ///< See Options::preferred_rank.
  std::string master = {};             ///< See FolderLeaseStore.
  int node_size = 0;                   ///< The workers that its launcher starts, if it is known.
  /// It runs under `regroup chaos`, whose faults must not get a sound host or device kept out.
  bool expects_faults = false;
};

/// In place of a Hello, from a member whose line has closed.
struct Rejoin {
  Hello hello;
  Term term = 0;
  std::optional<Stamp> view;  ///< The latest that it has accepted.
  bool admitted = false;      ///< It takes part in that view.
  bool offered = false;       ///< It has had a rank, if only a provisional one.
  bool finished = false;
  /// It has been in touch without a break, so no decision has left it out.
  bool has_valid_lease = false;
  Generation successor_since =
      0;  ///< Peer::since of the member that it is calling, as it knows it.
  Declaration declaration;
  CoordinatorState coordinator_state;
  std::vector<MemberId> dead_peers = {};  ///< The deaths that it has seen on its machine.
};

/// How long one step took a member. All ranks time the same steps.
struct StepTiming {
  static constexpr std::array phases{"compute", "vote", "update", "publish"};
  using Times = std::array<Duration, phases.size()>;

  Generation generation = 0;
  std::int64_t step = 0;
  int microbatches = 0;
  Times own{};        ///< By phase, without any wait for a peer or a processor.
  Duration waited{};  ///< For peers.
};

struct Heartbeat {
  std::int64_t step = 0;
  bool leaving = false;
  Generation generation = 0;
  std::vector<MemberId> awaited = {};  ///< Whom its operations have long been waiting for.
  Time sent{};
  std::string long_phase = {};
  Duration extension{};  ///< For so long, a long phase of its own excuses it.
  Stall stall = {};      ///< Once a timeout has ended the generation.
  std::vector<StepTiming> timings = {};
  bool is_stuck = false;          ///< In one step, for too long and with no operation.
  std::uint64_t saved_bytes = 0;  ///< All that it has written to checkpoints.
};

/// A verified range of one of the member's declared states.
struct Holding {
  std::uint32_t state = 0;
  int stable_id = no_stable_id;
  Range range;
};

/// What a member was doing when it stopped, which limits where it can be sent.
enum class Activity : std::uint8_t {
  stepping,  ///< In Job::run(): it can go on from any step.
  section,   ///< In Job::once(): it can redo or skip the section, but not go back.
  raw,       ///< In Job::recover(): the program decides.
  finished,  ///< In ~Job(): it is only a witness.
};

/// Sent once a generation. The member then does nothing until it hears a Decision.
struct Report {
  Generation generation = 0;
  std::optional<Fault> fault;        ///< None at a step boundary that the coordinator asked for.
  std::optional<Progress> progress;  ///< None from a member that stands by with no state.
  Activity activity = Activity::stepping;
  Declaration declaration;
  std::vector<Holding> holdings;
  bool leaving = false;
  bool retired = false;    ///< Its program has dropped state, so its steps are over.
  bool reloading = false;  ///< It was told to load a checkpoint, and has not finished.
  std::optional<std::int64_t> roll_back_to;
  std::vector<MemberId> unreachable;  ///< Whom it has lost its link to, or waited for in vain.
  Stall stall;                        ///< If the fault is a timeout.
  bool needs_full_size = false;       ///< Its start-up work was written for the job's first size.
  int world_limit = 0;                ///< If not 0, the most ranks that the program has work for.
  /// It has begun a call, and still has its state as it was before the program's way there.
  bool can_undo_opening = false;

  // Only while it travels. See abridge().
  bool has_same_states = false;
  std::vector<Range> whole_states = {};  ///< The indices of those that it holds all of.
};

/// What members have learnt from each other before their first step, for those that come later.
/// Members send their entries, and the coordinator sends all that it has.
struct StartUpLog {
  static constexpr std::size_t max_bytes = std::size_t{48} << 20;

  std::map<std::string, std::string> entries;
};

/// Answers a DumpStack.
struct Backtrace {
  static constexpr std::size_t max_bytes = std::size_t{60} << 10;

  std::string text;
};

/// Answers a ProbeRequest.
struct ProbeReply {
  std::vector<MemberId> unreachable;
  bool was_slow = false;  ///< Some member answered, but not at first.
};

/// A member on the sender's machine is dead.
struct PeerDied {
  MemberId member = MemberId::none;
};

/// The arbiter names a later coordinator, to which the sender is about to go. Without this, its
/// hanging up would read as a death.
struct Superseded {};

/// No newcomer shall be admitted on the sender's device.
struct BadDevice {};

/// The job must save and stop at its next recovery, as every replacement would fail like the
/// sender.
struct StopRequest {
  std::string reason;
};

/// The sender's program has thrown, and is ending. It keeps its state and reports, unless the
/// exception has torn an update.
struct ProgramFailure {
  enum class Site : std::uint8_t { body, between_calls, update };

  Site site = Site::body;
  std::string text;
  std::int64_t step = 0;  ///< Its last commit.
};

/// From rank 0, when a recovery is complete.
struct Resumed {
  Generation generation = 0;
  std::int64_t step = 0;
};

/// Its part of a last gasp is written, or cannot be.
struct Saved {};

/// Asks to be the one member that injects a fault.
struct Claim {
  std::uint32_t injection = 0;
};

/// Ends the job when a member sends it, and that member when the coordinator does.
struct End {
  Terminated::Reason reason = Terminated::Reason::failed;
  std::string message;
  /// The receiver must save the state that it holds, with no decision to go by.
  bool save = false;
  /// The job has finished, and no member of it began as rank 0.
  bool lacks_rank_zero = false;

  static End refusal(const std::string& why) {
    return {Terminated::Reason::refused, "the job refused this member: " + why};
  }
  static End of_spare() {
    return {Terminated::Reason::finished, "the job has ended without this spare"};
  }
};

/// From an operator, in place of a Hello.
struct Command {
  enum class Verb : std::uint8_t {
    drain,
    pause,
    proceed,
    checkpoint,
    stop,
    // From launchers.
    absent,   ///< The process that was started for a rank will never join.
    restart,  ///< Asks for one of the job's restarts.
    abandon,  ///< A worker has reported wrong usage.
    // From onlookers.
    status,  ///< The Answer is a trace::Status, as JSON.
  };

  std::string job_key;  ///< For send_command(). It never travels.
  Verb verb = Verb::stop;
  Rank rank = 0;  ///< For drain and absent. For restart, the job's budget.
};

// From the coordinator.

struct Welcome {
  MemberId member = MemberId::none;
  Term term = 0;
  CoordinatorState coordinator_state;
};

/// From a door behind which no coordinator is in office.
struct NotLeader {
  bool for_good = false;  ///< Nor will one ever be.
};

/// From a successor that is still calling its roll.
struct FailoverPending {};

/// Lets a spare connect to the participants before it is needed. They come in order of succession.
struct PeerList {
  std::vector<Peer> peers;
};

/// A provisional rank, for which a spare builds its model. It reports when it has caught up.
///
/// To a participant it means: go on to the call that holds `position`, and report again from there.
struct Offer {
  static constexpr Rank same_rank = -1;  ///< For a member that has had one before.

  Generation generation = 0;
  std::optional<MeshShape> shape;  ///< None while the job has not set one.
  int world = 1;
  Rank rank = 0;
  Position position;
};

/// Abandon the generation and report.
struct Stop {
  Fault fault;
};

/// Report at the next step boundary.
struct Yield {};

/// ProbeResult at these members' doors, or at every participant's if none is named.
struct ProbeRequest {
  std::vector<MemberId> members;
};

/// Say where the training thread is. The recipient is about to be evicted as hung.
struct DumpStack {};

/// Kill an excluded member that runs on the recipient's machine.
struct Kill {
  MemberId member = MemberId::none;
  std::string liveness_lock;
};

/// Counts members as View::index_of() does, and states as each member has declared them.
struct Transfer {
  int from = 0;
  int to = 0;
  std::uint32_t from_state = 0;
  std::uint32_t to_state = 0;
  int stable_id = no_stable_id;
  Range range;
};

/// State comes from the best whole checkpoint, and not from peers.
struct Reload {
  bool may_start_afresh = false;  ///< No step has been committed, so no checkpoint is needed.
  bool deferred = false;          ///< Some member has yet to declare its state.
  std::int64_t newest_step = std::numeric_limits<std::int64_t>::max();
  std::string why;
};

struct Decision {
  enum class Action : std::uint8_t {
    resume,
    close,                 ///< Some ranks are past their last step, so none needs state any more.
    emergency_checkpoint,  ///< Save, and wait for the End.
    start,                 ///< Generation 0, for the founders.
  };

  Action action = Action::resume;
  Fault fault;
  View view;  ///< It travels as `delta`.
  Position position;
  std::optional<Reload> reload;
  std::vector<Transfer> transfers;  ///< Those that concern the recipient.
  bool checkpoint = false;
  bool hold = false;      ///< The job is paused: report again once repaired.
  bool stranded = false;  ///< In a close: the view has gaps, so no operation can succeed.
  /// It comes from a successor, without transfers: follow the commit rule, and report again.
  bool cut_short = false;
  ViewDelta delta;
  /// Members that have begun the next call go back to `position`, which comes before that.
  bool undoes_opening = false;
};

/// What ends the generation of a decision that is cut short.
inline Fault lost_in_recovery(Generation generation) {
  return {Cause::died, generation, MemberId::none, -1, "the coordinator was lost in mid-recovery"};
}

/// A successor asks for the recipient's last decision.
struct GetLastDecision {};

/// From a member: answers a GetLastDecision.
struct LastDecision {
  Decision decision;
  View view;
};

/// Answers a Heartbeat.
struct Alive {
  Time sent{};
  Duration extension{};  ///< The longest that any member has. No operation times out within it.
  Duration patience{};   ///< How long the job would wait for silent members that it needs.
};

/// Answers a Claim or a Command.
struct Answer {
  bool granted = false;
  std::string text;
  bool is_premature = false;  ///< No coordinator is in office there, so it may ask again.
};

/// A rank sends its Declaration on reaching its first step, so that spares can be held to it.
using MemberMessage =
    std::variant<Hello, Heartbeat, Declaration, Report, Resumed, Saved, Claim, End, Command, Rejoin,
                 LastDecision, ProbeReply, PeerDied, BadDevice, Backtrace, StartUpLog, StopRequest,
                 ProgramFailure, Superseded>;

using CoordinatorMessage = std::variant<Welcome, NotLeader, PeerList, Offer, Stop, Yield, Decision,
                                        Alive, Answer, End, CoordinatorState, GetLastDecision,
                                        ProbeRequest, Kill, DumpStack, StartUpLog, FailoverPending>;

}  // namespace regroup::protocol
