#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "recovery/protocol/restart.hpp"
#include "regroup/errors.hpp"
#include "regroup/options.hpp"
#include "src/base/posix.hpp"
#include "src/base/shared_region.hpp"
#include "src/base/worker_output.hpp"

// Each worker reports its status to its own launcher. Every launcher thus has the same information
// about its workers, whichever node the coordinator runs on.
//
// The status lies in shared memory, and a message on a Unix socket only wakes the launcher. So a
// full socket loses nothing: the launcher has yet to read it, and then finds the latest status.
namespace regroup {

/// The variable that gives a worker the name of its launcher's socket.
inline constexpr const char* launcher_variable = "REGROUP_LAUNCHER";

/// What a worker reports to its launcher. The worker sends the whole status after each change.
struct WorkerStatus {
  bool joined = false;
  Rank rank = -1;          ///< -1 for a spare.
  Rank initial_rank = -1;  ///< The rank that the program started with, or -1 until it has one.
  std::optional<Terminated::Reason> end;
  /// How far the program has come. [0] and [1] are the step and the section after its last call of
  /// run() or once(). [2] is the generation that its last call of recover() began.
  std::array<std::int64_t, 3> reached{};
  bool is_in_call = false;  ///< The program is inside run() or once().
  bool has_stepped = false;
  std::uint64_t saved_bytes = 0;  ///< The total that the worker has written to checkpoints.
  bool has_saved = false;         ///< The job has stopped, with a whole checkpoint.
  /// The worker was evicted with the last copy of some state, so it must be given time to save.
  bool has_last_copy = false;
  bool handles_signals = false;
  MemberId member = MemberId::none;

  // The program may have changed the options that the launcher gave it.
  Duration heartbeat_timeout{};
  Duration grace_period{};
  bool restartable = false;  ///< Some enabled strategy can use a new worker.

  std::string coordinator;  ///< The coordinator's current endpoint, if the worker knows it.
  /// The job starts all of its workers again, and this says how to start this one.
  std::optional<protocol::Restart> restart = {};

  /// The status of a worker that has not joined yet.
  static WorkerStatus of(const Options& options);

  /// The status as a message. decode() throws codec::Malformed.
  std::string encode() const;
  static WorkerStatus decode(std::string_view text);

  bool operator==(const WorkerStatus&) const = default;
};

/// The worker's end of the socket. It never blocks, and does nothing unless Regroup's launcher
/// started the worker. Any thread.
class LauncherIpc {
 public:
  /// Throws std::system_error.
  explicit LauncherIpc(const Options& options);

  /// Applies `change` to the status, and sends the result if it differs from what was last sent.
  /// `change` runs under the mutex.
  void update(const std::function<void(WorkerStatus&)>& change);

  /// Returns true once for each call of WorkerIpc::ask_to_leave().
  bool asked_to_leave() const;

 private:
  Fd socket_;
  std::optional<WorkerOutput> output_;
  std::mutex mutex_;  // Guards the fields below.
  std::optional<SharedRegion> shared_status_;
  WorkerStatus status_;
  WorkerStatus last_sent_;
};

/// The launcher's end of the socket, one for each worker. It accepts only processes of the same
/// user, and never blocks. For one thread.
class WorkerIpc {
 public:
  /// Throws std::system_error.
  WorkerIpc();

  /// The value for launcher_variable.
  const std::string& name() const noexcept { return name_; }

  /// A descriptor that is readable when listen() has something to do.
  int fd() const noexcept { return (socket_ ? socket_ : listener_).get(); }

  /// Reads the last status that the worker has sent, even if the worker has died since. Returns
  /// whether there was any since the last call.
  bool listen();
  /// The last status that listen() has read.
  const WorkerStatus& status() const noexcept { return status_; }

  void ask_to_leave() const;

  /// Closes the socket, which the worker takes for the launcher's death.
  void hang_up() noexcept {
    listener_ = {};
    socket_ = {};
  }

 private:
  const std::string name_;
  Fd listener_;
  Fd socket_;
  std::optional<Mapping> shared_status_;
  WorkerStatus status_;
};

}  // namespace regroup
