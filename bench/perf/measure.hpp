#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>

#include "bench/perf/collectives.hpp"
#include "regroup/cuda.hpp"

namespace perf {

/// One line of the report.
struct Case {
  const Collective* collective = nullptr;
  std::size_t bytes = 0;  ///< The whole buffer, before rounding down to whole elements and blocks.
  regroup::DataType type = regroup::DataType::float32;
  regroup::ReduceOp op = regroup::ReduceOp::sum;
  regroup::Rank root = 0;  ///< Taken modulo the world's size, which a fault may have reduced.
};

struct Method {
  std::optional<int> iterations;  ///< In a sample. By default, as many as take 30 ms.
  std::optional<int> warm_up;     ///< By default 20 calls below 1 MiB, else none.
  int checks = 1;
  /// Buffers are on the device, and a sample ends when their stream has drained.
  bool cuda = false;
};

/// The result of one case in one form. It is the same on every rank.
struct Measurement {
  bool in_place = false;
  int ranks = 0;
  regroup::Rank root = 0;
  std::size_t bytes = 0;
  std::size_t count = 0;  ///< Elements, in one rank's block if the operation has blocks.
  double microseconds = 0;
  std::optional<std::int64_t> wrong;  ///< Elements on all ranks, if they were checked.
};

/// Checks and times operations on buffers from plain malloc.
///
/// A sample is the slowest rank's mean over a batch of back-to-back calls, and the time reported is
/// the median of five. bench/peers/mpi_perf.c times MPI in the same way.
class Bench {
 public:
  /// Throws std::runtime_error if there is no memory for two buffers of `max_bytes`.
  Bench(regroup::Group group, Method method, std::size_t max_bytes);

  /// Every rank must call it, with the same arguments. Throws StepAborted on a fault.
  Measurement measure(const Case& test, bool in_place) const;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  Call prepare(const Case& test, std::size_t count, bool in_place) const;
  regroup::Buffer on_chosen_device(regroup::Buffer host) const;
  Call on_chosen_device(Call call) const;
  void upload(const Call& call) const;
  std::int64_t check(const Collective& collective, const Call& call) const;
  std::size_t count_wrong(const Collective& collective, const Call& call) const;
  double seconds_per_call(const Collective& collective, const Call& call, int calls) const;
  double median_seconds(const Collective& collective, const Call& call, std::size_t bytes) const;

  regroup::Group group_;
  Method method_;
  std::unique_ptr<void, Free> input_;
  std::unique_ptr<void, Free> output_;
  std::size_t capacity_;
  regroup::cuda::Array device_;  // Mirrors both: first the input, then the output.
};

}  // namespace perf
