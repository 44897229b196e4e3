#pragma once

#include <map>
#include <memory>

#include "src/collective/comm_context.hpp"
#include "src/collective/operation.hpp"

namespace regroup::collective {

/// Runs the operations whose buffers lie in one kind of memory. A member has two back ends, one for
/// host memory and one for device memory, and GroupState::backend_for() chooses between them.
///
/// Any thread may call a back end. "The engine's lock" is Engine::lock(), which guards the groups
/// of every back end.
class Backend {
 public:
  virtual ~Backend() = default;

  // Call these without the engine's lock. They take it where they need it.

  /// Admits and runs a single operation. Returns when the operation has finished or, on a device,
  /// when it is on its CUDA stream. Throws as regroup::Operations describes.
  virtual void run(detail::GroupState& group, const Operation& operation, Form form) = 0;

  /// Returns an empty batch whose operations will run on this back end.
  virtual std::unique_ptr<detail::BatchState> make_batch(
      std::shared_ptr<detail::GroupState> group) = 0;

  /// The first half of a move to generation `next`: releases whatever may block while it is
  /// released, and so must not be released under the lock. install() is the second half.
  virtual void prepare_install(Generation /*next*/) {}

  /// Fails the operations under way, and stops the back end's threads for good.
  virtual void close() = 0;

  // Each of these does this back end's part of the CommContext function of the same name.
  virtual void quiesce() = 0;
  virtual void drain() {}
  virtual bool idle() const = 0;
  virtual void extend_deadlines(Clock::time_point until) noexcept = 0;

  // Call these with the engine's lock held.

  /// Forgets every channel or communicator of the last generation, and adopts `roster`.
  virtual void install(const Roster& roster) = 0;

  /// Whether the group with this index has started an operation in this generation.
  virtual bool has_used(int group) const = 0;

  /// This back end's part of CommContext::stall().
  virtual Stall stall() const = 0;
};

/// What only the back end for device memory has. Each function does the work of the CommContext
/// function of a like name. Call them without the engine's lock.
class DeviceBackend : public Backend {
 public:
  virtual bool is_used() const noexcept = 0;
  virtual bool has_aborted() const noexcept = 0;
  virtual bool is_stuck() const noexcept = 0;
  virtual Clock::time_point abort_deadline() const noexcept = 0;
  virtual bool has_detached_operations() const = 0;
  virtual void order_after_operations(CudaStream stream) = 0;
  virtual void keep_communicators() = 0;

  /// `groups` are all that have been declared, by index, and `repair` is the repair group's index.
  virtual std::unique_ptr<Reconnector> reconnect(
      std::map<int, std::shared_ptr<detail::GroupState>> groups, int repair) = 0;
};

/// The back end for host memory, which uses shared memory and UCX.
std::shared_ptr<Backend> make_host_backend(std::shared_ptr<Engine> engine);

/// The back end for device memory. It uses `host` for its side channels, so close it before `host`.
/// It loads neither CUDA nor NCCL, and starts no thread, until its first operation.
std::shared_ptr<DeviceBackend> make_nccl_backend(std::shared_ptr<Engine> engine,
                                                 std::shared_ptr<Backend> host);

}  // namespace regroup::collective
