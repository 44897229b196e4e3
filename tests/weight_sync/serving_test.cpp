// What a sender and a receiver do when the other side is stale, gone or unreasonable.

#include <sys/resource.h>

#include <atomic>

#include "adapters/weight_sync/download.hpp"
#include "adapters/weight_sync/sender_pool.hpp"
#include "adapters/weight_sync/server.hpp"
#include "adapters/weight_sync/snapshot.hpp"
#include "adapters/weight_sync/wire.hpp"
#include "recovery/control/connection.hpp"
#include "regroup/logging.hpp"
#include "src/base/checksum.hpp"
#include "tests/weight_sync/fixture.hpp"

namespace regroup {
namespace {

template <class Condition>
bool comes_true(const Condition& condition) {
  for (const auto end = sync::Clock::now() + 30s; !condition(); std::this_thread::sleep_for(1ms)) {
    if (sync::Clock::now() > end) return false;
  }
  return true;
}

/// Servers, and raw connections to them that send whatever messages a test chooses.
class Serving : public Layouts {
 protected:
  struct Caller {
    std::shared_ptr<Connection> connection;
    std::atomic<int> received = 0;
    std::atomic<bool> is_closed = false;
  };

  Serving() { loop_.start("callers"); }
  ~Serving() override {
    loop_.stop([this] {
      for (Caller& caller : callers_) caller.connection->close();
    });
  }

  sync::Server& serve(std::int64_t stamp) {
    sync::Server& server = servers_.emplace_back(sync::Settings(options_));
    server.offer({.stamp = stamp, .run = 1, .identity = stamp}, nullptr, nullptr);
    return server;
  }

  Caller& call(const std::vector<sync::Message>& messages) {
    Caller& caller = callers_.emplace_back();
    loop_.post([this, &caller, messages] {
      caller.connection = loop_.dial(parse_address(options_.address));
      caller.connection->start({[&](std::string_view) { ++caller.received; },
                                [&](auto, const auto&) { caller.is_closed = true; }});
      for (const sync::Message& message : messages) caller.connection->send(encode(message));
    });
    return caller;
  }

  std::list<sync::Server> servers_;
  EventLoop loop_{"the key of this test"};  // It must outlive its connections.
  std::list<Caller> callers_;
};

TEST_F(Serving, ASenderThatNeverOfferedAVersionIsGivenUpOnceTheJobHasGoneOn) {
  options_.timeout = 20s;
  serve(3);  // The first server takes the public address.
  for (const std::int64_t last_offered : {1, 0}) {
    sync::ReceivePlan plan;
    plan.catalog.tensors = {{"w", DataType::int8, {4}, 0, {{{0, 4}}}}};
    plan.catalog.senders = {{to_string(serve(last_offered).endpoint()), ""}};
    plan.needs = {{.bucket = {.holders = {0}}, .bytes = 4}};
    sync::SenderPool pool{sync::Settings(options_)};
    Mapping staging;
    sync::Download download(pool, plan, {.stamp = 2, .run = 1}, staging);
    EXPECT_THAT([&] { download.run({}); },
                testing::ThrowsMessage<sync::Unavailable>(testing::HasSubstr("has gone on")));
  }
}

TEST_F(Serving, AReceiverThatGivesUpAVersionTurnsToTheNextWithoutBeingWoken) {
  options_.timeout = 1h;
  sync::Server& ahead = serve(1);
  const sync::Server& behind = serve(1);
  const std::string machine = ahead.settings().machine;
  const auto offer = [&](std::int64_t stamp, const std::string& name) {
    const std::string text =
        encode(sync::TensorCatalog{.tensors = {{name, DataType::float32, {}, 0, {{{0, 1}}}}},
                                   .replica_sets = {{0, 1}},
                                   .senders = {{to_string(ahead.endpoint()), machine},
                                               {to_string(behind.endpoint()), machine}},
                                   .copies = 2});
    ahead.offer({stamp, 1, stamp, stamp, checksum(text.data(), text.size())},
                std::make_shared<const std::string>(encode(sync::CatalogText{text})),
                sync::allocate_snapshot(4096));
  };

  // The snapshot is blank, which leaves the receiver to wait for the sender that is behind.
  offer(2, "w");
  std::atomic<bool> has_given_up = false;
  set_log_sink([&](LogLevel /*level*/, std::string_view line) {
    if (line.ends_with("is damaged")) offer(3, "renamed");
    if (line.starts_with("cannot get version 2")) has_given_up = true;
  });
  WeightReceiver receiver({scalar("w")}, options_);
  EXPECT_THAT([&] { receiver.update(1h); },
              testing::ThrowsMessage<UsageError>(testing::HasSubstr("missing: w")));
  set_log_sink({});
  EXPECT_TRUE(has_given_up);
}

TEST_F(Serving, AReceiverLooksPastMembersThatHaveLostTheirRanks) {
  options_.timeout = 400ms;
  std::set<std::string> endpoints;
  for (int spare = 0; spare < 6; ++spare) endpoints.insert(to_string(serve(1).endpoint()));
  endpoints.insert(to_string(serve(2).endpoint()));
  sync::SenderPool pool{sync::Settings(options_)};
  const auto is_offered = [&](std::int64_t stamp) {
    const auto offer = pool.latest();
    return offer && offer->notice.stamp == stamp;
  };
  ASSERT_TRUE(comes_true([&] { return is_offered(1); }));
  pool.set_endpoints(endpoints);
  ASSERT_TRUE(comes_true([&] { return is_offered(2); }));
  pool.report_switch(2);
  EXPECT_TRUE(comes_true([&] { return servers_.back().switched().size() == 1; }));
}

TEST_F(Serving, AMemberThatKeepsTheAddressWithoutARankSendsReceiversOn) {
  options_.timeout = 1h;
  serve(1);
  sync::SenderPool early{sync::Settings(options_)};
  ASSERT_TRUE(comes_true([&] { return early.latest().has_value(); }));
  serve(2).redirect_receivers_here();
  EXPECT_TRUE(comes_true([&] { return early.latest()->notice.stamp == 2; }));

  sync::SenderPool late{sync::Settings(options_)};
  std::optional<sync::SenderPool::Publication> first;
  ASSERT_TRUE(comes_true([&] { return (first = late.latest()).has_value(); }));
  EXPECT_EQ(first->notice.stamp, 2);
}

TEST_F(Serving, AReceiverThatIsGoneCountsOnlyIfItSaidGoodbye) {
  const sync::Server& server = serve(1);
  const auto becomes = [&](const std::vector<std::uint64_t>& names) {
    return comes_true([&] { return server.switched() == names; });
  };
  Caller& killed = call({sync::Handshake{.receiver_id = 5, .timeout = 1h}, sync::Switched{1}});
  EXPECT_TRUE(becomes({5}));
  loop_.post([&] { killed.connection->close(); });
  EXPECT_TRUE(becomes({}));

  const Caller& silent =
      call({sync::Handshake{.receiver_id = 6, .timeout = 1ns}, sync::Switched{1}, sync::Ping{}});
  EXPECT_TRUE(comes_true([&] { return silent.received >= 3; }));
  EXPECT_TRUE(becomes({}));

  {
    sync::SenderPool orderly{sync::Settings(options_)};
    orderly.report_switch(1);
    EXPECT_TRUE(comes_true([&] { return server.switched().size() == 1; }));
  }
  EXPECT_EQ(server.switched().size(), 1);
}

TEST_F(Serving, AnOversizedMessageEndsItsConnection) {
  serve(1);
  const Caller& caller = call({sync::Complaint{std::string(64 << 10, 'x')}});
  EXPECT_TRUE(comes_true([&] { return caller.is_closed.load(); }));
}

TEST_F(Serving, ReceiversGetOnlyHalfOfTheDescriptors) {
  options_.transport = Transport::automatic;
  rlimit limit{};
  ASSERT_EQ(::getrlimit(RLIMIT_NOFILE, &limit), 0);
  const rlimit low{128, limit.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &low), 0);
  serve(1);
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &limit), 0);
  for (int i = 0; i < 70; ++i) call({});
  const auto is_answered = [](const Caller& each) { return each.received != 0 || each.is_closed; };
  ASSERT_TRUE(comes_true([&] { return std::ranges::all_of(callers_, is_answered); }));
  EXPECT_EQ(std::ranges::count_if(callers_, [](const Caller& each) { return each.received != 0; }),
            64);
}

TEST(Wire, RefusesWhatNoHealthyPeerSends) {
  EXPECT_NO_THROW(sync::decode_message("[2,7,[1]]"));  // The texts below have today's version.
  for (const char* text : {"", "[]", "[1,0,[0,0,\"\",0]]", "[2,99,[]]", "[2,1,[1]]",
                           "[2,7,[\"x\"]]", "[2,9,[\"\\u20ac\"]]", "[2,11,[2,\"nowhere\"]]"}) {
    EXPECT_THROW(sync::decode_message(text), sync::Malformed) << text;
  }
  const sync::TensorCatalog good{.tensors = {{"w", DataType::int8, {4}, 0, {{{0, 4}}}}},
                                 .replica_sets = {{0}},
                                 .senders = {{"127.0.0.1:1", ""}}};
  EXPECT_EQ(sync::decode_catalog(encode(good)).tensors.at(0).name, "w");
  std::vector<sync::TensorCatalog> bad(5, good);
  bad[0].replica_sets = {{1}};
  bad[1].tensors[0].shards[0].replica_set = 1;
  bad[2].tensors[0].shards[0].range.end = 5;
  bad[3].tensors[0].axis = 3;
  bad[4].senders[0].endpoint = "nowhere";
  for (const auto& catalog : bad)
    EXPECT_THROW(sync::decode_catalog(encode(catalog)), sync::Malformed);
}

}  // namespace
}  // namespace regroup
