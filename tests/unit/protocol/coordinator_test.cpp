// Scripted exchanges of messages with a coordinator. tests/sim covers their interleavings.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "recovery/protocol/coordinator/role.hpp"
#include "recovery/protocol/member/follower.hpp"
#include "tests/support/protocol_samples.hpp"

namespace regroup::protocol {
namespace {

using namespace std::chrono_literals;
using Reason = Terminated::Reason;
using Verb = Command::Verb;

/// Four ranks on four hosts, after step 10.
class Conversation : public testing::Test {
 protected:
  void SetUp() override { start({}); }

  void start(std::optional<EpochRecord> epoch) {
    role.emplace(std::move(epoch));
    for (Rank rank = 0; rank < 4; ++rank) role->greet(hello(rank), now);
    view = {};
    last = take<Decision>(1).value();
    last.view = view = apply_delta(nullptr, last.delta).value();
    messages.clear();
  }

  Hello hello(std::optional<Rank> rank) const {
    return test::hello_from(rank, policy, "host" + std::to_string(rank.value_or(9)));
  }

  Coordinator& leader() { return *role->leader(); }

  void collect() {
    Effects effects = role->effects();
    for (auto& each : test::addressed_messages(effects)) messages.push_back(std::move(each));
    if (effects.proposal) proposal = effects.proposal;
  }

  /// Removes and returns the first message of that kind that has been sent to `member`.
  template <class Kind>
  std::optional<Kind> take(int member) {
    collect();
    for (auto message = messages.begin(); message != messages.end(); ++message) {
      if (message->first != MemberId(member) || !std::holds_alternative<Kind>(message->second))
        continue;
      Kind found = std::get<Kind>(message->second);
      messages.erase(message);
      return found;
    }
    return std::nullopt;
  }

  /// Makes member 1's decision the current one.
  bool decided() {
    const std::optional<Decision> decision = take<Decision>(1);
    if (!decision) return false;
    last = *decision;
    last.view = view = apply_delta(&view, decision->delta).value();
    messages.clear();
    return true;
  }

  void send(int member, MemberMessage message) {
    role->receive(MemberId(member), std::move(message), now);
  }

  void report(const std::vector<int>& members, const std::optional<Fault>& fault = {},
              const std::vector<MemberId>& unreachable = {}, std::int64_t step = 10) {
    for (const int member : members) {
      Report report = test::reports_of(view, step)[view.index_of(MemberId(member)).value()];
      report.fault = fault;
      report.unreachable = unreachable;
      send(member, report);
    }
  }

  /// Lets `time` pass, with heartbeats from the members that are `alive`.
  void pass(Duration time, const std::vector<int>& alive) {
    for (const Time end = now + time; now < end;) {
      now += policy.heartbeat_interval();
      for (const int member : alive) send(member, Heartbeat{10});
      role->tick(now);
    }
    collect();
    std::erase_if(messages, [](const auto& message) {
      return std::holds_alternative<Alive>(message.second);
    });
  }

  /// The member reports a timeout, after waiting that long for another in a group of its own.
  void time_out(int member, int awaited, Duration waited) {
    Report report = test::reports_of(view, 10)[member - 1];
    report.fault = Fault{Cause::timeout, view.generation, MemberId(awaited), awaited - 1, "late"};
    report.stall.waits.push_back({{member}, 1, "group", "barrier", {MemberId(awaited)}, waited});
    send(member, report);
  }

  Admission rejoin(int member, const View& known, bool has_valid_lease,
                   const CoordinatorState& coordinator_state = {}) {
    Hello again = hello(member - 1);
    again.peer.member = MemberId(member);
    return role->greet(Rejoin{.hello = again,
                              .view = known.stamp(),
                              .admitted = true,
                              .has_valid_lease = has_valid_lease,
                              .coordinator_state = coordinator_state},
                       now);
  }

  Policy policy = [] {
    Policy brief = test::policy_for(4);
    brief.op_timeout = 30s;
    return brief;
  }();
  Time now = 1s;
  std::optional<CoordinatorRole> role;
  View view;
  Decision last;
  std::vector<std::pair<MemberId, CoordinatorMessage>> messages;
  std::optional<EpochRecord> proposal;
};

TEST(Heartbeats, AreRarerInALargeJobButNeverTooRareForTheTimeout) {
  const auto interval = [](int world, Duration timeout = 5s) {
    return Policy{.world_size = world, .heartbeat_timeout = timeout}.heartbeat_interval();
  };
  EXPECT_EQ(interval(2), 156250us);
  EXPECT_EQ(interval(2, 1s), 40ms);
  EXPECT_EQ(interval(2, 1h), 160ms);
  EXPECT_EQ(interval(128), 320ms);
  EXPECT_EQ(interval(max_ranks), 500ms);
}

TEST_F(Conversation, ADeathStopsAllAndTheDecisionWaitsForEveryReport) {
  role->lose(MemberId{4}, "gone", now);
  EXPECT_EQ(take<Stop>(2).value().fault.rank, 3);
  report({1, 2});
  EXPECT_FALSE(decided());
  report({3});
  ASSERT_TRUE(decided());
  EXPECT_EQ(view.world(), 3);
}

TEST_F(Conversation, AFailureAfterACallIsJudgedOnceThePeersHaveLeftThatCall) {
  const Position closed{10, 1};
  const auto report_at = [&](int member, Activity activity, Progress progress) {
    Report report = test::reports_of(view, 10)[member - 1];
    report.fault = Fault{Cause::application, view.generation, MemberId{1}, 0, "it threw"};
    report.activity = activity;
    report.progress = progress;
    send(member, report);
  };
  send(1, ProgramFailure{ProgramFailure::Site::between_calls, "it threw", 10});
  report_at(1, Activity::raw, {closed});
  for (const int member : {2, 3, 4}) report_at(member, Activity::stepping, {{10}, closed});
  EXPECT_FALSE(decided());
  for (const int member : {2, 3, 4}) {
    EXPECT_EQ(take<Offer>(member).value().position, closed);
    report_at(member, Activity::finished, {closed});
  }
  EXPECT_EQ(leader().outcome().value().reason, Reason::finished);
}

TEST_F(Conversation, ASilentMemberIsEvictedAndItsLaterMessagesAreDropped) {
  const View old = view;
  pass(policy.heartbeat_timeout + 2 * policy.heartbeat_interval(), {1, 2, 3});
  EXPECT_EQ(take<End>(4).value().reason, Reason::evicted);
  send(4, test::reports_of(view, 11)[3]);
  report({1, 2, 3});
  ASSERT_TRUE(decided());
  EXPECT_EQ(last.position.step, 10);
  send(4, End{Reason::mismatch});
  EXPECT_EQ(std::get<End>(std::get<CoordinatorMessage>(rejoin(4, old, true))).reason,
            Reason::evicted);
  EXPECT_FALSE(leader().outcome());
}

TEST_F(Conversation, AWaitForARankThatHasFinishedIsAFaultOnlyIfItLasts) {
  Report finished = test::reports_of(view, 10)[1];
  finished.activity = Activity::finished;
  send(2, finished);
  const Heartbeat waiting{.step = 10, .awaited = {MemberId(2)}};
  send(1, waiting);
  EXPECT_FALSE(take<Stop>(1));
  pass(policy.heartbeat_timeout + 1s, {1, 2, 3, 4});
  send(1, waiting);
  EXPECT_EQ(take<Stop>(1).value().fault.member, MemberId(2));
}

TEST_F(Conversation, ASecondProcessForARankIsRefusedUnlessTheFirstStaysSilent) {
  for (const Rank rank : {1, 2}) role->greet(hello(rank), now);
  pass(policy.heartbeat_timeout + 1s, {1, 2, 4, 5, 6});
  EXPECT_EQ(take<End>(5).value().reason, Reason::refused);
  EXPECT_FALSE(take<End>(6));
}

TEST_F(Conversation, ADeadRanksDelayedHeartbeatsDoNotGetItsReplacementRefused) {
  role->greet(hello(1), now);
  pass(1s, {1, 3, 4, 5});
  for (int delayed = 0; delayed < 3; ++delayed) send(2, Heartbeat{10});
  pass(1s, {1, 3, 4, 5});
  EXPECT_FALSE(take<End>(5));
}

TEST_F(Conversation, TheReplacementOfALeavingRankIsNoDuplicate) {
  role->greet(hello(1), now);
  send(2, Heartbeat{.step = 10, .leaving = true});
  send(2, Heartbeat{.step = 10, .leaving = true});
  EXPECT_FALSE(take<End>(5));
}

TEST_F(Conversation, AStepThatKeepsFailingStopsTheJobHoweverManyHaveFailedBefore) {
  const auto fail_after = [&](std::int64_t step) {
    report({1, 2, 3, 4}, Fault{Cause::application, view.generation, MemberId(1), 0}, {}, step);
    return decided() && last.action == Decision::Action::resume;
  };
  for (std::int64_t step = 100; step < 300; ++step) ASSERT_TRUE(fail_after(step));
  for (int time = 0; time < 3; ++time) ASSERT_TRUE(fail_after(10));  // As after a roll-back.
  EXPECT_FALSE(fail_after(10));
}

TEST_F(Conversation, AFirstStepThatOnlyTheDeadHaveCommittedIsDoneAgain) {
  send(4, Heartbeat{1});
  role->lose(MemberId{4}, "gone", now);
  for (const int member : {1, 2, 3}) send(member, test::reports_of(view, 0)[member - 1]);
  ASSERT_TRUE(decided());
  EXPECT_TRUE(last.reload.value().may_start_afresh);
}

TEST_F(Conversation, ALeaverStaysThroughAStartUpThatNeedsEveryRank) {
  send(2, Heartbeat{.leaving = true});
  for (const int member : {1, 2, 3, 4}) {
    Report report = test::reports_of(view, 0)[member - 1];
    report.needs_full_size = true;
    send(member, report);
  }
  ASSERT_TRUE(decided());
  EXPECT_EQ(last.action, Decision::Action::resume);
  EXPECT_EQ(view.world(), 4);

  report({1, 2, 3, 4}, {}, {}, 1);
  ASSERT_TRUE(decided());
  EXPECT_FALSE(view.has_rank(MemberId(2)));
}

TEST_F(Conversation, NewcomersSkipTheStartUpThoughNoRankIsLeft) {
  policy.checkpoint_dir = "saved";
  start({});
  send(1, Heartbeat{10});
  role->greet(hello(std::nullopt), now);
  for (const int member : {1, 2, 3, 4}) role->lose(MemberId(member), "gone", now);
  ASSERT_TRUE(take<Offer>(5));
  send(5, Report{.activity = Activity::section});
  EXPECT_EQ(take<Offer>(5).value().position.step, 1);
}

TEST_F(Conversation, APauseOfTheCoordinatorEvictsNobody) {
  role->tick(now += 10 * policy.heartbeat_timeout);
  EXPECT_EQ(leader().members().size(), 4U);
}

TEST_F(Conversation, WithEveryRankSilentNothingGoesOn) {
  role->greet(hello(std::nullopt), now);
  pass(55s, {5});
  EXPECT_EQ(leader().members().size(), 5U);
  pass(5s + 3 * policy.heartbeat_timeout, {5});
  EXPECT_EQ(leader().outcome().value().reason, Reason::stopped);
}

TEST_F(Conversation, ASilentMajorityIsWaitedForButOneSilentRankIsNot) {
  pass(30s, {1});
  pass(2 * policy.heartbeat_timeout, {1, 2, 3, 4});
  EXPECT_FALSE(take<Stop>(1));
  pass(2 * policy.heartbeat_timeout, {1, 2, 3});
  EXPECT_EQ(take<Stop>(1).value().fault.member, MemberId(4));
}

TEST_F(Conversation, TheSilentHoldersOfALastCopyAreEvictedLateAndLeftAlive) {
  for (const int member : {1, 2, 3, 4}) send(member, test::reports_of(view, 10)[0].declaration);
  pass(55s, {2, 4});  // Ranks 0 and 2 hold the same shards.
  EXPECT_EQ(leader().members().size(), 4U);
  pass(10s, {2, 4});
  EXPECT_TRUE(take<End>(1).value().save);
  EXPECT_TRUE(take<End>(3).value().save);
  EXPECT_FALSE(take<Kill>(2) || take<Kill>(4));
}

TEST_F(Conversation, AStepThatKeepsFailingEndsInAnEmergencyCheckpoint) {
  for (int tries = 0; tries < 4; ++tries) {
    EXPECT_NE(last.action, Decision::Action::emergency_checkpoint);
    report({1, 2, 3, 4}, Fault{Cause::application});
    ASSERT_TRUE(decided());
  }
  EXPECT_EQ(last.action, Decision::Action::emergency_checkpoint);
  for (const int member : {1, 2, 3}) send(member, Saved{});
  EXPECT_FALSE(leader().outcome());
  send(4, Saved{});
  EXPECT_EQ(leader().outcome().value().reason, Reason::stopped);
}

TEST_F(Conversation, OnlyTheRootOfAHangIsEvictedThoughAnotherStillComputes) {
  time_out(1, 2, policy.op_timeout);
  EXPECT_EQ(take<Stop>(2).value().fault.member, MemberId::none);
  time_out(2, 4, policy.op_timeout);
  pass(policy.heartbeat_timeout + 2 * policy.heartbeat_interval(), {1, 2, 3, 4});
  ASSERT_TRUE(take<DumpStack>(4));
  EXPECT_FALSE(take<End>(4));
  send(4, Backtrace{"#0 stuck()"});
  EXPECT_EQ(take<End>(4).value().reason, Reason::evicted);
  role->lose(MemberId{4}, "it was killed", now);

  pass(3 * policy.heartbeat_timeout, {1, 2, 3});
  EXPECT_FALSE(take<DumpStack>(3));
  report({3});
  ASSERT_TRUE(decided());
  EXPECT_EQ(view.world(), 3);
  EXPECT_EQ(last.fault.cause, Cause::hung);
  EXPECT_EQ(last.fault.rank, 3);
  EXPECT_THAT(role->status(now).faults, testing::ElementsAre(testing::Pair("hung", 1)));
}

TEST_F(Conversation, AHungMemberThatGivesNoStackIsEvictedAllTheSame) {
  role->lose(MemberId{4}, "gone", now);
  report({1, 2});
  pass(policy.op_timeout + 100ms, {1, 2, 3});
  EXPECT_TRUE(take<DumpStack>(3));
  pass(4s, {1, 2, 3});
  EXPECT_EQ(take<End>(3).value().reason, Reason::evicted);
}

TEST_F(Conversation, ALatecomerIsNamedAndKeepsItsRank) {
  time_out(1, 2, policy.op_timeout);
  time_out(2, 3, policy.op_timeout);
  report({3, 4});
  ASSERT_TRUE(decided());
  EXPECT_EQ(view.world(), 4);
  EXPECT_EQ(last.fault.cause, Cause::timeout);
  EXPECT_EQ(last.fault.rank, 2);
}

TEST_F(Conversation, ACycleEndsTheJob) {
  time_out(1, 2, policy.op_timeout);
  time_out(2, 1, 1s);
  report({3, 4});
  EXPECT_FALSE(decided());
  EXPECT_EQ(leader().outcome().value().reason, Reason::mismatch);
}

TEST_F(Conversation, ALongPhaseExtendsAllDeadlinesIncludingItsMembersToReport) {
  const auto evaluate = [&] { send(3, Heartbeat{.long_phase = "evaluation", .extension = 1h}); };
  evaluate();
  send(1, Heartbeat{});
  EXPECT_EQ(take<Alive>(1).value().extension, 1h);
  role->lose(MemberId{4}, "gone", now);
  report({1, 2});
  for (const Time end = now + 2 * policy.op_timeout; now < end;) {
    evaluate();
    pass(policy.heartbeat_interval(), {1, 2});
  }
  EXPECT_FALSE(take<DumpStack>(3));
  report({3});
  EXPECT_TRUE(decided());
}

TEST_F(Conversation, AStragglerLeavesOnlyOnceASpareIsReady) {
  policy.replace_stragglers = true;
  start({});
  const Declaration declaration = test::reports_of(view, 10)[0].declaration;
  for (const int member : {1, 2, 3, 4}) send(member, declaration);
  for (int step = 1; step <= Stragglers::naming_score; ++step) {
    for (const int member : {1, 2, 3, 4}) {
      send(member, Heartbeat{.step = step, .timings = {{0, step, 1, {member == 3 ? 13ms : 10ms}}}});
    }
  }
  EXPECT_EQ(role->status(now).members.at(2).late, 3ms);
  pass(1s, {1, 2, 3, 4});
  role->greet(hello(std::nullopt), now);
  pass(1s, {1, 2, 3, 4, 5});
  EXPECT_EQ(take<Offer>(5).value().rank, 2);
  EXPECT_FALSE(take<Offer>(5));
  EXPECT_FALSE(take<Yield>(1));

  send(5, Report{.declaration = declaration});
  pass(100ms, {1, 2, 3, 4, 5});
  EXPECT_TRUE(take<Yield>(1));
  report({1, 2, 3, 4});
  ASSERT_TRUE(decided());
  EXPECT_EQ(view.peer(2).member, MemberId{5});
  EXPECT_EQ(view.donors.at(0).member, MemberId{3});
}

TEST_F(Conversation, WarmSparesBuildOnlyOnceEveryPartOfTheModelHasOne) {
  policy.warm_spares = true;
  start({});
  view.shape = Mesh(4, {.tp = 2}).shape();
  for (const int member : {1, 2, 3, 4}) {
    send(member, test::reports_of(view, 10)[member - 1].declaration);
    send(member, Heartbeat{.step = 1});
  }
  role->greet(hello(std::nullopt), now);
  pass(100ms, {1, 2, 3, 4, 5});
  EXPECT_FALSE(take<Offer>(5));
  role->greet(hello(std::nullopt), now);
  pass(100ms, {1, 2, 3, 4, 5, 6});
  EXPECT_EQ(take<Offer>(5).value().rank, 2);
  EXPECT_EQ(take<Offer>(6).value().rank, 3);

  for (const int member : {5, 6}) {
    send(member, Report{.declaration = test::reports_of(view, 10)[member - 3].declaration});
  }
  pass(100ms, {1, 2, 3, 4, 5, 6});
  EXPECT_FALSE(take<Yield>(1));
  role->lose(MemberId{2}, "gone", now);
  report({1, 3, 4});
  ASSERT_TRUE(decided());
  for (const Rank rank : {0, 2, 3}) EXPECT_EQ(view.peer(rank).member, MemberId(rank + 1));
  EXPECT_EQ(view.peer(1).member, MemberId{6});
}

TEST_F(Conversation, ASpareWithNoDeviceIsSentAwayOnceTheRanksUseTheirs) {
  start({});
  Hello spare = hello(std::nullopt);
  spare.device = Options::no_device;
  role->greet(spare, now);
  role->greet(hello(std::nullopt), now);
  pass(100ms, {1, 2, 3, 4, 5, 6});
  EXPECT_FALSE(take<End>(5));
  send(1, Heartbeat{.step = 10, .uses_device = true});
  EXPECT_EQ(take<End>(5).value().reason, End::Reason::refused);
  EXPECT_FALSE(take<End>(6));
}

TEST_F(Conversation, StatusFollowsARecovery) {
  send(1, test::reports_of(view, 10)[0].declaration);
  pass(100ms, {1, 2, 3, 4});
  trace::Status status = role->status(now);
  EXPECT_EQ(status.state, "training");
  EXPECT_EQ(status.step, 10);
  EXPECT_EQ(status.mesh.at("dp"), 4);
  EXPECT_EQ(status.member_losses, 1);

  role->lose(MemberId{4}, "gone", now);
  report({1, 2, 3});
  EXPECT_EQ(role->status(now).state, "recovering");
  EXPECT_EQ(role->status(now).member_losses, 0);
  now += 20ms;
  send(1, Resumed{1, 10});
  status = trace::parse_status(role->command({.verb = Verb::status}, now).text);
  EXPECT_EQ(status.members.size(), 3U);
  EXPECT_EQ(status.wanted_world, 4);
  EXPECT_EQ(status.host_losses, 1);
  EXPECT_EQ(status.recoveries, 1);
  EXPECT_EQ(role->status(now).recovery_time, 20ms);
}

TEST_F(Conversation, StatusPromisesNoCopiesWhileAResizeMovesThem) {
  send(1, test::reports_of(view, 10)[0].declaration);
  role->command({.verb = Verb::drain, .rank = 2}, now);
  EXPECT_EQ(role->status(now).member_losses, 1);
  report({1, 2, 3, 4});
  ASSERT_TRUE(decided());
  EXPECT_EQ(role->status(now).member_losses, 0);
}

TEST_F(Conversation, APausedJobStillRecovers) {
  role->command({.verb = Verb::pause}, now);
  EXPECT_TRUE(take<Yield>(3));
  report({1, 2, 3, 4});
  pass(1s, {1, 2, 3, 4});
  EXPECT_FALSE(decided());
  role->lose(MemberId{4}, "gone", now);
  ASSERT_TRUE(decided());
  EXPECT_TRUE(last.hold);
  report({1, 2, 3});
  role->command({.verb = Verb::proceed}, now);
  ASSERT_TRUE(decided());
  EXPECT_FALSE(last.hold);
}

TEST_F(Conversation, ADrainedRankDonatesAndThenLeaves) {
  role->command({.verb = Verb::drain, .rank = 2}, now);
  report({1, 2, 3, 4});
  ASSERT_TRUE(decided());
  EXPECT_EQ(view.donors.at(0).member, MemberId{3});
  send(3, Report{.generation = view.generation});
  EXPECT_EQ(take<End>(3).value().reason, Reason::drained);
}

TEST_F(Conversation, OtherOptionsAndBadDevicesAreRefused) {
  Hello newcomer = hello(std::nullopt);
  newcomer.device = "gpu0";
  const auto id = std::get<MemberId>(role->greet(newcomer, now));
  role->receive(id, BadDevice{}, now);
  role->lose(id, "gone", now);
  EXPECT_TRUE(std::holds_alternative<CoordinatorMessage>(role->greet(newcomer, now)));
  newcomer.device = "gpu1";
  EXPECT_TRUE(std::holds_alternative<MemberId>(role->greet(newcomer, now)));
  newcomer.policy.replicas = 3;
  EXPECT_EQ(std::get<End>(std::get<CoordinatorMessage>(role->greet(newcomer, now))).reason,
            Reason::refused);
}

TEST_F(Conversation, ALocalPeerIsAskedToKillAnExcludedMember) {
  role->greet(test::hello_from(std::nullopt, policy, "host3"), now);
  pass(policy.heartbeat_timeout + 2 * policy.heartbeat_interval(), {1, 2, 3, 5});
  EXPECT_EQ(take<Kill>(5).value().member, MemberId{4});
}

TEST_F(Conversation, ALinkThatKeepsBeingLostCostsOneEndEvenIfProbesSucceed) {
  constexpr int flaps = 10;  // They cost nothing, as they are over within the timeout.
  for (int round = 0; round <= flaps; ++round) {
    if (round == flaps) pass(policy.heartbeat_timeout + 1s, {1, 2, 3, 4});
    report({2}, Fault{Cause::link}, {MemberId{3}});
    report({1, 3, 4});
    for (int rounds = 0; rounds < 2; ++rounds) {
      for (const int member : {2, 3}) {
        if (take<ProbeRequest>(member)) send(member, ProbeReply{});
      }
    }
    ASSERT_EQ(decided(), round < flaps);
    ASSERT_EQ(last.action, Decision::Action::resume);
  }
  // The decision waits until the evicted member has disconnected.
  EXPECT_EQ(take<End>(3).value().reason, Reason::evicted);
  role->lose(MemberId{3}, "it hung up", now);
  ASSERT_TRUE(decided());
  EXPECT_EQ(view.world(), 3);
}

TEST_F(Conversation, ASuccessorWaitsForTheSilentAndKeepsInjectionsSpent) {
  send(2, Claim{7});
  const CoordinatorState coordinator_state = take<CoordinatorState>(3).value();
  role.emplace(Candidacy{policy, last}, now);
  for (const int member : {1, 2, 3})
    rejoin(member, view, true, member == 3 ? coordinator_state : CoordinatorState{});
  pass(3 * policy.heartbeat_timeout, {});
  EXPECT_FALSE(role->leader());
  rejoin(4, view, true);
  EXPECT_EQ(take<Welcome>(4).value().term, 1U);
  EXPECT_FALSE(take<Stop>(4));
  send(4, Claim{7});
  EXPECT_FALSE(take<Answer>(4).value().granted);
}

TEST_F(Conversation, ASuccessorCompletesAHalfDeliveredDecision) {
  const Decision first = last;
  role->lose(MemberId{4}, "gone", now);
  report({1, 2, 3});
  ASSERT_TRUE(decided());

  role.emplace(Candidacy{policy, first}, now);
  rejoin(1, first.view, true);
  rejoin(2, view, true);
  rejoin(3, first.view, true);
  ASSERT_TRUE(take<GetLastDecision>(2));
  last.transfers.clear();
  send(2, LastDecision{last, view});
  const Decision missed = take<Decision>(3).value();
  EXPECT_TRUE(missed.cut_short);
  EXPECT_EQ(apply_delta(&first.view, missed.delta), view);
  EXPECT_TRUE(take<Stop>(2));
}

TEST_F(Conversation, AMemberThatWasOutOfTouchCannotTakeOverAlone) {
  role.emplace(Candidacy{policy, last}, now);
  rejoin(1, view, false);
  for (const int member : {2, 3, 4}) role->lose(MemberId(member), "gone", now);
  EXPECT_FALSE(role->leader());
}

TEST_F(Conversation, WithALeaseStoreNoGenerationBeginsBeforeItsEpochIsCommitted) {
  start(EpochRecord{1});
  role->lose(MemberId{4}, "gone", now);
  report({1, 2, 3});
  EXPECT_FALSE(decided());
  leader().commit_epoch(proposal, now);
  ASSERT_TRUE(decided());
  EXPECT_EQ(EpochRecord::of(view), proposal);
}

TEST_F(Conversation, ALongPhaseLeavesTheWholeWaitForAReplacement) {
  policy.strategies.elastic = false;
  policy.join_timeout = 10s;
  start({});
  send(3, Heartbeat{.long_phase = "evaluation", .extension = 1h});
  role->lose(MemberId{4}, "gone", now);
  report({1, 2});
  pass(2 * policy.join_timeout, {1, 2, 3});
  report({3});
  pass(policy.join_timeout - 1s, {1, 2, 3});
  EXPECT_FALSE(decided() || leader().outcome());
  pass(2s, {1, 2, 3});
  EXPECT_TRUE(decided() || leader().outcome());
}

class Succession : public Conversation {
 protected:
  /// The job has a spare, and loses its last rank together with its coordinator.
  void SetUp() override {
    start({});
    spare.peer.member = std::get<MemberId>(role->greet(spare, now));
    const CoordinatorState coordinator_state = take<CoordinatorState>(1).value();
    role.emplace(Candidacy{policy, last}, now);
    for (const int member : {1, 2, 3}) rejoin(member, view, true, coordinator_state);
    role->lose(MemberId{4}, "gone", now);
    report({1, 2, 3});
    pass(policy.heartbeat_timeout / 2, {1, 2, 3});
    ASSERT_FALSE(decided());
  }

  Hello spare = hello({});
};

TEST_F(Succession, ANewJobAtTheOldAddressEvictsNoMemberOfTheOldOne) {
  role.emplace(std::nullopt, 2);
  const Admission answer = role->greet(
      Rejoin{.hello = spare, .admitted = true, .coordinator_state = {.launch = 1}}, now);
  EXPECT_TRUE(std::holds_alternative<NotLeader>(std::get<CoordinatorMessage>(answer)));
}

TEST_F(Succession, WaitsForASpareToReconnect) {
  role->greet(Rejoin{.hello = spare}, now);
  EXPECT_EQ(take<Offer>(static_cast<int>(spare.peer.member)).value().rank, 3);
}

TEST_F(Succession, ShrinksOnceTheSpareIsOverdue) {
  pass(policy.heartbeat_timeout, {1, 2, 3});
  ASSERT_TRUE(decided());
  EXPECT_EQ(view.world(), 3);
}

TEST_F(Conversation, ADeadlineExtensionDoesNotOutliveItsCoordinator) {
  Follower follower(hello(0), "first:1", 1s, now);
  follower.receive(Welcome{MemberId{1}}, now);
  follower.receive(Alive{now, 1h}, now);
  follower.tick({}, now);
  EXPECT_EQ(follower.extended_deadline(), now + 1h);
  while (!follower.has_given_up()) follower.tick({}, now += policy.heartbeat_interval());
  follower.tick({}, now + 1s);
  EXPECT_EQ(follower.extended_deadline(), now + policy.op_timeout);
}

TEST_F(Conversation, LateNewsOfAnEarlierLaunchsLeaderDeposesNobody) {
  Follower follower(hello(0), "first:1", 1s, now);
  follower.receive(Welcome{MemberId{1}}, now);
  follower.note_leader("dead:1", 3, now);
  EXPECT_EQ(follower.endpoint(), "first:1");
}

TEST_F(Conversation, AMemberRefusesAnOlderCoordinator) {
  Follower follower(hello(0), "first:1", 1s, now);
  follower.receive(Welcome{MemberId{1}, 5}, now);
  follower.lose_connection(Follower::Loss::closed, now);
  follower.receive(Welcome{MemberId{1}, 4}, now);
  EXPECT_TRUE(follower.ended());
}

}  // namespace
}  // namespace regroup::protocol
