// The member's state machine, driven by hand through the cases that its rules are for.

#include "recovery/protocol/member/member.hpp"

#include <gtest/gtest.h>

#include "tests/support/protocol_samples.hpp"

namespace regroup::protocol {
namespace {

using Task = MemberMachine::Task;

class MemberInRun : public testing::Test {
 protected:
  /// It is in run(2), and has committed step 1.
  MemberInRun() {
    machine.start();
    machine.begin_run(2);
    machine.loaded(std::nullopt);
    machine.done();
    commit();
    machine.done();
  }

  void commit() {
    machine.enter_vote();
    machine.pass_vote(false);
    machine.done();
  }

  void finish_run() {
    commit();
    machine.done();
    commit();
  }

  void lose_vote() {
    machine.enter_vote();
    machine.interrupt();
  }

  void decide(Position agreed, Decision::Action action = Decision::Action::resume) {
    const View view = test::view_of(2);
    machine.decide({.action = action, .view = view, .position = agreed}, view.peer(0).member);
  }

  MemberMachine machine;
};

TEST_F(MemberInRun, AppliesAStepThatAnotherHasCommittedBeforeItRebuilds) {
  lose_vote();
  EXPECT_TRUE(machine.is_in_doubt());
  EXPECT_EQ(machine.report(0).progress.value().voted, Position{2});
  decide({2});
  EXPECT_FALSE(machine.is_in_doubt());
  ASSERT_EQ(machine.task(), Task::update);
  machine.done();
  EXPECT_EQ(machine.position(), Position{2});
  EXPECT_EQ(machine.task(), Task::rebuild);
}

TEST_F(MemberInRun, DiscardsAStepThatNobodyHasCommitted) {
  lose_vote();
  decide({1});
  EXPECT_EQ(machine.task(), Task::discard);
  EXPECT_FALSE(machine.is_stale());
}

TEST_F(MemberInRun, AppliesTheAgreedStepBeforeAnEmergencyCheckpoint) {
  lose_vote();
  decide({2}, Decision::Action::emergency_checkpoint);
  machine.done();
  EXPECT_EQ(machine.task(), Task::save);
  EXPECT_EQ(machine.position(), Position{2});
}

TEST_F(MemberInRun, WithNoCoordinatorSavesAndThenFollowsAPeerPastItsVote) {
  lose_vote();
  machine.lose_coordinator(true, "a test");
  ASSERT_EQ(machine.task(), Task::save);
  machine.done();
  ASSERT_EQ(machine.task(), Task::watch);
  EXPECT_TRUE(machine.is_in_doubt());
  machine.found_peer(Position{2});
  machine.done();
  ASSERT_EQ(machine.task(), Task::save);
  machine.done();
  EXPECT_EQ(machine.task(), Task::end);
  EXPECT_EQ(machine.position(), Position{2});
}

TEST_F(MemberInRun, GivesWritesBetweenCallsAPositionOfTheirOwn) {
  finish_run();
  ASSERT_EQ(machine.task(), Task::none);
  const Position before = machine.position();
  machine.begin_run(4);
  ASSERT_EQ(machine.task(), Task::adopt);
  machine.done();
  EXPECT_GT(machine.position(), before);
  EXPECT_EQ(machine.transaction().value().kind, MemberMachine::Transaction::Kind::opening);
}

TEST_F(MemberInRun, StopsRatherThanRollBackIntoAnEarlierCall) {
  finish_run();
  machine.begin_run(4);
  machine.done();
  machine.interrupt();
  const View view = test::view_of(2);
  machine.decide({.action = Decision::Action::resume,
                  .view = view,
                  .position = machine.position(),
                  .reload = Reload{}},
                 view.peer(0).member);
  machine.done();
  machine.done();
  ASSERT_EQ(machine.task(), Task::load);
  machine.loaded(Position{1});
  EXPECT_EQ(machine.task(), Task::end);
  EXPECT_EQ(machine.ending().reason, Terminated::Reason::stopped);
}

TEST(ResumedMember, SkipsCallsAndCatchesUpInTheOneThatHoldsTheCheckpoint) {
  MemberMachine machine;
  machine.start();
  machine.begin_run(2);
  machine.loaded(Position{5});
  machine.done();
  EXPECT_EQ(machine.task(), Task::none);
  EXPECT_TRUE(machine.is_behind());
  machine.begin_run(4);
  EXPECT_EQ(machine.task(), Task::none);
  machine.begin_run(6);
  ASSERT_EQ(machine.task(), Task::catch_up);
  machine.caught_up(false);
  EXPECT_EQ(machine.transaction().value().target, Position{6});
}

}  // namespace
}  // namespace regroup::protocol
