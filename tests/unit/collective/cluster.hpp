#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "src/collective/comm_context.hpp"
#include "tests/unit/collective/trial.hpp"

#define EXPECT_SAYS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

namespace regroup::test {

/// The transport between members. `mixed` puts them on two simulated machines, alternately.
enum class Wiring { shared_memory, ucx, mixed };

std::string to_string(Wiring wiring);

/// The settings of the `index`th member to be created. UCX stays on loopback.
CommContext::Settings settings_for(Wiring wiring, int index);

/// What one process of a real job would have for communication.
struct Member {
  Member(MemberId member, CommContext::Settings settings)
      : id(member), comm(latch, std::move(settings)), world(comm.group(GroupRule())) {}

  MemberId id;
  FaultLatch latch;
  CommContext comm;
  Group world;
};

/// The members of a job in one process. The test does the coordinator's part. Use it from the
/// test's thread, except that bodies passed to run() may call raise() and install() for their own
/// rank.
class Cluster {
 public:
  using Adjust = std::function<void(CommContext::Settings& settings, int index)>;

  /// Installs generation 0.
  Cluster(Wiring wiring, int size, Adjust adjust = {});

  int size() const { return static_cast<int>(members_.size()); }
  Member& operator[](int rank) { return *members_.at(rank); }

  /// Runs `body` for every member, each on its own thread. If it throws, the test fails.
  void run(const std::function<void(Member& member, Rank rank)>& body);

  // Adding and removing members takes effect in the next generation.
  void add();
  std::unique_ptr<Member> remove(int rank);

  /// Trips every latch.
  void raise(Cause cause, const std::string& evidence);

  /// The roster of the next generation, with `self` at rank 0.
  Roster next_roster();

  /// Moves one member, or all members, to `roster` as a recovery does.
  void install(int rank, Roster roster);
  void install(const Roster& roster);
  void recover() { install(next_roster()); }

 private:
  Wiring wiring_;
  Adjust adjust_;
  int created_ = 0;
  Generation next_generation_ = 0;
  std::vector<std::unique_ptr<Member>> members_;
};

/// Each returns what `body` throws: the fault of a StepAborted, or the message of a Terminated or a
/// UsageError. If `body` throws nothing, the test fails and the result is empty.
Fault fault_of(const std::function<void()>& body);
std::string ending_of(Terminated::Reason reason, const std::function<void()>& body);
std::string misuse_of(const std::function<void()>& body);

/// Polls until `condition` holds. Returns false if it has not after a minute.
[[nodiscard]] bool eventually(const std::function<bool()>& condition);

inline void expect_correct(const Trial& trial, const Group& group) {
  Part part(trial, group.rank());
  part.run(group);
  EXPECT_TRUE(part.correct()) << "rank " << group.rank() << ", " << to_string(trial);
}

}  // namespace regroup::test
