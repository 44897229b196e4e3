#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "adapters/weight_sync/wire.hpp"
#include "recovery/control/launcher_ipc.hpp"
#include "recovery/control/wire.hpp"
#include "tests/support/protocol_samples.hpp"

// Every decoder of messages, with valid samples. The fuzzer and the mutation test share them.
namespace regroup::test {

struct WireFormat {
  /// Decodes a message and encodes the result. Throws codec::Malformed.
  std::string (*reencode)(std::string_view text);
  std::vector<std::string> samples;
};

/// Also applies a decision's delta, as a member would before it has checked anything else.
inline std::string reencode_coordinator_message(std::string_view text) {
  const protocol::CoordinatorMessage message = wire::decode_coordinator_message(text);
  if (const auto* decision = std::get_if<protocol::Decision>(&message)) {
    protocol::View base;
    base.ranks.resize(2);
    static_cast<void>(apply_delta(&base, decision->delta));
  }
  return wire::encode(message);
}

inline std::vector<WireFormat> wire_formats() {
  using namespace protocol;
  const View view = view_of(2, {.tp = 2});
  Hello hello = hello_from(1, policy_for(2));
  hello.peer.member = MemberId{2};
  const Decision decision{
      .reload = Reload{}, .transfers = {{0, 1}}, .delta = delta_between(&view, view)};
  const Heartbeat heartbeat{.stall = {{{.group = "tp", .awaited = {MemberId{1}}}}, {{}}},
                            .timings = {{.step = 1}}};
  const auto from_member = [](const MemberMessage& message) { return wire::encode(message); };
  const auto to_member = [](const CoordinatorMessage& message) { return wire::encode(message); };
  const WorkerStatus status{.end = Terminated::Reason::failed, .coordinator = "127.0.0.1:1"};
  const sync::Inventory inventory{.entries = {{"w\xff\"\n", DataType::int8, {4}, 0, {{0, 4}}}}};
  const sync::TensorCatalog catalog{.tensors = {{"w", DataType::int8, {4}, 0, {{{0, 4}}}}},
                                    .replica_sets = {{0}},
                                    .senders = {{"127.0.0.1:1", ""}}};
  return {
      {[](std::string_view text) { return wire::encode(wire::decode_member_message(text)); },
       {from_member(reports_of(view, 10)[0]), from_member(heartbeat),
        from_member(Rejoin{.hello = hello}), from_member(LastDecision{decision, view}),
        from_member(StartUpLog{{{"key", "value"}}})}},
      {reencode_coordinator_message, {to_member(decision), to_member(Offer{0, view.shape, 2, 1})}},
      {[](std::string_view text) { return wire::encode(wire::decode_epoch(text)); },
       {wire::encode(EpochRecord::of(view))}},
      {[](std::string_view text) { return WorkerStatus::decode(text).encode(); },
       {status.encode()}},
      {[](std::string_view text) { return sync::encode(sync::decode_message(text)); },
       {sync::encode(sync::Handshake{.network = "\x01\\"}), sync::encode(sync::HoldReply{}),
        sync::encode(sync::Referral{1, "127.0.0.1:1"})}},
      {[](std::string_view text) { return sync::encode(sync::decode_inventory(text)); },
       {sync::encode(inventory)}},
      {[](std::string_view text) { return sync::encode(sync::decode_catalog(text)); },
       {sync::encode(catalog)}},
  };
}

}  // namespace regroup::test
