#pragma once

#include <functional>
#include <memory>

#include "src/checkpoint/store.hpp"

namespace regroup::checkpoint {

/// Writes and publishes parts on a thread of its own. A failure, such as a full disk, is logged and
/// costs only that checkpoint. Call it from one thread.
class BackgroundWriter {
 public:
  /// Gives `to` the values of the piece with that index. Returns false if they are damaged.
  using Fill = std::function<bool(std::size_t piece, Buffer to)>;

  /// `midway` is passed to Store::write().
  BackgroundWriter(Store store, int keep, std::function<void(const Id&)> midway = {});

  BackgroundWriter(const BackgroundWriter&) = delete;
  BackgroundWriter& operator=(const BackgroundWriter&) = delete;

  /// Does not wait for a write that is stuck; call drain() first.
  ~BackgroundWriter();

  /// Prepares, in the background, the memory that a part like this one needs. Without that, the
  /// first submit() of each size pauses for fresh pages, which cost several times the copying.
  void reserve(const Part& part);

  /// Copies the part's values and returns. First waits up to `patience` for the previous part; if
  /// that is still being written, logs and drops this one. With `fill`, the pieces give only types
  /// and counts; if it fails or throws, nothing is written.
  void submit(Part part, Duration patience, const Fill& fill = {});

  /// Waits up to `patience` until nothing is being written, and says whether that is so.
  bool drain(Duration patience);

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace regroup::checkpoint
