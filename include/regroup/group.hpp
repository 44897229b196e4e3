#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/operations.hpp"

namespace regroup {

namespace detail {
class GroupState;
class BatchState;
}  // namespace detail

/// How a group's operations run on a CUDA device. The counts are those of ncclConfig_t, and 0
/// leaves one to NCCL.
struct DeviceTuning {
  bool high_priority = false;  ///< Of the streams on which Batch::start() runs operations.
  int min_ctas = 0;
  int max_ctas = 0;
  int cga_cluster_size = 0;
};

/// A handle to operations that are under way. They progress while the caller computes.
///
/// Their buffers must stay valid and untouched until wait() has returned or thrown, or the handle
/// is destroyed. Destroying the handle of unfinished work on the host cancels that work and aborts
/// the step, because peers may have seen half of it. Work on a device is not cancelled: unless it
/// has been waited for, the buffers' stream then waits for it.
class [[nodiscard]] REGROUP_API Work {
 public:
  /// Work that is already done.
  Work() noexcept;
  explicit Work(std::unique_ptr<detail::BatchState> state) noexcept;
  Work(Work&& other) noexcept;
  Work& operator=(Work&& other) noexcept;
  ~Work();

  /// Blocks until every operation has finished. Throws as the blocking forms do.
  void wait();

  /// Makes the work that is put on `stream` from now on wait for the operations, and does not block
  /// the host. Throws a fault that is already known; the step's vote finds any other. For
  /// operations on the host it is wait().
  void wait(CudaStream stream);

  /// Whether wait() would return or throw at once.
  bool done() const;

  /// The stream of Regroup's own on which the operations end, or nothing if they are on the host.
  /// Work that is put on it follows them. It stays valid as long as the process.
  std::optional<CudaStream> stream() const;

 private:
  std::unique_ptr<detail::BatchState> state_;
};

/// Operations of one group that start together:
///
///     Work work = dp.batch().all_reduce(gradients).start();            // asynchronous
///     dp.batch().all_reduce(a).all_reduce(b).run();                    // coalesced
///     pp.batch().send(activations, next).recv(gradients, next).run();  // cannot deadlock
///
/// Collectives keep their order, and every rank must batch them alike. Sends and receives progress
/// independently of the collectives and, for different peers or directions, of each other. The
/// buffers must be all on the host, or all on one CUDA stream. One thread at a time.
class [[nodiscard]] REGROUP_API Batch : public Operations<Batch, Batch&> {
 public:
  explicit Batch(std::shared_ptr<detail::GroupState> group);
  Batch(Batch&& other) noexcept;
  Batch& operator=(Batch&& other) noexcept;
  ~Batch();

  /// Starts what has been added, and leaves the batch empty. If one operation is invalid, throws
  /// UsageError and starts none. On a device the operations follow what the buffers' stream holds
  /// now, but run on streams of Regroup's own, so later work on that stream overlaps them.
  Work start();

  /// Like start().wait(). On a device the buffers' stream waits, and the host does not.
  void run();

  /// Promises that every rank with a message in this batch starts it between the same two
  /// collectives of the group, and calls this too. On a device the messages can then be one launch
  /// on the group's communicator, and need none for each pair of ranks.
  Batch& order_with_collectives() noexcept;

 private:
  friend Operations;
  Batch& submit(const detail::Operation& operation);

  std::unique_ptr<detail::BatchState> take() noexcept;

  std::shared_ptr<detail::GroupState> group_;
  std::unique_ptr<detail::BatchState> state_;
  bool is_ordered_with_collectives_ = false;
};

/// A set of ranks that communicate, defined by a stable index and a rule that picks the ranks. The
/// handle stays valid through every recovery, while the group's size and this member's rank in it
/// may change. Copies refer to the same group.
///
/// Operations block. Different groups may be used from different threads at once.
class REGROUP_API Group : public Operations<const Group, void> {
 public:
  /// Groups come from Job::world() and Job::group().
  explicit Group(std::shared_ptr<detail::GroupState> state) noexcept;

  /// The group's index: the same on every member and in every generation, and 0 for the world.
  int index() const noexcept;
  const std::string& name() const noexcept;

  /// Whether this member is in the group now. If not, rank() is -1 and operations throw UsageError.
  bool is_member() const;
  Rank rank() const;
  int size() const;

  /// The world rank of each rank of the group.
  std::vector<Rank> ranks() const;

  /// The world rank of the group's rank 0, which Megatron calls its source rank.
  Rank source_rank() const;

  Batch batch() const;

  /// Replaces Options::op_timeout for this member's later operations on the group.
  void set_timeout(Duration timeout) const;

  /// All ranks must give the same values, before the group's first operation on a device.
  void tune(const DeviceTuning& tuning) const;

  /// Whether `peer` has begun to send a message from host memory, which no recv of this member's
  /// is waiting for. It never blocks, and throws as an operation does.
  bool probe(Rank peer) const;

  /// Operations on byte strings whose length the receiver does not know, of up to max_string_bytes
  /// each. Only the root's argument to a broadcast or scatter is read, and only the root's result
  /// of a gather is filled.
  std::string broadcast_bytes(std::string_view bytes, Rank root) const;
  std::vector<std::string> all_gather_bytes(std::string_view bytes) const;
  std::vector<std::string> gather_bytes(std::string_view bytes, Rank root) const;
  std::string scatter_bytes(std::span<const std::string> strings, Rank root) const;
  void send_bytes(std::string_view bytes, Rank peer) const;
  std::string recv_bytes(Rank peer) const;

  static constexpr std::size_t max_string_bytes = std::size_t{1} << 30;

 private:
  friend Operations;
  void submit(const detail::Operation& operation) const;

  std::shared_ptr<detail::GroupState> state_;
};

}  // namespace regroup
