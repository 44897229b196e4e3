#pragma once

#include <functional>
#include <memory>

#include "src/checkpoint/store.hpp"

namespace regroup::checkpoint {

/// Writes and finalizes parts on its own thread, "regroup-save", from a copy of their values. A
/// failure, such as a full disk, is logged and costs only that checkpoint. Call it from one thread.
class BackgroundWriter {
 public:
  /// Copies the values of the piece with that index into `to`. Returns false if they are damaged.
  using Fill = std::function<bool(std::size_t piece, Buffer to)>;

  /// `midway` is passed to Store::write().
  BackgroundWriter(Store store, int keep, std::function<void(const Id&)> midway = {});

  /// For a store that holds only some of the parts. In place of finalizing, the thread frees the
  /// staging memory and calls `finish`, also if the write has failed. `finish` must not throw.
  using Finish = std::function<void(const Part& part, bool is_written)>;
  BackgroundWriter(Store store, Finish finish, std::function<void(const Id&)> midway);

  BackgroundWriter(const BackgroundWriter&) = delete;
  BackgroundWriter& operator=(const BackgroundWriter&) = delete;

  /// Does not wait for a write that is under way, since it may be stuck. Call drain() first.
  ~BackgroundWriter();

  /// Allocates and touches, in the background, the staging memory that a part of this size needs.
  /// Otherwise the first submit() of each size would take page faults, which cost several times as
  /// much as the copying.
  void reserve(const Part& part);

  /// Copies the part's values and returns. It first waits up to `timeout` for the previous part to
  /// be written, and logs and drops this part if that takes longer. With `fill`, the pieces give
  /// only types and counts, and `fill` supplies the values. If it fails or throws, nothing is
  /// written. Returns whether it has taken the part.
  bool submit(Part part, Duration timeout, const Fill& fill = {});

  /// Waits up to `timeout` until nothing is being written. Returns false if the time runs out.
  bool drain(Duration timeout);

  /// The processor time that the thread has used since the last call.
  Duration take_work_time();

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace regroup::checkpoint
