// The wire format, TLS, and how a service treats callers that have not proven the key.

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "recovery/control/client.hpp"
#include "recovery/control/launcher_ipc.hpp"
#include "recovery/control/tls.hpp"
#include "recovery/control/wire.hpp"
#include "recovery/protocol/abridge.hpp"
#include "src/base/posix.hpp"
#include "src/base/user_key.hpp"
#include "tests/support/protocol_samples.hpp"

namespace regroup {
namespace {

using namespace protocol;
using Role = TlsSession::Role;
using State = TlsSession::State;

TEST(Wire, MessagesSurviveTheRoundTrip) {
  const View view = test::view_of(4, {.tp = 2});
  const Report report = test::reports_of(view, 10)[1];
  const auto back =
      std::get<Report>(wire::decode_member_message(wire::encode(MemberMessage(report))));
  EXPECT_EQ(back.declaration, report.declaration);
  EXPECT_EQ(back.holdings.at(1).range, report.holdings[1].range);

  const Decision decision{.fault = {.evidence = "two\nlines \xff"},
                          .delta = delta_between(nullptr, view)};
  const std::string text = wire::encode(CoordinatorMessage(decision));
  EXPECT_EQ(text.find('\n'), std::string::npos);
  EXPECT_EQ(apply_delta(nullptr, std::get<Decision>(wire::decode_coordinator_message(text)).delta),
            view);
  EXPECT_EQ(wire::decode_epoch(wire::encode(EpochRecord::of(view))), EpochRecord::of(view));
}

TEST(LauncherIpc, ALauncherThatIsLateGetsTheLastStatusOfAWorkerThatIsGone) {
  constexpr int updates = 20'000;  // A socket holds a few hundred messages.
  WorkerIpc launcher;
  for (const Rank rank : {1, 2}) {  // A process may join one job after another.
    ::setenv(launcher_variable, launcher.name().c_str(), 1);
    {
      LauncherIpc worker(Options{.rank = rank});
      ::unsetenv(launcher_variable);
      for (int i = 0; i < updates; ++i)
        worker.update([](WorkerStatus& status) { ++status.saved_bytes; });
    }
    EXPECT_TRUE(launcher.listen());
    EXPECT_EQ(launcher.status().rank, rank);
    EXPECT_EQ(launcher.status().saved_bytes, updates);
    EXPECT_FALSE(launcher.listen());
  }
}

TEST(Wire, AReportDoesNotGrowWithTheNumberOfTensors) {
  Report report{.declaration = {.complete = true}};
  for (std::uint32_t i = 0; i < 50'000; ++i) {
    report.declaration.states.push_back(
        {"w" + std::to_string(i), StateKind::replicated, "dp", DataType::float32, 100 + i});
    report.holdings.push_back(
        {i, no_stable_id, {i == 777 ? 64U : 0U, 100 + i}});  // One is damaged.
  }
  const std::vector<StateDeclaration> known = report.declaration.states;
  abridge(report, known);
  const std::string text = wire::encode(MemberMessage(report));
  EXPECT_LT(text.size(), 300U);

  Report back = std::get<Report>(wire::decode_member_message(text));
  Report too_many = back;
  ASSERT_TRUE(expand(back, known));
  EXPECT_EQ(back.declaration.states, known);
  ASSERT_EQ(back.holdings.size(), known.size());
  EXPECT_EQ(back.holdings[776].range, (Range{0, 876}));
  EXPECT_EQ(back.holdings[777].range, (Range{64, 877}));
  EXPECT_FALSE(expand(too_many, {known.begin(), known.end() - 1}));
}

TEST(Wire, TheKeyNeverTravels) {
  EXPECT_EQ(wire::encode(MemberMessage(Command{"secret"})).find("secret"), std::string::npos);
}

TEST(Wire, AnEpochRecordIsStoredAsEarlierReleasesStoredIt) {
  const EpochRecord epoch{2, 3, {MemberId{1}, MemberId{4}}, {}};
  EXPECT_EQ(wire::encode(epoch), "[5,0,[2,3,[1,4],[]]]");
}

TEST(Wire, NonsenseIsRefused) {
  EXPECT_NO_THROW(
      wire::decode_member_message("[8,6,[1]]"));  // The texts below have today's version.
  for (const std::string& text : std::vector<std::string>{
           "", "{}", "[1,5,[]]", "[8,99,[]]", "[8,-1,[]]", "[8,6,[]]", "[8,6,[1.5]]",
           "[8,6,[4294967296]]", "[8,8,[200,0]]", std::string(100'000, '[')}) {
    EXPECT_THROW(wire::decode_member_message(text), wire::Malformed) << text.substr(0, 40);
  }
  EXPECT_THROW(wire::decode_member_message(
                   wire::encode(MemberMessage(test::hello_from(2, test::policy_for(2))))),
               wire::Malformed);
  EXPECT_THROW(wire::decode_coordinator_message(
                   wire::encode(CoordinatorMessage(Decision{.transfers = {{0, 5}}}))),
               wire::Malformed);
}

TEST(Key, SignsAsRfc4231Does) {
  EXPECT_EQ(sign("Jefe", "what do ya want for nothing?"),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

/// Moves the pending bytes from one end to the other, and returns them. Appends the decrypted text
/// to `text`.
std::string carry(TlsSession& from, TlsSession& to, std::string* text = nullptr) {
  std::string bytes;
  from.take_output(bytes);
  const std::string read = to.receive(bytes);
  if (text != nullptr) *text += read;
  return bytes;
}

void handshake(TlsSession& client, TlsSession& server) {
  for (int flights = 0; flights < 3; ++flights) {
    carry(server, client);
    carry(client, server);
  }
}

TEST(Tls, HidesMessagesAndNoticesAChange) {
  const TlsContext context("secret");
  TlsSession client(context, Role::client);
  TlsSession server(context, Role::server);
  handshake(client, server);
  ASSERT_EQ(client.state(), State::established);
  ASSERT_EQ(server.state(), State::established);

  std::string text;
  client.send("the start-up log");
  EXPECT_EQ(carry(client, server, &text).find("start-up"), std::string::npos);
  EXPECT_EQ(text, "the start-up log");

  std::string bytes;
  server.send("a decision");
  server.take_output(bytes);
  bytes[8] ^= 1;
  EXPECT_EQ(client.receive(bytes), "");
  EXPECT_EQ(client.state(), State::failed);
}

TEST(TlsDeathTest, AThreadThatUsesItDoesNotCrashAnExit) {
  const auto program = [] {
    static std::atomic<int> made = 0;
    const auto make_for_ever = [] {
      for (;; ++made) const TlsContext context("secret");
    };
    for (int i = 0; i < 4; ++i) std::thread(make_for_ever).detach();
    while (made < 20) std::this_thread::yield();
    std::exit(0);
  };
  for (int i = 0; i < 20; ++i) EXPECT_EXIT(program(), testing::ExitedWithCode(0), "");
}

TEST(Tls, FailsOnBothEndsIfTheKeysDiffer) {
  const TlsContext ours("secret");
  const TlsContext theirs("other");
  TlsSession client(ours, Role::client);
  TlsSession server(theirs, Role::server);
  handshake(client, server);
  EXPECT_EQ(client.state(), State::failed);
  EXPECT_EQ(server.state(), State::failed);
}

/// A plain socket to a service of this test. Empty if it is refused.
Fd call(const Service& service) {
  Fd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const timeval timeout{60, 0};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  const sockaddr_in to{AF_INET, htons(service.address().port), {htonl(INADDR_LOOPBACK)}};
  const bool connected =
      ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) == 0;
  return connected ? std::move(socket) : Fd();
}

bool is_dropped(const Fd& socket) {
  std::array<char, 256> bytes{};
  ssize_t count = 1;
  while (count > 0) count = ::read(socket.get(), bytes.data(), bytes.size());
  return count == 0 || errno == ECONNRESET;
}

bool obeys(const Address& address, const std::string& key) {
  return send_command(address, {key, Command::Verb::pause}).granted;
}

TEST(Service, ObeysOnlyCallersWithTheKey) {
  const Service service({"localhost"}, "secret");
  EXPECT_THROW(obeys(service.address(), "guess"), std::runtime_error);
  EXPECT_THROW(obeys(service.address(), ""), std::runtime_error);
  EXPECT_TRUE(obeys({"localhost", service.address().port}, "secret"));
}

TEST(Service, WithNoKeyUsesTheUsersPrivateKey) {
  const Service service({"localhost"}, "");
  EXPECT_TRUE(obeys(service.address(), ""));
  EXPECT_TRUE(obeys(service.address(), user_key()));
  EXPECT_GE(user_key().size(), 32U);
  EXPECT_THROW(obeys(service.address(), "another user's"), std::runtime_error);
}

TEST(Service, ListensOnIpv6) {
  std::optional<Service> service;
  try {
    service.emplace(Address{"::1"}, "");
  } catch (const std::system_error& error) {
    GTEST_SKIP() << error.what();
  }
  EXPECT_TRUE(obeys(service->address(), ""));
}

TEST(Service, AnyAddressButLoopbackNeedsAKey) {
  // resolve() opens no socket, and every listener and caller goes through it.
  EXPECT_THROW(resolve({"0.0.0.0", 1}, ""), UsageError);
  EXPECT_EQ(resolve({"0.0.0.0", 1}, "secret").host, "0.0.0.0");
}

TEST(Service, DropsStrayAndOversizedCallers) {
  const Service service({"127.0.0.1"}, "secret");
  for (const std::string& text : {std::string("GET / HTTP/1.1\r\n\r\n"), std::string(1000, 'x')}) {
    const Fd socket = call(service);
    ASSERT_GT(::send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL), 0);
    EXPECT_TRUE(is_dropped(socket));
  }
  EXPECT_TRUE(obeys(service.address(), "secret"));
}

TEST(Service, SilentCallersCrowdNobodyOut) {
  const Service service({"127.0.0.1"}, "secret");
  std::vector<Fd> crowd(EventLoop::max_handshakes + 10);
  for (Fd& socket : crowd) socket = call(service);
  EXPECT_TRUE(obeys(service.address(), "secret"));
  char byte = 0;
  EXPECT_EQ(::recv(crowd.front().get(), &byte, 1, MSG_DONTWAIT), 0);
}

TEST(Service, AForkedChildDoesNotKeepItsEndpointOpen) {
  Service service({"127.0.0.1"}, "secret");
  std::array<int, 2> started{};
  ASSERT_EQ(::pipe(started.data()), 0);
  const Fd from_child(started[0]);
  const Fd to_parent(started[1]);
  const pid_t child = ::fork();
  ASSERT_GE(child, 0);
  char byte = 0;
  if (child == 0) ::_exit(::write(to_parent.get(), &byte, 1) == 1 ? ::pause() : 1);
  EXPECT_EQ(::read(from_child.get(), &byte, 1), 1);
  service.stop();
  EXPECT_FALSE(call(service));
  ::kill(child, SIGKILL);
  ::waitpid(child, nullptr, 0);
}

TEST(EtcdUrl, ListsServersAndAJob) {
  const EtcdUrl url = parse_etcd_url("etcd://a:1,[::1]:2/team/job");
  EXPECT_EQ(to_string(url.endpoints.at(1)), "[::1]:2");
  EXPECT_EQ(url.job, "team/job");
  for (const char* text :
       {"", "etcd://a:1", "etcd://a:1/", "etcd:///job", "etcd://a:1,/job", "http://a:1/job"}) {
    EXPECT_THROW(parse_etcd_url(text), UsageError) << text;
  }
}

}  // namespace
}  // namespace regroup
