#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "recovery/protocol/member/member.hpp"

namespace regroup::sim {

class Process;
class World;

/// One sharded array. Each element is a hash of all its changes so far, or 0 if it is not held.
using State = std::array<std::uint64_t, 12>;

inline constexpr std::int64_t last_step = 16;

/// An element's new value after the transaction that leads to `target`, or after the program's
/// write before the opening `target`.
std::uint64_t changed(std::uint64_t value, protocol::Position target, Generation computed_in);

/// Whether the transaction's update changes the state.
inline bool is_write(const protocol::MemberMachine::Transaction& transaction) {
  using Kind = protocol::MemberMachine::Transaction::Kind;
  return transaction.kind == Kind::step || transaction.kind == Kind::section;
}

/// Drives the production MemberMachine with timers and a toy state, as recovery/job does with
/// threads and tensors. It makes no decision of the protocol itself. Its program is
///
///     run(6); write; once(write); write; run(11); write; run(16);
///
/// and each body has its commit point in the middle.
class Trainer {
 public:
  explicit Trainer(Process& process);

  protocol::Heartbeat heartbeat();
  void receive(protocol::CoordinatorMessage message);
  void request_leave() { leaving_ = true; }

  /// Whether the member takes part in a view, and has not given up.
  bool is_active() const noexcept {
    return machine_.is_admitted() && !machine_.is_alone() && !ending_;
  }
  bool has_rank() const noexcept { return machine_.has_rank(); }
  bool leaving() const noexcept { return leaving_; }
  protocol::Position position() const noexcept { return machine_.position(); }
  const std::optional<protocol::ModelCoords>& model_coords() const noexcept {
    return model_coords_;
  }
  const State& state() const noexcept { return state_; }
  /// Whether the program has overwritten the state while it skipped calls to catch up with the job.
  bool is_overwritten() const noexcept { return is_overwritten_; }
  bool has_ended() const noexcept { return ending_ || machine_.is_alone(); }

 private:
  using Task = protocol::MemberMachine::Task;

  /// What the training thread is blocked on.
  enum class Wait : std::uint8_t { nothing, compute, votes, ranges, barrier, coordinator };

  /// What has come over the data path in one generation.
  struct Inbox {
    std::map<protocol::Position, std::map<MemberId, bool>> votes;  ///< Whether each yields.
    std::vector<State> ranges;
    std::set<MemberId> repaired;
  };

  void later(Duration most, std::function<void()> action);
  void broadcast(int count, const std::function<void(Inbox&)>& arrival);
  void send_data(int index, const std::function<void(Inbox&)>& arrival);
  std::vector<MemberId> awaited();
  std::vector<protocol::Range> wanted() const;
  protocol::Declaration declaration() const;
  void change_state(protocol::Position target, Generation computed_in);

  void next_task();
  void perform(Task task);
  void go_on_with_program();
  void catch_up();
  void vote();
  void update();
  void report(bool has_finished);
  void install(const protocol::View& view);
  void rebuild();
  void move_state(const std::vector<protocol::Transfer>& transfers);
  void settle();
  void resume();
  void save();
  void watch(int polls_left);

  void check_inbox();
  void raise(Fault fault);
  void accept(const protocol::Offer& offer);
  void follow(protocol::Decision decision);
  void lose_coordinator();
  void end(protocol::End end);

  Process& process_;
  World& world_;
  protocol::MemberMachine machine_;
  Wait wait_ = Wait::coordinator;
  protocol::Time since_{};
  int task_number_ = 0;  ///< Rises with each task, which voids the timers of the last one.
  std::optional<protocol::End> ending_;

  // What the fault latch and the client hold.
  Generation generation_ = 0;
  std::optional<Fault> fault_;
  bool yield_ = false;
  bool leaving_ = false;

  // The program.
  std::size_t calls_begun_ = 0;
  bool is_in_body_ = false;  ///< Past the start of a body, which has not been unwound.
  bool has_finished_ = false;

  protocol::View view_;
  int self_ = -1;
  std::optional<protocol::ModelCoords> model_coords_;
  std::optional<Rank> initial_rank_;
  std::map<protocol::Stamp, Inbox> inboxes_;
  std::vector<int> donors_;  ///< The donor of each transfer that this member receives.

  State state_{};
  bool is_overwritten_ = false;
  std::optional<std::pair<protocol::Position, State>> loaded_;
};

}  // namespace regroup::sim
