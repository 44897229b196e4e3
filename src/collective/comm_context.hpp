#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "regroup/group.hpp"
#include "regroup/options.hpp"
#include "src/base/fault_latch.hpp"
#include "src/base/network_interface.hpp"
#include "src/base/stall.hpp"
#include "src/base/stopwatch.hpp"
#include "src/mesh/group_rule.hpp"
#include "src/trace/flight_recorder.hpp"
#include "src/transport/wire.hpp"

namespace regroup {

namespace collective {
class Backend;
class DeviceBackend;
class Engine;
class ExchangeLog;
class Reconnector;
}  // namespace collective

/// The members that take part in a generation, and how to reach them. An "entry" or "roster index",
/// here and in src/transport, is an index into `entries`. For a member that has a rank, it is that
/// world rank.
struct Roster {
  /// An entry's address comes from CommContext::address(). A roster with a vacant rank is only
  /// installed while the latch is tripped.
  using Entry = transport::Contact;

  Generation generation = 0;
  Mesh mesh;
  /// The ranks in order, followed by any members that have no rank and only donate state.
  std::vector<Entry> entries;
  /// This member's index in `entries`. A member without a rank is only in InternalGroup::repair.
  int self = 0;
};

/// The library's own groups, whose traffic never mixes with the application's.
enum class InternalGroup : std::uint8_t {
  vote,    ///< Every rank. It carries the vote of each step.
  state,   ///< Every rank. It carries the library's other collectives, as on protected state.
  repair,  ///< Every entry of the roster. It carries state during a recovery.
  /// Every rank. Background threads copy parts of checkpoints to other hosts with these two.
  memory_copies,
  folder_copies,
};

/// A member's communicator context: the table of its groups, and the back ends that run their
/// operations. The job uses it to declare groups, to move them all to a new generation, and to ask
/// what the member is waiting for. Operations do not pass through this class: a Group handle calls
/// its GroupState, which calls a collective::Backend.
///
/// The back ends raise link faults and timeouts on the fault latch, and end the member through the
/// latch when ranks call different operations. Group handles may outlive the context; their
/// operations then throw UsageError. Any thread.
class CommContext {
 public:
  struct Settings {
    std::uint64_t job = 0;  ///< Messages of any other job are dropped.
    Transport transport = Transport::automatic;
    Duration op_timeout = std::chrono::minutes(10);
    /// The failpoint inside operations, for fault injection. If set, it is called once in each
    /// operation: on the host, after this member's first message has left and before the operation
    /// completes; on the device, once a launch is on its CUDA stream. It runs on any thread,
    /// without the engine's lock. It may block, but must neither throw nor use this context.
    std::function<void(std::string_view group, std::string_view operation)> failpoint = {};
    /// If set, UCX is started on this interface to reach other machines. Otherwise UCX is started
    /// only for Transport::ucx, on loopback.
    std::optional<NetworkInterface> network = {};
    /// Members with the same `machine` communicate through shared memory. Empty means machine_id().
    std::string machine = {};
    /// These three are as in Options.
    Duration heartbeat_timeout = std::chrono::seconds(5);
    bool ordered_reductions = false;
    Duration abort_timeout = std::chrono::seconds(60);
    std::shared_ptr<trace::FlightRecorder> flight = {};  ///< If set, records every operation.
    std::shared_ptr<Stopwatch> stopwatch = {};           ///< If set, every wait pauses it.
  };

  /// `latch` must outlive the context, which takes over its on_trip() callback. Throws Terminated
  /// if a transport cannot start.
  CommContext(FaultLatch& latch, Settings settings);
  CommContext(const CommContext&) = delete;
  CommContext& operator=(const CommContext&) = delete;
  ~CommContext();

  /// Printable ASCII by which peers reach this member. It never changes.
  std::string address() const;

  /// Declares a group, and sends nothing. Declaring the same rule or internal group again returns
  /// the same group. Each list of ranks is a new group, and takes the next index, so all members
  /// must declare their lists in the same order.
  Group group(const GroupRule& rule);
  Group group(std::vector<Rank> ranks);
  Group group(InternalGroup internal);
  /// These implement the functions of Job that have the same names.
  Group local_group(std::vector<Rank> ranks);
  Group duplicate(const Group& group);

  /// Moves every group to the generation of `roster`, and drops the connections to members that are
  /// not in it. It waits for no peer: channels are built on first use. Operations that were under
  /// way fail. Throws UsageError for an earlier generation, or for the present one if it has been
  /// used and the latch has not tripped.
  void install(Roster roster);

  /// Arranges the same ranks in another mesh, within the generation. Throws UsageError if that
  /// would change the ranks of a group that has already been used.
  void set_mesh(const Mesh& mesh);

  /// Fails every operation under way. Call it once the latch has tripped. From its return until
  /// install(), no caller's buffer is touched, and new operations throw the latch's fault even if
  /// the latch has been opened again.
  void quiesce();

  /// Whether this member has ever had an operation on the device. It never blocks.
  bool uses_device() const noexcept;

  /// Whether this generation's communicators have been aborted, or are about to be. Peers may then
  /// be computing on garbage. It never blocks.
  bool device_has_aborted() const noexcept;

  /// Whether NCCL's abort has hung, so that quiesce() gave up waiting for it. Device memory can
  /// then still be copied and host operations work, but an operation on the device ends this
  /// member.
  bool device_is_stuck() const noexcept;

  /// Waits until every operation on the device has run, and peers are known to have issued the same
  /// operations. Throws as an operation does. A normal return does not prove that the results are
  /// good: a peer that aborts leaves garbage here, with no error. Only the vote shows that.
  void drain();

  /// Whether some operation is under way on the device that no stream has been told to wait for.
  bool has_detached_operations() const;

  /// Makes later work on `stream` wait for every operation on the device, and does not block.
  void order_after_operations(CudaStream stream);

  /// Drains, and lets NCCL's communicators outlive a fault of Cause::membership that comes next. If
  /// all ranks call it, and keep their ranks, reconnect() takes them into the next generation.
  void keep_communicators();

  /// A collective of the repair group, after install(). See collective::Reconnector.
  std::unique_ptr<collective::Reconnector> reconnect();

  /// Connects to `peers` in the background, so that the first operation with them is not delayed.
  void warm_up(const std::vector<Roster::Entry>& peers);

  /// Makes the calling thread's operations throw UsageError, as in "all_reduce is not allowed
  /// `reason`", until it is called again with null. `reason` must stay valid until then.
  void forbid(const char* reason) noexcept;

  /// Whether no operation is under way.
  bool idle() const;

  /// The members that some host operation has been waiting on for at least `min_wait`. The
  /// heartbeat thread calls it and must not block, so it returns none if another thread keeps the
  /// engine's lock for more than a moment.
  std::vector<MemberId> awaited(Duration min_wait) const;

  /// What this member is waiting for, or was waiting for when a timeout failed its operations. Call
  /// it from the thread that runs the program: StallTracker::stall() says why that matters.
  Stall stall() const;
  /// stall() for the heartbeat thread. Like awaited(), it returns nothing rather than block.
  Stall try_snapshot() const;

  /// Grants a deadline extension: no operation times out before `until`. It replaces any earlier
  /// extension, and never blocks.
  void extend_deadlines(std::chrono::steady_clock::time_point until) noexcept;
  std::chrono::steady_clock::time_point extended_deadline() const noexcept;

  /// The deadline of the operation that this member is waiting in, if its group has a longer
  /// timeout than the job, or that of NCCL's abort. Other members should wait that long too. It
  /// never blocks.
  std::chrono::steady_clock::time_point long_wait_deadline() const noexcept;

  collective::ExchangeLog& exchanges() noexcept;

  /// How many operations this member has called. It never blocks.
  std::uint64_t operations() const noexcept;

  /// How many network messages were dropped as malformed, or of another job or an earlier
  /// generation.
  std::uint64_t dropped_messages() const;

  /// How many bytes of payload this member has sent over the network.
  std::uint64_t network_bytes() const;

 private:
  using Rule = std::variant<GroupRule, InternalGroup, std::vector<Rank>>;

  struct Declared {
    Rule rule;
    std::shared_ptr<detail::GroupState> state;
  };

  /// The part of a roster that decides which ranks a rule picks.
  struct RankLayout {
    Mesh mesh;
    int entries = 0;
    int self = 0;
  };

  static std::vector<Rank> resolve(const Rule& rule, const RankLayout& layout);

  std::array<collective::Backend*, 2> backends() const noexcept;

  const std::shared_ptr<collective::Engine> engine_;
  const std::shared_ptr<collective::Backend> host_;
  const std::shared_ptr<collective::DeviceBackend> device_;

  // The rest needs the engine's lock.
  Group declare(int index, Rule rule, std::string name);
  void lay_out(const RankLayout& next);
  Stall combined_stall() const;

  std::optional<RankLayout> layout_;              // Empty until the first install().
  std::map<int, Declared> groups_;                // By group index.
  int lists_ = 0;                                 // How many groups have been declared as lists.
  std::map<std::vector<Rank>, int> local_lists_;  // How often each has been a local group.
};

}  // namespace regroup
