#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "recovery/state/replica_range.hpp"

namespace regroup {

namespace device {
class ChecksumTable;
}

/// One pass of a step over the checksums of many replica ranges on a device: one launch for each of
/// their streams, and no wait. It remembers its arrays on the device, so each pass of a step has an
/// object of its own. Use it from the job's thread.
///
/// Shards are compared just before an update rewrites them, and nothing waits for the result. So a
/// block that differs is *marked* on the device, in all shards of the same range, since the update
/// computes each from the others. store() gives a marked block a wrong checksum, and any later
/// verification finds it.
class DeviceChecksums {
 public:
  /// All must have ReplicaRange::can_keep_checksums_on_device().
  using Ranges = std::vector<ReplicaRange*>;

  DeviceChecksums();
  ~DeviceChecksums();

  /// `shards` of a store() must be those of the last compare() on any object, or none.
  void compare(const Ranges& whole, const Ranges& shards = {});
  void store(const Ranges& whole, const Ranges& shards = {});

  /// Makes a stream wait for the operations that are under way.
  using Order = std::function<void(CudaStream)>;

  /// Like store(), but on a stream of this object's own, which waits for the ranges' streams and
  /// for the operations. The ranges' streams wait for neither until join(), which must come before
  /// any other use of the ranges.
  void store_aside(const Ranges& whole, Order order);
  void join();

  /// Whether a comparison since clear() has found a difference. The answer is final only once the
  /// streams have drained.
  bool differs() const noexcept;
  void clear() noexcept;

 private:
  void run(const Ranges& whole, const Ranges& shards, bool stores);

  struct Aside;

  device::ChecksumTable& table_on(CudaStream stream);

  std::unique_ptr<Aside> aside_;
  std::map<void*, std::unique_ptr<device::ChecksumTable>> tables_;  // By stream.
};

}  // namespace regroup
