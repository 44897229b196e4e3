#pragma once

#include <functional>
#include <span>
#include <vector>

#include "src/collective/operation.hpp"

namespace regroup::collective {

/// Expresses validated collectives on device buffers in the calls that NCCL offers, with copies and
/// kernels before and after them, all on one CUDA stream. It lives for one launch, on one thread.
class DeviceLauncher {
 public:
  /// Gives NCCL `calls` as one launch, and returns once that launch is on the stream.
  using Issue = std::function<void(std::span<const Operation> calls)>;

  /// With `ordered`, floating-point reductions give the same bits as on the host.
  DeviceLauncher(Rank self, int size, CudaStream stream, bool ordered, Issue issue)
      : self_(self), size_(size), stream_(stream), ordered_(ordered), issue_(std::move(issue)) {}

  /// Whether `operation` must be reduced by Regroup's own kernel, in rank order, because the host's
  /// bits were asked for.
  bool needs_order(const Operation& operation) const noexcept;

  /// How many collectives at the start of `operations` can be one launch.
  std::size_t coalescible(std::span<const Operation> operations) const;

  /// Launches as many `collectives` as coalescible() has counted.
  void launch(std::span<const Operation> collectives) const;

 private:
  using Calls = std::vector<Operation>;
  using Sizes = std::vector<std::size_t>;

  Sizes sizes(Counts counts, std::size_t total) const;
  Sizes only(Rank rank, std::size_t count) const;
  void copy(ConstBuffer from, Buffer to) const;

  void add_all_gather(ConstBuffer block, Buffer whole, const Sizes& sizes, Calls& calls) const;
  void add_reduce_scatter(const Operation& operation, Calls& calls) const;
  void all_to_all(const Operation& operation) const;
  void exchange(ConstBuffer input, const Sizes& sent, Buffer output, const Sizes& received) const;
  void reduce_in_order(const Operation& operation) const;
  void reduce_as_integers(const Operation& operation) const;

  const Rank self_;
  const int size_;
  const CudaStream stream_;
  const bool ordered_;
  const Issue issue_;
};

}  // namespace regroup::collective
