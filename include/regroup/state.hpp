#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "regroup/buffer.hpp"
#include "regroup/types.hpp"

namespace regroup {

namespace detail {
class StateEntry;
}

/// When state in the caller's memory may be written, and so how the job protects it.
enum class Protection : std::uint8_t {
  /// The same on every rank of its group, and written only in a step's update, or between calls of
  /// run() and once(): weights, a plain optimizer's moments. It is never copied in a healthy step.
  replicated,
  /// The same on every rank of its group, and free to change while a step computes: a data cursor,
  /// a loss scale. It is saved at each step and restored on an abort, so keep it small.
  rewound,
  /// Like `rewound`, but each rank has its own values: a random generator, batch statistics. Other
  /// ranks of the group keep copies, from which a replacement gets the values of the rank that it
  /// replaces. A rank that is added when the job grows keeps the values that it started with.
  per_rank,
  /// Written only by Job::on_publish() hooks, as gathered parameters are. It is never copied or
  /// saved, only checked before each vote: if it is damaged, the hooks run again and the step
  /// is redone.
  derived,
  /// Like `per_rank`, but a rank that is added when the job grows starts from a copy of another
  /// rank's values.
  inherited,
};

/// Keeps state or a hook registered with a job. Destroy the Registration on the job's thread,
/// before the state's memory or anything that the hook uses.
class [[nodiscard]] Registration {
 public:
  Registration() = default;
  /// For the library alone.
  explicit Registration(std::shared_ptr<void> entry) noexcept : entry_(std::move(entry)) {}

 private:
  std::shared_ptr<void> entry_;
};

/// Like a Registration, for state whose size changes as the job goes on, such as a log. Use it from
/// the job's thread.
class [[nodiscard]] REGROUP_API ResizableState {
 public:
  /// Returns memory for `count` elements, with any contents, that is to hold the state from then
  /// on. The job calls it when it restores a state of another size than the present one.
  using Resize = std::function<Buffer(std::size_t count)>;

  explicit ResizableState(std::shared_ptr<detail::StateEntry> entry) noexcept;

  /// Moves the state to `memory`, which has its new values. Call it wherever the state's Protection
  /// allows a write, but for replicated state only in an update or a Job::after_update() hook. The
  /// job no longer uses the memory that the state had before.
  void assign(Buffer memory) const;

 private:
  std::shared_ptr<detail::StateEntry> entry_;
};

/// A named part of a flat array, as `regroup checkpoint export` should write it.
struct TensorInfo {
  std::string name;
  std::size_t offset = 0;  ///< In elements.
  std::vector<std::size_t> shape;

  bool operator==(const TensorInfo&) const = default;
};

/// An array that is split over a group, with Options::replicas copies of each shard.
struct ShardedSpec {
  DataType type = DataType::float32;
  std::size_t count = 0;
  std::size_t granule = 1;  ///< Shards begin at multiples of this.
  /// Fills elements from `offset` on, when the job starts with no checkpoint. By default, zeros.
  std::function<void(std::size_t offset, Buffer values)> initialize = {};
  std::vector<TensorInfo> contents = {};
  std::optional<CudaStream> device = {};  ///< If set, the array is in CUDA memory, on this stream.
  /// Optional external storage: the caller's tensors that make up the whole array, in order. They
  /// need not be adjacent in memory. The shards that this member holds then live in these tensors,
  /// and start from the tensors' values instead of `initialize`. The caller may write only the
  /// elements outside those shards, and only in a Job::on_publish() hook.
  ///
  /// For float32 state a tensor may be bfloat16. It then holds each value rounded to nearest, and
  /// Regroup keeps the 17 bits that restore the float32 value.
  std::vector<Buffer> memory = {};
};

/// A range of a sharded array, in elements, and the ranks that have a copy of it.
struct Shard {
  std::size_t offset = 0;
  std::size_t count = 0;
  std::vector<Rank> holders;  ///< Ranks in the group. The first is the shard's owner.
};

/// One holder's replica of a shard.
struct Copy {
  Rank owner = 0;  ///< The shard's owner, which is also its index in ShardedState::shards().
  std::size_t offset = 0;  ///< Of its first element in the whole array.
  ConstBuffer values;      ///< With ShardedSpec::memory its data is null: see ShardedState::read().
};

/// An array that is sharded over a group, from Job::shard(). It changes only through update(), and
/// every holder of a shard must change its copy in the same way. Use it from the job's thread.
///
/// It has contents from the first step on. A recovery may change the layout and move the copies, so
/// call shards() and copies() again in each step. States with the same group, count and granule
/// have the same layout.
class [[nodiscard]] REGROUP_API ShardedState {
 public:
  explicit ShardedState(std::shared_ptr<detail::StateEntry> entry) noexcept;

  /// Shard i is owned by rank i of the group. Shards are in ascending order, and may be empty.
  std::span<const Shard> shards() const noexcept;

  /// The copies that this member holds, that of its own shard first.
  std::span<const Copy> copies() const noexcept;

  /// Receives the same elements, from `offset` in the whole array on, of each state being updated.
  using Kernel = std::function<void(std::size_t offset, std::span<const Buffer> values)>;

  /// Rewrites `copies()[copy]` of each of `states`, which must have the same layout. Call it in a
  /// step's update, or in a Job::after_update() hook.
  ///
  /// `kernel` gets the copy in runs of blocks. Each run is verified before the call, and gets new
  /// checksums after it; on the host, both happen while the run is in the cache. A damaged block is
  /// left out, and is fetched from another holder before the step is published. A kernel that is
  /// costly to call can ask for host runs of about `run_length` elements. On a device nothing waits
  /// for the verification, so the kernel gets a damaged block too; the block is fetched before the
  /// next step can commit.
  static void update(std::span<const ShardedState> states, std::size_t copy, const Kernel& kernel,
                     std::size_t run_length = 0);

  /// Checks a copy before it is read outside an update. Throws StepAborted if the copy is damaged.
  void verify(std::size_t copy) const;

  /// Fills `values`, on the host or the device, with a copy's elements from `offset` in the whole
  /// array on. Complete on return.
  void read(std::size_t copy, std::size_t offset, Buffer values) const;

 private:
  std::shared_ptr<detail::StateEntry> entry_;
};

}  // namespace regroup
