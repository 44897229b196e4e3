#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "src/collective/group_state.hpp"

namespace regroup::detail {

/// The operations of a Batch and, once they have started, the state behind its Work. Each back end
/// derives a class that runs them. One thread builds and starts a batch; any thread may then call
/// wait() and done().
class BatchState {
 public:
  explicit BatchState(std::shared_ptr<GroupState> group) : group_(std::move(group)) {}
  virtual ~BatchState() = default;

  /// Appends `operation`, with a copy of its counts. Nothing is checked until the batch starts.
  void add(Operation operation);

  // Each of these implements the function of the same name in Batch or Work. Call either run() or
  // start(), once. wait() and done() may only follow a start() that has returned.
  virtual void run() = 0;
  virtual void start() = 0;
  virtual void wait() = 0;
  virtual void wait_on(CudaStream /*stream*/) { wait(); }
  virtual bool done() = 0;
  virtual std::optional<CudaStream> stream() const { return std::nullopt; }

  /// For the ExchangeLog: before the batch starts, and whenever it is known to have ended. On a
  /// device, `waiting` is a stream that waits for it, if that is not its own.
  void log_sent();
  void log_received(std::optional<CudaStream> waiting = std::nullopt);

  bool is_ordered_with_collectives = false;  ///< See Batch::order_with_collectives().

 protected:
  /// Admits every operation, and puts the collectives before the sends and receives. Returns the
  /// operations' CUDA stream, or nothing if they are on the host. Needs the engine's lock.
  std::optional<CudaStream> admit();

  const std::shared_ptr<GroupState> group_;
  std::vector<Operation> operations_;

 private:
  std::list<std::vector<std::size_t>> counts_;  // What the Counts in `operations_` point to.
  bool is_logged_ = false;
  std::once_flag has_logged_received_;
};

}  // namespace regroup::detail
