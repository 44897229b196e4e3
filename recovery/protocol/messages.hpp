#pragma once

#include <algorithm>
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
#include "recovery/protocol/restart.hpp"
#include "recovery/protocol/store.hpp"
#include "regroup/errors.hpp"
#include "src/base/stall.hpp"

/// The messages between the members and the coordinator. Each member has one ordered connection to
/// the coordinator.
namespace regroup::protocol {

/// A reading of the sender's or the receiver's own monotonic clock.
using Time = Duration;

/// The part of the coordinator's state that a successor could not learn from the members' reports.
/// The coordinator replicates it to every member.
struct CoordinatorState {
  /// Permission for one member to inject one fault. See Claim.
  struct Grant {
    std::uint32_t injection = 0;
    MemberId member = MemberId::none;

    bool operator==(const Grant&) const = default;
  };

  std::uint64_t revision = 0;  ///< Rises with each change. A successor takes the highest.
  std::uint32_t last_id = 0;   ///< The highest member id that has been given out.
  std::vector<Grant> grants;
  int restarts = 0;  ///< How many restarts of workers the launchers have been granted.
  bool has_stepped = false;
  bool paused = false;
  bool stopping = false;
  std::int64_t launch = 0;        ///< See trace::Joined.
  int spares = 0;                 ///< How many spares a successor may expect to reconnect.
  bool uses_lease_store = false;  ///< Only a member that the lease store elects may be a successor.

  /// Grants the injection to the first member that claims it, and returns whether that is `member`.
  bool grant(std::uint32_t injection, MemberId member) {
    const auto found = std::ranges::find(grants, injection, &Grant::injection);
    if (found != grants.end()) return found->member == member;
    grants.push_back({injection, member});
    return true;
  }
  bool operator==(const CoordinatorState&) const = default;
};

// From a member.

/// The first message of a process that wants to join the job.
struct Hello {
  std::optional<Rank> rank;  ///< The rank that the process was launched for. Empty for a spare.
  Policy policy;
  Peer peer;  ///< Its member id is none, except inside a Rejoin.
  std::string device;
  int pid = 0;
  int process_group = 0;
  std::uint32_t last_run = 0;          ///< The highest run number in the checkpoint folder.
  std::optional<Rank> preferred_rank;  ///< See Options::preferred_rank.
  std::string master = {};             ///< See FolderLeaseStore.
  int node_size = 0;                   ///< How many workers its launcher starts, if that is known.
  /// The process runs under `regroup chaos`, whose faults must not get a healthy host or device
  /// barred.
  bool expects_faults = false;
  bool has_launcher = false;  ///< Its launcher holds its checkpoints, and follows a Restart.
  std::string job_name = {};  ///< See foreign_job_name().
};

/// The first message of a member that has lost its connection and reconnects, usually to a
/// successor.
struct Rejoin {
  Hello hello;
  Term term = 0;
  std::optional<Stamp> view;  ///< The latest view that the member has accepted.
  bool admitted = false;      ///< The member is a participant of that view.
  bool offered = false;       ///< The member has had a rank, if only through an Offer.
  bool finished = false;
  /// The member has been in touch with a coordinator without a break, so no decision can have left
  /// it out.
  bool has_valid_lease = false;
  /// The Peer::since that the sender knows for the receiver. See Follower::successor_since().
  Generation successor_since = 0;
  Declaration declaration;
  CoordinatorState coordinator_state;
  std::vector<MemberId> dead_peers = {};  ///< The deaths that the member has seen on its machine.
  Store store = {};                       ///< Empty unless the member has kept a replica.
};

/// How long one step took a member. All ranks time the same steps.
struct StepTiming {
  static constexpr std::array phases{"compute", "vote", "update", "publish"};
  using Times = std::array<Duration, phases.size()>;

  Generation generation = 0;
  std::int64_t step = 0;
  int microbatches = 0;
  Times own{};        ///< For each phase, without time spent waiting for a peer or a processor.
  Duration waited{};  ///< The time spent waiting for peers.
};

/// Shows that the member is alive, and says what it is doing. The answer is an Alive.
struct Heartbeat {
  std::int64_t step = 0;
  bool leaving = false;
  Generation generation = 0;
  std::vector<MemberId> awaited = {};  ///< The peers that its operations have long waited for.
  Time sent{};
  std::string long_phase = {};
  Duration extension{};  ///< How much longer its own long phase extends the deadlines.
  Stall stall = {};      ///< Filled in once a timeout has ended the generation.
  std::vector<StepTiming> timings = {};
  bool is_stuck = false;          ///< It has been in one step for too long, without any operation.
  std::uint64_t saved_bytes = 0;  ///< The total that it has written to checkpoints.
  std::int64_t checkpoint_step = -1;  ///< Of the newest checkpoint that it has saved or loaded.
  /// The fault for which it aborts NCCL. Its report comes only after the abort, and meanwhile its
  /// peers may be computing on garbage.
  std::optional<Fault> aborts_for = {};
  bool uses_device = false;
};

/// A verified range of one of the member's declared states.
struct Holding {
  std::uint32_t state = 0;
  int stable_id = no_stable_id;
  Range range;
};

/// What a member was doing when it reported. That limits the positions to which it can be sent.
enum class Activity : std::uint8_t {
  stepping,  ///< In Job::run(): it can go on from any step.
  section,   ///< In Job::once(): it can redo or skip the section, but not go back.
  raw,       ///< In Job::recover(): the program decides.
  finished,  ///< In ~Job(): it only reports how far it has come.
};

/// A member's account of itself at the end of a generation. The member then does nothing until it
/// gets a Decision or an Offer.
struct Report {
  Generation generation = 0;
  std::optional<Fault> fault;        ///< Empty at a step boundary that the coordinator asked for.
  std::optional<Progress> progress;  ///< Empty if the member stands by and holds no state.
  Activity activity = Activity::stepping;
  Declaration declaration;
  std::vector<Holding> holdings;
  bool leaving = false;
  bool retired = false;    ///< Its program has dropped state, so its steps are over.
  bool reloading = false;  ///< It was told to load a checkpoint, and has not finished.
  std::optional<std::int64_t> roll_back_to;  ///< It asks for a checkpoint of this step or earlier.
  /// The peers to which it has lost the link, or that it has waited for in vain.
  std::vector<MemberId> unreachable;
  Stall stall;                   ///< Filled in if the fault is a timeout.
  bool needs_full_size = false;  ///< Its start-up code works only at the job's initial size.
  int world_limit = 0;           ///< If not 0, the most ranks that the program has work for.
  /// The member has begun a call, and can still restore its state to what it was when the previous
  /// call ended.
  bool can_undo_opening = false;
  bool uses_device = false;  ///< It has had operations on a device.

  // These are set only on the wire. See abridge().
  bool has_same_states = false;
  std::vector<Range> whole_states = {};  ///< The indices of the states that it holds in full.

  /// A checkpoint in memory of the member's position is complete, and has its copies on other
  /// hosts.
  bool has_snapshot = false;
  int least_restart_size = 0;  ///< See Job::allow_resize_by_restart().
};

/// The results of the collectives that members ran before their first step. Newcomers replay them.
/// Members send their own entries, and the coordinator sends all that it has.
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
  bool was_slow = false;  ///< Some member answered, but only after a retry.
};

/// A member on the sender's machine is dead.
struct PeerDied {
  MemberId member = MemberId::none;
};

/// The lease store names a later coordinator, and the sender is about to switch to that one.
/// Without this message, the old coordinator would take the closed connection for a death.
struct Superseded {};

/// No newcomer shall be admitted on the sender's device.
struct BadDevice {};

/// From rank 0: what the ranks have found out about a step that goes on without a recovery.
struct Verdict {
  enum class Kind : std::uint8_t { passing_fault, bad_data, skipped, not_repeatable };
  static constexpr std::array names{"passing fault", "bad data", "skipped", "not repeatable"};

  Kind kind = Kind::skipped;
  std::int64_t step = 0;
  MemberId culprit = MemberId::none;
  std::string evidence;
};

/// The job must save and stop at its next recovery, because every replacement would fail as the
/// sender has.
struct StopRequest {
  std::string reason;
  /// If a spare can take this member's rank, the job goes on instead, and the member stands by.
  /// With an empty `reason` it goes on in any case.
  MemberId aside = MemberId::none;
};

/// The sender's program has thrown an exception, and is ending. The sender keeps its state and
/// reports, unless the exception has left an update half applied.
struct ProgramFailure {
  enum class Site : std::uint8_t { body, between_calls, update };

  Site site = Site::body;
  std::string text;
  std::int64_t step = 0;  ///< The last step that the sender has committed.
};

/// From rank 0, when a recovery is complete.
struct Resumed {
  Generation generation = 0;
  std::int64_t step = 0;
};

/// The sender has written its part of an emergency checkpoint, or has found that it cannot.
struct Saved {
  bool is_written = false;
};

/// Asks to be the only member that injects this fault. The reply is an Answer.
struct Claim {
  std::uint32_t injection = 0;
};

/// From a member, it ends the job. From the coordinator, it ends the member that receives it.
struct End {
  using Reason = Terminated::Reason;

  Reason reason = Reason::failed;
  std::string message;
  /// The receiver must save the state that it holds, although no decision names a position.
  bool save = false;
  /// The job has finished, and no member of it began as rank 0.
  bool lacks_rank_zero = false;
  /// From the coordinator: the receiver's launcher is to start it again. From a member: the job
  /// could go on if all workers were started again.
  std::optional<Restart> restart = {};
  /// Every member that was told to write a part of the emergency checkpoint has written it.
  bool is_saved = false;

  static End refusal(const std::string& why) {
    return {Reason::refused, "the job refused this member: " + why};
  }
  static End of_spare() { return {Reason::finished, "the job has ended without this spare"}; }
  static End left_behind() {
    return {Reason::evicted, "this member was evicted: the job went on without it"};
  }
};

/// The only message on the connection of an operator or a launcher. The reply is an Answer.
struct Command {
  enum class Verb : std::uint8_t {
    drain,
    pause,
    proceed,
    checkpoint,
    stop,
    restart_all,
    // From launchers.
    absent,   ///< The process that was started for a rank will never join.
    restart,  ///< Asks for one of the job's restarts.
    abandon,  ///< A worker has reported wrong usage.
    store,    ///< The Answer is the key's value, or empty.
    // From monitoring tools.
    status,  ///< The Answer is a trace::Status, as JSON.
  };

  std::string job_key;  ///< For send_command(). It is never sent.
  Verb verb = Verb::stop;
  Rank rank = 0;  ///< For `drain` and `absent`. For `restart`, how many the job may have.
  StoreRequest request = {};  ///< For `store`.
};

// From the coordinator.

/// Admits a member, in answer to its Hello or Rejoin.
struct Welcome {
  MemberId member = MemberId::none;
  Term term = 0;
  CoordinatorState coordinator_state;
};

/// From a control endpoint at which no coordinator is running.
struct NotLeader {
  bool for_good = false;  ///< The caller must skip this member, and try the next successor.
};

/// From a successor whose failover is still under way. It shows that the successor is alive.
struct FailoverPending {};

/// Lets a spare connect to the participants before it is needed. They are in order of succession.
struct PeerList {
  std::vector<Peer> peers;
};

/// Gives a spare a provisional rank to build its model for. The spare reports once its program has
/// reached `position`.
///
/// To a participant it means: go on to the call that holds `position`, and report again from there.
struct Offer {
  static constexpr Rank same_rank = -1;  ///< For a member that has had a rank or an Offer before.

  Generation generation = 0;
  std::optional<MeshShape> shape;  ///< Empty until a member has declared the mesh.
  int world = 1;
  Rank rank = 0;
  Position position;

  ModelCoords model_coords() const {
    return model_coords_of(Mesh(world, shape.value_or(MeshShape{})), rank);
  }
};

/// Abandon the generation and report.
struct Stop {
  Fault fault;
};

/// Report at the next step boundary.
struct Yield {
  bool takes_snapshot = false;  ///< Complete a checkpoint in memory first.
};

/// Probe these members' control endpoints, or every participant's if none is named.
struct ProbeRequest {
  std::vector<MemberId> members;
};

/// Send the stack of the training thread. The recipient is about to be evicted as hung.
struct DumpStack {};

/// Kill an excluded member that runs on the recipient's machine.
struct Kill {
  MemberId member = MemberId::none;
  std::string liveness_lock;
};

/// One range of state to copy in a repair. `from` and `to` are indices as View::index_of() gives
/// them, and each state is an index into the declaration of the member at that end.
struct Transfer {
  int from = 0;
  int to = 0;
  std::uint32_t from_state = 0;
  std::uint32_t to_state = 0;
  int stable_id = no_stable_id;
  Range range;
};

/// The state is loaded from the best complete checkpoint, instead of being copied from peers.
struct Reload {
  bool may_start_afresh = false;  ///< No step has been committed, so no checkpoint is needed.
  bool deferred = false;          ///< Some member has yet to declare its state.
  std::int64_t newest_step = std::numeric_limits<std::int64_t>::max();
  std::string why;
};

/// Begins a generation.
struct Decision {
  enum class Action : std::uint8_t {
    resume,
    close,                 ///< Some ranks are past their last step, so none needs state any more.
    emergency_checkpoint,  ///< Save, and wait for the End.
    start,                 ///< Generation 0, for the initial members.
  };

  Action action = Action::resume;
  Fault fault;
  View view;  ///< It is sent as `delta`, and the Follower fills it in.
  Position position;
  std::optional<Reload> reload;
  std::vector<Transfer> transfers;  ///< Only the transfers that concern the recipient.
  bool checkpoint = false;          ///< An operator has asked for a checkpoint.
  bool hold = false;                ///< The job is paused: report again once repaired.
  bool stranded = false;  ///< For `close`: the view has gaps, so no operation can succeed.
  /// A successor is repeating a decision that the recipient has missed, without its transfers. The
  /// recipient applies the commit rule, and reports again.
  bool cut_short = false;
  ViewDelta delta;
  /// Members that have begun the next call must go back to `position`, the end of the previous
  /// call.
  bool undoes_opening = false;
  bool uses_device = false;  ///< Some member does, so the repair also rebuilds communicators.

  bool saves() const noexcept { return action == Action::emergency_checkpoint; }
  bool rolls_back() const noexcept { return reload && !reload->may_start_afresh; }
};

/// The fault that ends the generation of a decision that is `cut_short`.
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
  Time sent{};                ///< Heartbeat::sent of the heartbeat that it answers.
  Duration extension{};       ///< The longest of any member. No operation times out within it.
  Duration outage_timeout{};  ///< How long the job would wait for silent members that it needs.
};

/// Answers a Claim or a Command.
struct Answer {
  bool granted = false;
  std::string text;
  bool is_premature = false;  ///< No coordinator is running there yet, so ask again later.
};

/// A rank sends its Declaration when it reaches its first step, so that spares can be checked
/// against it.
using MemberMessage =
    std::variant<Hello, Heartbeat, Declaration, Report, Resumed, Saved, Claim, End, Command, Rejoin,
                 LastDecision, ProbeReply, PeerDied, BadDevice, Backtrace, StartUpLog, StopRequest,
                 ProgramFailure, Superseded, StoreRequest, Verdict>;

using CoordinatorMessage =
    std::variant<Welcome, NotLeader, PeerList, Offer, Stop, Yield, Decision, Alive, Answer, End,
                 CoordinatorState, GetLastDecision, ProbeRequest, Kill, DumpStack, StartUpLog,
                 FailoverPending, StoreReply, StoreWrite, Store>;

}  // namespace regroup::protocol
