#include "recovery/control/wire.hpp"

#include <algorithm>
#include <numeric>
#include <variant>

#include "src/base/options.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::wire {
namespace {

using namespace protocol;
using codec::expect;

/// The checks cover every value that a receiver indexes or divides by, so that the protocol can
/// trust a message once it is decoded.
struct ControlFormat {
  static constexpr int version = 8;
  static constexpr const char* other_version = "the peer runs another version of Regroup";
  static constexpr std::size_t max_bytes = max_message_bytes;
  static constexpr Duration longest_duration = std::chrono::days(365);

  /// TLS proves that the sender has the key, so the key itself is never sent.
  static const void* local_field(const Command& command) { return &command.job_key; }
  /// The receiver rebuilds the view from the decision's delta, which is much smaller.
  static const void* local_field(const Decision& decision) { return &decision.view; }

  static void check(const MeshShape& shape) {
    std::int64_t world = 1;
    for (const int size :
         {shape.tp, shape.pp, std::lcm(shape.cp % (max_ranks + 1), shape.ep % (max_ranks + 1))}) {
      expect(size >= 1 && (world *= size) <= max_ranks, "a mesh has an impossible size");
    }
    static_cast<void>(Mesh(static_cast<int>(world), shape));
  }

  static void check(const ModelCoords& coords) {
    expect(std::min({coords.tp, coords.pp, coords.ep, coords.expert_tp}) >= 0,
           "a model coordinate is negative");
  }

  static void check(const StateDeclaration& state) {
    expect(state.granule != 0 && std::max(state.count, state.granule) <= max_state_count,
           "a state is declared wrongly");
    static_cast<void>(GroupRule::parse(state.group));
  }

  static void check(const Declaration& declaration) {
    const Rank rank = declaration.initial_rank.value_or(0);
    expect(rank >= 0 && rank < max_ranks, "no such rank");
  }

  static void check(const Position& position) {
    constexpr std::int64_t most = std::int64_t{1} << 61;
    expect(std::min(position.step, position.section) >= 0 &&
               std::max(position.step, position.section) < most,
           "a position is out of range");
  }

  static void check(const StableId& id) { expect(id.number >= 0, "a stable id is negative"); }

  static void check(const Peer& peer) {
    if (!peer.endpoint.empty()) parse_address(peer.endpoint);
  }

  static void check(const Hello& hello) {
    const Policy& policy = hello.policy;
    const auto [shortest, longest] = std::minmax(
        {policy.heartbeat_timeout, policy.op_timeout, policy.join_timeout, policy.grace_period});
    expect(policy.min_world_size >= 1 && policy.min_world_size <= policy.world_size &&
               policy.world_size <= policy.max_world_size && policy.max_world_size <= max_ranks &&
               policy.replicas >= 1 && shortest >= std::chrono::milliseconds(1) &&
               longest <= longest_duration,
           "an option is out of range");
    expect(!hello.rank || (*hello.rank >= 0 && *hello.rank < policy.world_size), "no such rank");
    expect(hello.preferred_rank.value_or(0) >= 0, "no such rank");
    parse_address(hello.peer.endpoint);
  }

  static void check(const Rejoin& rejoin) {
    expect(rejoin.hello.peer.member != MemberId::none, "a member has no id");
  }

  static void check(const StepTiming& timing) {
    expect(timing.microbatches >= 0 && std::ranges::max(timing.own) <= longest_duration,
           "a step timing is out of range");
  }

  static void check(const Backtrace& backtrace) {
    expect(backtrace.text.size() <= Backtrace::max_bytes, "a stack is too long");
  }

  static void check(const Restart& restart) {
    expect(restart.world >= 0 && restart.world <= restart.max_world &&
               restart.max_world <= max_ranks && restart.rank >= -1 && restart.rank < restart.world,
           "a restart is of no possible rank");
  }

  static void check(const Offer& offer) {
    if (offer.rank == Offer::same_rank) return;
    expect(offer.rank >= 0 && offer.rank < offer.world && offer.world <= max_ranks &&
               fits(offer.shape.value_or(MeshShape{}), offer.world),
           "an offer is of no possible rank");
  }

  static void check(const Decision& decision) {
    std::int64_t participants = 0;
    for (const ViewDelta::Run& run : decision.delta.runs) participants += run.count;
    for (const Transfer& transfer : decision.transfers) {
      expect(std::min(transfer.from, transfer.to) >= 0 &&
                 std::max(transfer.from, transfer.to) < participants &&
                 transfer.range.begin <= transfer.range.end,
             "a transfer lies outside its view");
    }
  }

  static void check(const LastDecision& last) {
    expect(last.view.world() >= 1, "a view has no ranks");
  }

  static void check(const Report& report) {
    expect(report.world_limit >= 0, "a limit on the world is negative");
  }
};

/// An epoch record outlives its job, in etcd or in the checkpoint folder, and a later release may
/// read it. So its version does not change with that of the messages.
struct EpochFormat : ControlFormat {
  static constexpr int version = 5;
  using Record = std::variant<EpochRecord>;
};

}  // namespace

std::string encode(const MemberMessage& message) { return codec::encode<ControlFormat>(message); }

std::string encode(const CoordinatorMessage& message) {
  return codec::encode<ControlFormat>(message);
}

std::string encode(const EpochRecord& epoch) {
  return codec::encode<EpochFormat>(EpochFormat::Record(epoch));
}

MemberMessage decode_member_message(std::string_view text) {
  return codec::decode<ControlFormat, MemberMessage>(text);
}

CoordinatorMessage decode_coordinator_message(std::string_view text) {
  return codec::decode<ControlFormat, CoordinatorMessage>(text);
}

EpochRecord decode_epoch(std::string_view text) {
  return std::get<0>(codec::decode<EpochFormat, EpochFormat::Record>(text));
}

void check_endpoint(const std::string& endpoint) try {
  parse_address(endpoint);
} catch (const UsageError& error) {
  throw Malformed(error.what());
}

}  // namespace regroup::wire
