#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "regroup/errors.hpp"
#include "regroup/options.hpp"
#include "src/base/posix.hpp"
#include "src/base/worker_output.hpp"

// A worker keeps its own launcher informed over a local socket, so that a launcher knows the same
// on every node, wherever the coordinator is.
namespace regroup {

/// Names the socket in a worker's environment.
inline constexpr const char* launcher_variable = "REGROUP_LAUNCHER";

struct WorkerStatus {
  bool joined = false;
  Rank rank = -1;          ///< -1 for a spare.
  Rank initial_rank = -1;  ///< The rank that its program started with, once it has one.
  std::optional<Terminated::Reason> end;
  /// How far its program has come: the step and section past its last call of run() or once(), and
  /// the generation that its last call of recover() began.
  std::array<std::int64_t, 3> reached{};
  bool is_in_call = false;
  bool has_stepped = false;
  std::uint64_t saved_bytes = 0;  ///< All that it has written to checkpoints.
  bool has_saved = false;         ///< The job has stopped, with a whole checkpoint.
  bool has_last_copy = false;     ///< It was evicted, and must be left to save.
  bool handles_signals = false;
  MemberId member = MemberId::none;

  // The program may have changed the options that the launcher gave it.
  Duration heartbeat_timeout{};
  Duration grace_period{};
  bool restartable = false;  ///< Some enabled strategy can use a new worker.

  std::string coordinator;  ///< Where it is now, if known.

  /// Of a worker that has yet to join.
  static WorkerStatus of(const Options& options);

  bool operator==(const WorkerStatus&) const = default;
};

/// The worker's end. It does nothing if no launcher of ours listens, and never blocks. Any thread.
class LauncherIpc {
 public:
  explicit LauncherIpc(const Options& options);

  /// Applies `change`, and tells the launcher if it does not know the result yet.
  void update(const std::function<void(WorkerStatus&)>& change);

  /// True once for each request.
  bool asked_to_leave() const;

 private:
  Fd socket_;
  std::optional<WorkerOutput> output_;
  std::mutex mutex_;
  WorkerStatus news_;
  WorkerStatus told_;
};

/// The launcher's end, one for each worker. It hears only its own user, and never blocks.
class WorkerIpc {
 public:
  /// Throws std::system_error.
  WorkerIpc();

  /// The value for launcher_variable.
  const std::string& name() const noexcept { return name_; }

  /// Readable when listen() has something to do.
  int fd() const noexcept { return (socket_ ? socket_ : listener_).get(); }

  /// Takes in all that the worker has said, even if it has died since. Returns whether it had.
  bool listen();
  const WorkerStatus& news() const noexcept { return news_; }

  void ask_to_leave() const;

  /// As the launcher's death would.
  void hang_up() noexcept {
    listener_ = {};
    socket_ = {};
  }

 private:
  bool accept();

  const std::string name_;
  Fd listener_;
  Fd socket_;
  WorkerStatus news_;
};

}  // namespace regroup
