#include "recovery/control/wire.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <tuple>
#include <utility>

#include "src/base/options.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::wire {
namespace {

using namespace protocol;
using Json = nlohmann::json;

constexpr int version = 5;

void expect(bool condition, const char* what) {
  if (!condition) throw Malformed(what);
}

// A struct travels as the array of its fields.
#define REGROUP_FIELDS(Type, ...)               \
  [[maybe_unused]] auto fields(Type& message) { \
    auto& [__VA_ARGS__] = message;              \
    return std::tie(__VA_ARGS__);               \
  }

REGROUP_FIELDS(Position, step, section, opened)
REGROUP_FIELDS(Progress, committed, voted)
REGROUP_FIELDS(Range, begin, end)
REGROUP_FIELDS(ModelCoords, tp, pp, ep, expert_tp)
REGROUP_FIELDS(Peer, member, host, address, liveness_lock, endpoint, since)
REGROUP_FIELDS(Stamp, term, generation)
REGROUP_FIELDS(StableId, number, since)
REGROUP_FIELDS(MeshShape, tp, cp, ep, pp, order, virtual_stages, split_rank)
REGROUP_FIELDS(View::Slot, peer, stable_id)
REGROUP_FIELDS(View, run, generation, shape, ranks, donors, term)
REGROUP_FIELDS(ViewDelta::Run, first, count)
REGROUP_FIELDS(ViewDelta, base, header, world, runs, fresh)
REGROUP_FIELDS(EpochRecord, term, generation, ranks, donors)
REGROUP_FIELDS(CoordinatorState::Grant, injection, member)
REGROUP_FIELDS(CoordinatorState, revision, last_id, grants, restarts, has_stepped, paused, stopping,
               launch, spares, uses_lease_store)
REGROUP_FIELDS(Fault, cause, generation, member, rank, evidence, group, operation)
REGROUP_FIELDS(Strategies, retry, recover, elastic)
REGROUP_FIELDS(Policy, strategies, transport, world, least, most, replicas, heartbeat, op, join,
               grace, folder, every, replace_stragglers)
REGROUP_FIELDS(StateDeclaration, name, kind, group, type, count, granule, resizable, inherited)
REGROUP_FIELDS(Declaration, shape, model_coords, states, settings, complete, initial_rank)
REGROUP_FIELDS(Hello, rank, policy, peer, device, pid, process_group, last_run, preferred_rank,
               master, node_size, expects_faults)
REGROUP_FIELDS(Stall::Channel, group, from, to)
REGROUP_FIELDS(Stall::Wait, channel, sequence, group, call, awaited, waited, blocks)
REGROUP_FIELDS(Stall::Count, channel, begun)
REGROUP_FIELDS(Stall, waits, counts)
REGROUP_FIELDS(StepTiming::Times, compute, vote, update, publish)
REGROUP_FIELDS(StepTiming, generation, step, microbatches, own, waited)
REGROUP_FIELDS(Heartbeat, step, leaving, generation, awaited, sent, phase, extension, stall,
               timings, is_stuck, saved_bytes)
REGROUP_FIELDS(Rejoin, hello, term, view, admitted, offered, finished, has_valid_lease,
               successor_since, declaration, coordinator_state, dead_peers)
REGROUP_FIELDS(Holding, state, stable_id, range)
REGROUP_FIELDS(Report, generation, fault, progress, activity, declaration, holdings, leaving,
               retired, reloading, roll_back_to, unreachable, stall, needs_full_size, world_limit,
               can_undo_opening, has_same_states, whole_states)
REGROUP_FIELDS(StartUpLog, entries)
REGROUP_FIELDS(Backtrace, text)
REGROUP_FIELDS(StopRequest, reason)
REGROUP_FIELDS(ProbeReply, unreachable, was_slow)
REGROUP_FIELDS(PeerDied, member)
REGROUP_FIELDS(Resumed, generation, step)
REGROUP_FIELDS(Claim, injection)
REGROUP_FIELDS(ProgramFailure, site, text, step)
REGROUP_FIELDS(End, reason, text, save, lacks_rank_zero)
REGROUP_FIELDS(Welcome, member, term, coordinator_state)
REGROUP_FIELDS(NotLeader, for_good)
REGROUP_FIELDS(ProbeRequest, members)
REGROUP_FIELDS(Kill, member, liveness_lock)
REGROUP_FIELDS(Alive, sent, extension, patience)
REGROUP_FIELDS(PeerList, peers)
REGROUP_FIELDS(Offer, generation, shape, world, rank, position)
REGROUP_FIELDS(Stop, fault)
REGROUP_FIELDS(Transfer, from, to, from_state, to_state, stable_id, range)
REGROUP_FIELDS(Reload, afresh, deferred, newest_step, why)
REGROUP_FIELDS(LastDecision, decision, view)
REGROUP_FIELDS(Answer, granted, text, is_premature)

// These two each leave a field at home.

auto fields(Command& command) {
  auto& [key, verb, rank] = command;
  return std::tie(verb, rank);
}

auto fields(Decision& decision) {
  auto& [action, fault, view, position, reload, transfers, checkpoint, hold, stranded, cut_short,
         delta, undoes_opening] = decision;
  return std::tie(action, fault, position, reload, transfers, checkpoint, hold, stranded, cut_short,
                  delta, undoes_opening);
}

template <class T>
requires std::is_empty_v<T> std::tuple<> fields(T& /*message*/) { return {}; }

// What the receiver indexes or divides by is checked here, once, where it comes in.

void check(const auto& /*value*/) {}

void check(const MeshShape& shape) {
  std::int64_t world = 1;
  for (const int size :
       {shape.tp, shape.pp, std::lcm(shape.cp % (max_ranks + 1), shape.ep % (max_ranks + 1))}) {
    expect(size >= 1 && (world *= size) <= max_ranks, "a mesh has an impossible size");
  }
  static_cast<void>(Mesh(static_cast<int>(world), shape));
}

void check(const ModelCoords& model_coords) {
  expect(std::min({model_coords.tp, model_coords.pp, model_coords.ep, model_coords.expert_tp}) >= 0,
         "a place is negative");
}

void check(const StateDeclaration& state) {
  expect(state.kind <= StateKind::sharded && size_of(state.type) != 0 && state.granule != 0 &&
             std::max(state.count, state.granule) <= max_state_count,
         "a state is declared wrongly");
  static_cast<void>(GroupRule::parse(state.group));
}

void check(const Declaration& declaration) {
  expect(
      declaration.initial_rank.value_or(0) >= 0 && declaration.initial_rank.value_or(0) < max_ranks,
      "no such rank");
}

void check(const Position& position) {
  constexpr std::int64_t most = std::int64_t{1} << 61;
  expect(std::min(position.step, position.section) >= 0 &&
             std::max(position.step, position.section) < most,
         "a position is out of range");
}

void check(const StableId& stable_id) { expect(stable_id.number >= 0, "a seat is negative"); }

void check(const Peer& peer) {
  if (!peer.endpoint.empty()) check_endpoint(peer.endpoint);
}

void check(const Hello& hello) {
  const Policy& policy = hello.policy;
  const auto [shortest, longest] = std::minmax(
      {policy.heartbeat_timeout, policy.op_timeout, policy.join_timeout, policy.grace_period});
  expect(policy.min_world_size >= 1 && policy.min_world_size <= policy.world_size &&
             policy.world_size <= policy.max_world_size && policy.max_world_size <= max_ranks &&
             policy.replicas >= 1 && shortest >= std::chrono::milliseconds(1) &&
             longest <= std::chrono::hours(365 * 24),
         "an option is out of range");
  expect(!hello.rank || (*hello.rank >= 0 && *hello.rank < policy.world_size), "no such rank");
  expect(hello.preferred_rank.value_or(0) >= 0, "no such rank");
  check_endpoint(hello.peer.endpoint);
}

void check(const Rejoin& rejoin) {
  expect(rejoin.hello.peer.member != MemberId::none, "a member has no id");
}

void check(const StepTiming& lap) {
  expect(lap.microbatches >= 0 && std::ranges::max(lap.own) <= std::chrono::hours(365 * 24),
         "a lap is out of range");
}

void check(const Backtrace& backtrace) {
  // A byte that is not UTF-8 arrives as three.
  expect(backtrace.text.size() <= 3 * Backtrace::max_bytes, "a stack is too long");
}

void check(const Command& command) {
  expect(command.verb <= Command::Verb::status, "the command is unknown");
}

void check(const Offer& offer) {
  if (offer.rank == Offer::same_rank) return;
  expect(offer.rank >= 0 && offer.rank < offer.world && offer.world <= max_ranks &&
             fits(offer.shape.value_or(MeshShape{}), offer.world),
         "an offer is of no possible rank");
}

void check(const Decision& decision) {
  expect(decision.action <= Decision::Action::start, "the decision is unknown");
  std::int64_t participants = 0;
  for (const ViewDelta::Run& run : decision.delta.runs) participants += run.count;
  for (const Transfer& transfer : decision.transfers) {
    expect(std::min(transfer.from, transfer.to) >= 0 &&
               std::max(transfer.from, transfer.to) < participants &&
               transfer.range.begin <= transfer.range.end,
           "a transfer lies outside its view");
  }
}

void check(const LastDecision& last_decision) {
  expect(last_decision.view.world() >= 1, "a view has no ranks");
}

void check(const Report& report) {
  expect(report.world_limit >= 0, "a limit on the world is negative");
}

template <class T, template <class...> class Template>
constexpr bool is_a = false;
template <template <class...> class Template, class... Args>
constexpr bool is_a<Template<Args...>, Template> = true;

template <class T>
Json pack(const T& value) {
  if constexpr (std::is_same_v<T, Duration>) {
    return value.count();
  } else if constexpr (is_a<T, std::optional>) {
    return value ? pack(*value) : Json();
  } else if constexpr (is_a<T, std::vector>) {
    Json::array_t items;
    items.reserve(value.size());
    for (const auto& item : value) items.push_back(pack(item));
    return items;
  } else if constexpr (std::is_aggregate_v<T>) {
    Json::array_t items;
    std::apply([&](const auto&... field) { (items.push_back(pack(field)), ...); },
               fields(const_cast<T&>(value)));
    return items;
  } else {
    return value;
  }
}

template <class T>
void unpack(const Json& json, T& value) {
  if constexpr (std::is_same_v<T, Duration>) {
    Duration::rep count = 0;
    unpack(json, count);
    expect(count >= 0 && count < std::numeric_limits<Duration::rep>::max() / 2, "a time is wrong");
    value = Duration(count);
  } else if constexpr (std::is_enum_v<T>) {
    std::underlying_type_t<T> number = 0;
    unpack(json, number);
    value = static_cast<T>(number);
  } else if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    expect(json.is_number_unsigned()
               ? std::in_range<T>(json.get<std::uint64_t>())
               : json.is_number_integer() && std::in_range<T>(json.get<std::int64_t>()),
           "a number is not whole, or out of range");
    json.get_to(value);
  } else if constexpr (is_a<T, std::optional>) {
    if (!json.is_null()) unpack(json, value.emplace(typename T::value_type{}));
  } else if constexpr (is_a<T, std::vector>) {
    expect(json.is_array(), "a list is missing");
    for (const Json& item : json) unpack(item, value.emplace_back());
  } else if constexpr (std::is_aggregate_v<T>) {
    std::size_t index = 0;
    std::apply([&](auto&... field) { (unpack(json.at(index++), field), ...); }, fields(value));
    check(std::as_const(value));
  } else {
    json.get_to(value);
  }
}

template <class Variant>
std::string encode_any(const Variant& message) {
  Json body = std::visit([](const auto& one) { return pack(one); }, message);
  // Evidence may quote any bytes at all.
  return Json::array({version, message.index(), std::move(body)})
      .dump(-1, ' ', false, Json::error_handler_t::replace);
}

template <class Variant, std::size_t... index>
Variant decode_any(std::string_view text, std::index_sequence<index...> /*alternatives*/) try {
  const Json json = Json::parse(text);
  expect(json.at(0) == version, "the peer runs another version of Regroup");
  std::size_t type = 0;
  unpack(json.at(1), type);
  expect(type < sizeof...(index), "the message's type is unknown");
  Variant message;
  ((type == index ? unpack(json.at(2), message.template emplace<index>()) : void()), ...);
  return message;
} catch (const Json::exception& error) {
  throw Malformed(error.what());
} catch (const UsageError& error) {
  throw Malformed(error.what());
}

}  // namespace

std::string encode(const MemberMessage& request) { return encode_any(request); }
std::string encode(const CoordinatorMessage& order) { return encode_any(order); }
std::string encode(const EpochRecord& epoch) {
  return encode_any(std::variant<EpochRecord>(epoch));
}

EpochRecord decode_epoch(std::string_view text) {
  return std::get<EpochRecord>(
      decode_any<std::variant<EpochRecord>>(text, std::index_sequence<0>()));
}

void check_endpoint(const std::string& endpoint) try {
  parse_address(endpoint);
} catch (const UsageError& error) {
  throw Malformed(error.what());
}

MemberMessage decode_member_message(std::string_view text) {
  return decode_any<MemberMessage>(text,
                                   std::make_index_sequence<std::variant_size_v<MemberMessage>>());
}

CoordinatorMessage decode_coordinator_message(std::string_view text) {
  return decode_any<CoordinatorMessage>(
      text, std::make_index_sequence<std::variant_size_v<CoordinatorMessage>>());
}

}  // namespace regroup::wire
