#pragma once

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

/// The tasks that share a channel, run in order. It lasts one generation. Nothing blocks.
/// Every call needs the engine's lock.
class TaskQueue final : transport::Consumer {
 public:
  struct Spec {
    std::string group;
    transport::ChannelKey key;
    std::vector<int> entries;  ///< With only this member, tasks are local copies.
    std::uint32_t membership = 0;
  };

  enum class Status : std::uint8_t {
    waiting,
    moved,
    at_failpoint,  ///< The task stays paused until resume().
    finished,      ///< Call pop().
  };

  /// With `pauses_midway`, each task stops once, after its first round has left.
  TaskQueue(transport::Fabric& fabric, Spec spec, bool has_failpoint);

  const std::string& group() const noexcept { return spec_.group; }
  const transport::ChannelKey& key() const noexcept { return spec_.key; }

  /// Counts this generation's tasks from 1, up to the current one.
  std::uint64_t sequence() const noexcept { return finished_ + 1; }

  std::uint64_t pushed() const noexcept { return pushed_; }

  /// Null if there is none.
  Task* current() const noexcept { return head_; }
  void push(Task& task) noexcept;
  Task& pop() noexcept;

  /// Takes a few rounds at most. After it throws, the stream is only good for pop().
  Status advance();

  void resume() noexcept { state_ = State::running; }

  /// Roster indices of the peers that the current task waits on.
  std::vector<int> awaited() const;

  /// Describes the current task.
  Stall::Wait describe_wait(Clock::time_point now) const;

  /// Tasks read no clock. Their times are those of the first call that saw them so.
  void note_time(Clock::time_point now) noexcept;
  std::optional<Clock::time_point> started_at() const noexcept { return started_at_; }
  std::optional<Clock::time_point> stalled_at() const noexcept { return stalled_at_; }

 private:
  enum class State : std::uint8_t { fresh, before_failpoint, paused, running };

  void read(int member) noexcept override;
  Signature signature() const noexcept;
  void begin();
  void begin_schedule();
  Status advance_tree();
  Status advance_schedule();
  Status advance_copy();

  transport::Fabric& fabric_;
  const Spec spec_;
  const bool has_failpoint_;
  std::optional<Topology> topology_;
  std::optional<Tree> tree_;  // For a wide group, whose channel waits for a large operation.
  std::optional<transport::Channel> channel_;
  std::optional<Schedule> schedule_;

  Task* head_ = nullptr;
  Task* tail_ = nullptr;
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  State state_ = State::fresh;
  bool is_in_tree_ = false;
  std::exception_ptr failure_;  // Of read(), for advance() to throw.
  std::size_t copied_ = 0;
  std::optional<Clock::time_point> started_at_;
  std::optional<Clock::time_point> stalled_at_;
};

}  // namespace regroup::collective
