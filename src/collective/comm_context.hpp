#pragma once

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
class Engine;
}  // namespace collective

/// Who takes part in a generation, and how to reach them.
struct Roster {
  using Entry = transport::Contact;

  Generation generation = 0;
  Mesh mesh;
  /// The ranks in order, then any members that only donate state.
  std::vector<Entry> entries;
  /// This member's index in `entries`. A donor is in no group but InternalGroup::repair.
  int self = 0;
};

/// The library's own groups, whose traffic never mixes with the application's.
enum class InternalGroup : std::uint8_t {
  vote,    ///< The world.
  state,   ///< The world.
  repair,  ///< Every entry of the roster.
};

/// The one path of every operation: validate, look the group up in this generation, take the next
/// sequence number, run on the transport, and wait while watching the fault latch and a deadline.
///
/// It raises link faults and timeouts on the latch, and ends the latch when ranks disagree. Group
/// handles may outlive it; their operations then throw UsageError. Any thread.
class CommContext {
 public:
  struct Settings {
    std::uint64_t job = 0;  ///< Messages of any other job are dropped.
    Transport transport = Transport::automatic;
    Duration op_timeout = std::chrono::minutes(10);
    /// If set, runs once in each operation, after this member's first message has left and before
    /// the operation completes. Fault injection uses it. It may block, but neither throw
    /// nor use the gate.
    std::function<void(std::string_view group, std::string_view operation)> midway = {};
    /// Starts UCX there, for other machines. Otherwise only Transport::ucx starts it, on loopback.
    std::optional<NetworkInterface> network = {};
    /// Members with the same one share memory. By default, machine_id().
    std::string machine = {};
    /// As in Options. The first also bounds an abort of NCCL.
    Duration heartbeat_timeout = std::chrono::seconds(5);
    bool ordered_reductions = false;
    std::shared_ptr<trace::FlightRecorder> flight = {};  ///< If set, it gets every operation.
    std::shared_ptr<Stopwatch> stopwatch = {};           ///< If set, every wait pauses it.
  };

  /// `latch` must outlive the gate, which takes its on_trip(). Throws Terminated if the transport
  /// cannot start.
  CommContext(FaultLatch& latch, Settings settings);
  CommContext(const CommContext&) = delete;
  CommContext& operator=(const CommContext&) = delete;
  ~CommContext();

  /// Printable ASCII by which peers reach this member, the same for all its life.
  std::string address() const;

  /// Declaring a rule again gives the same group. Lists take indices in the order of declaration.
  Group group(const GroupRule& rule);
  Group group(std::vector<Rank> ranks);
  Group group(InternalGroup internal);

  /// Moves every group to `roster`, and drops the links to members that are not in it. Channels are
  /// built on first use. Waits for no peer. Operations that were under way fail. A generation that
  /// has been used cannot be installed again.
  void install(Roster roster);

  /// Lays the same ranks out anew, in the same generation. Throws UsageError if a group whose
  /// members would change has been used.
  void set_mesh(const Mesh& mesh);

  /// With the latch tripped: fails every operation under way. From its return until install(), no
  /// caller's buffer is touched and operations throw that fault, even once the latch has reopened.
  void quiesce();

  /// Whether quiesce() has given up on an abort of NCCL. Device memory can then still be copied,
  /// and the host path works, but an operation on the device ends this member.
  bool device_is_stuck() const noexcept;

  /// Waits until every operation on the device has run, and peers are known to have issued the
  /// same. Throws as an operation does. A peer may have aborted all the same, and left garbage
  /// here.
  void drain();

  /// Connects to `peers` in the background, so that a first operation with them does not have to.
  void warm_up(const std::vector<Roster::Entry>& peers);

  /// While `reason` is not null, the calling thread's operations throw UsageError: "all_reduce is
  /// not allowed `reason`".
  void forbid(const char* reason) noexcept;

  /// Whether no operation is under way.
  bool idle() const;

  /// The members that some operation has been waiting on for at least `patience`. Never blocks for
  /// long, as the heartbeat thread calls it: while another thread is stuck in here, it gives none.
  std::vector<MemberId> awaited(Duration min_wait) const;

  /// What this member waits for, or did when a timeout failed its operations. For the thread
  /// that runs the program, whose own waits count most.
  Stall stall() const;
  /// The same for the heartbeat thread. It gives up as awaited() does.
  Stall try_snapshot() const;

  /// No operation times out before then. It replaces any earlier reprieve.
  void extension(std::chrono::steady_clock::time_point until) noexcept;
  std::chrono::steady_clock::time_point extended_deadline() const noexcept;

  /// How many operations this member has called. It never blocks.
  std::uint64_t operations() const noexcept;

  /// How many messages have come over the network from an earlier generation, or another job.
  std::uint64_t dropped_messages() const;

  /// The payload that this member has sent over the network.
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

  const std::shared_ptr<collective::Engine> engine_;
  const std::shared_ptr<collective::Backend> host_;
  const std::shared_ptr<collective::Backend> device_;

  // The rest needs the engine's lock.
  Group declare(int index, Rule rule, std::string name);
  void lay_out(const RankLayout& next);
  Stall combined_stall() const;

  std::optional<RankLayout> layout_;  // Empty until the first install().
  std::map<int, Declared> groups_;    // By group index.
  int lists_ = 0;                     // How many groups have been declared as lists.
};

}  // namespace regroup
