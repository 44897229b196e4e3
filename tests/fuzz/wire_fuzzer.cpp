// Any line is refused or understood, and what is understood is safe to act on.

#include <cstdint>
#include <fstream>
#include <string_view>

#include "recovery/control/tls.hpp"
#include "recovery/control/wire.hpp"
#include "src/base/check.hpp"
#include "tests/support/protocol_samples.hpp"

namespace {

using namespace regroup;

template <class Message>
std::optional<Message> round_trip(std::string_view text, Message (*decode)(std::string_view)) {
  std::optional<Message> message;
  try {
    message = decode(text);
  } catch (const wire::Malformed&) {
    return std::nullopt;
  }
  const std::string again = wire::encode(*message);
  REGROUP_CHECK(wire::encode(decode(again)) == again);
  return message;
}

}  // namespace

/// Seeds the corpus, the first argument if that is a folder, with messages of today's format.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  using namespace protocol;
  if (*argc < 2) return 0;
  const View view = test::view_of(4, {.tp = 2});
  const Report report = test::reports_of(view, 10)[0];
  Hello hello = test::hello_from(1, test::policy_for(4));
  hello.peer.member = MemberId{2};
  const Decision decision{
      .reload = Reload{}, .transfers = {{0, 2}}, .delta = delta_between(&view, view)};
  const Heartbeat heartbeat{.stall = {{{.group = "tp", .awaited = {MemberId{1}}}}, {{}}},
                            .timings = {{.step = 1}}};
  int count = 0;
  for (const std::string& text :
       {wire::encode(MemberMessage(report)), wire::encode(MemberMessage(heartbeat)),
        wire::encode(MemberMessage(Rejoin{.hello = hello})),
        wire::encode(MemberMessage(LastDecision{decision, view})),
        wire::encode(CoordinatorMessage(decision)),
        wire::encode(CoordinatorMessage(Offer{0, view.shape, 4, 1})),
        wire::encode(EpochRecord::of(view))}) {
    std::ofstream(std::string((*argv)[1]) + "/sample" + std::to_string(++count)) << text;
  }
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  round_trip(text, wire::decode_member_message);
  round_trip(text, wire::decode_epoch);
  const auto order = round_trip(text, wire::decode_coordinator_message);
  if (const auto* decision = order ? std::get_if<protocol::Decision>(&*order) : nullptr) {
    protocol::View base;
    base.ranks.resize(4);
    static_cast<void>(apply_delta(&base, decision->delta));
  }
  static const TlsContext context("the key of this fuzzer");
  for (const auto role : {TlsSession::Role::client, TlsSession::Role::server}) {
    TlsSession session(context, role);
    REGROUP_CHECK(session.receive(text).empty());
    REGROUP_CHECK(session.state() != TlsSession::State::established);
  }
  return 0;
}
