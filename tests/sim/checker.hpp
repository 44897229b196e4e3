#pragma once

#include <map>
#include <set>
#include <stdexcept>
#include <vector>

#include "tests/sim/trainer.hpp"

namespace regroup::sim {

class Violation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void require_that(bool condition, const char* otherwise) {
  if (!condition) throw Violation(otherwise);
}

struct Tally {
  std::int64_t finished = 0;
  std::int64_t faults = 0;
  std::int64_t failovers = 0;
  std::int64_t decisions_resent = 0;
  std::int64_t roll_backs = 0;
  std::int64_t saves = 0;      ///< Members' parts of emergency checkpoints.
  std::int64_t evictions = 0;  ///< Only those of living members.
};

/// Checks the invariants after each event. It sees every process, and shares no code with the
/// planner.
///
/// A ballot is complete when the last rank has entered the vote. From then on, some member may
/// apply the step. The job has a single history if complete ballots follow each other in
/// generations that never go back, and each is cast on the state that the previous one has left.
class Checker {
 public:
  explicit Checker(const World& world) : world_(world) {}

  using Transaction = protocol::MemberMachine::Transaction;
  /// A position, and the value of every element then.
  using Checkpoint = std::pair<protocol::Position, std::uint64_t>;

  void note_vote(const protocol::View& view, const Transaction& transaction, const Trainer& voter,
                 const std::vector<protocol::Range>& wanted);
  /// A member has written its part of an emergency checkpoint.
  void note_save(const protocol::View& view, protocol::Position position, const State& state);
  bool has_save(const protocol::View& view, protocol::Position position) const {
    return saves_.contains({view.stamp(), position});
  }
  /// A member has taken its rank in a view. `initial_rank` is the one that its program started
  /// with.
  void note_rank(const protocol::View& view, MemberId member, Rank initial_rank);
  void note_message(MemberId to, const protocol::CoordinatorMessage& message);
  /// Call it whenever a copy of the state may have been lost. It updates has_lost_copies().
  void check_copies();
  void note_emergency_checkpoint() noexcept { has_saved_in_emergency_ = true; }

  Checkpoint load(const protocol::View& view);

  bool has_stepped() const noexcept { return history_.rbegin()->first.step >= 2; }
  /// Whether at some time the living members had no copy of some element, or no member that was
  /// staying at some model coordinates.
  bool has_lost_copies() const noexcept { return has_lost_copies_; }

  Tally tally;

 private:
  struct Ballot {
    int votes = 0;
    std::uint64_t base = 0;
  };

  void complete(const protocol::View& view, const Transaction& transaction, protocol::Position from,
                std::uint64_t base);
  /// The value of every element at `position`, or 0 if the history does not lead there.
  std::uint64_t value_at(protocol::Position position) const;

  const World& world_;
  std::map<std::pair<protocol::Stamp, protocol::Position>, Ballot> ballots_;
  /// The state after each step and section, as last voted on.
  std::map<protocol::Position, std::uint64_t> history_{{{}, 1}};
  std::map<std::pair<protocol::Stamp, protocol::Position>, std::uint64_t> saves_;
  std::map<MemberId, Rank> initial_ranks_;
  protocol::Stamp latest_;
  std::set<protocol::Stamp> late_;
  Checkpoint checkpoint_{{}, 1};
  std::map<protocol::Stamp, Checkpoint> loads_;
  bool has_lost_copies_ = false;
  bool has_saved_in_emergency_ = false;
};

}  // namespace regroup::sim
