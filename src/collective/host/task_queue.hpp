#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "src/base/stall.hpp"
#include "src/collective/host/schedule.hpp"
#include "src/collective/host/task.hpp"
#include "src/collective/host/tree.hpp"
#include "src/transport/channel.hpp"

namespace regroup::collective {

/// The tasks of one channel, which it runs one at a time and in order. It lasts one generation, and
/// builds its transport::Channel on first use. A task runs in one of three ways: as a local copy in
/// a group of one; on a Tree, followed by a Schedule if it is large, in a hierarchical group; or
/// else on a Schedule alone. No call blocks, and every call needs the engine's lock.
class TaskQueue final : transport::Consumer {
 public:
  struct Spec {
    std::string group;
    transport::ChannelKey key;
    std::vector<int> entries;      ///< The channel's members, as roster indices.
    std::uint32_t membership = 0;  ///< See GroupState::membership().
  };

  enum class Status : std::uint8_t {
    waiting,       ///< Nothing could be done.
    moved,         ///< The task has advanced, but is unfinished.
    at_failpoint,  ///< The task stays paused until resume().
    finished,      ///< Call pop().
  };

  /// With `has_failpoint`, each task pauses once, after its first round has left this member.
  TaskQueue(transport::Fabric& fabric, Spec spec, bool has_failpoint);

  const std::string& group() const noexcept { return spec_.group; }
  const transport::ChannelKey& key() const noexcept { return spec_.key; }

  /// Whether the member with that roster index is in the channel.
  bool includes(int entry) const { return std::ranges::count(spec_.entries, entry) != 0; }

  /// The number of the current task. A generation's tasks are numbered from 1.
  std::uint64_t sequence() const noexcept { return finished_ + 1; }

  /// How many tasks have been queued in this generation.
  std::uint64_t pushed() const noexcept { return pushed_; }

  /// The task at the head of the queue, or null if the queue is empty.
  Task* current() const noexcept { return head_; }
  void push(Task& task) noexcept;
  Task& pop() noexcept;

  /// Advances the current task by a few rounds at most. After it has thrown, the queue can only be
  /// emptied with pop().
  Status advance();

  void resume() noexcept { state_ = State::running; }

  /// For a queue of recvs: whether it is empty, and the peer has begun its next send.
  bool has_message();

  /// How long the current task may take.
  Duration timeout() const noexcept { return timeout_; }
  void set_timeout(Duration timeout) noexcept { timeout_ = timeout; }

  /// Roster indices of the peers that the current task waits on.
  std::vector<int> awaited() const;

  /// Describes the current task for a Stall.
  Stall::Wait describe_wait(Clock::time_point now) const;

  /// To stay fast, tasks never read the clock. The engine calls this now and then instead, so
  /// started_at() is the first call since the task became current, and stalled_at() is the first
  /// call since the task last advanced.
  void note_time(Clock::time_point now) noexcept;
  std::optional<Clock::time_point> started_at() const noexcept { return started_at_; }
  std::optional<Clock::time_point> stalled_at() const noexcept { return stalled_at_; }

 private:
  enum class State : std::uint8_t { fresh, before_failpoint, paused, running };

  void read(int member) noexcept override;
  Signature signature() const noexcept;
  void begin();
  Schedule& schedule();
  Status advance_tree();
  Status advance_schedule();
  Status advance_copy();

  transport::Fabric& fabric_;
  const Spec spec_;
  const bool has_failpoint_;
  std::optional<Topology> topology_;
  /// Only a hierarchical group has a tree. Its `channel_`, which may connect to every member, is
  /// not built until an operation is too large for the tree.
  std::optional<Tree> tree_;
  std::optional<transport::Channel> channel_;
  std::optional<Schedule> schedule_;

  Duration timeout_{};
  Task* head_ = nullptr;
  Task* tail_ = nullptr;
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  State state_ = State::fresh;
  bool is_in_tree_ = false;
  std::exception_ptr failure_;  // Caught in read(), for advance() to throw.
  std::size_t copied_ = 0;      // Bytes that advance_copy() has done of the current task.
  std::optional<Clock::time_point> started_at_;
  std::optional<Clock::time_point> stalled_at_;
};

}  // namespace regroup::collective
