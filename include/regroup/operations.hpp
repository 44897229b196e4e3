#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "regroup/buffer.hpp"
#include "regroup/types.hpp"

namespace regroup {

/// A number of elements for each rank of a group, in rank order. The ranks' blocks lie back to back
/// in their buffer. Counts are read during the call that takes them, and need not outlive it.
using Counts = std::span<const std::size_t>;

namespace detail {

enum class Kind : std::uint8_t {
  barrier,
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  gather,
  scatter,
  all_to_all,
  send,
  recv,
};

/// The arguments of one call of any operation.
struct Operation {
  Kind kind;
  ConstBuffer input = {};
  Buffer output = {};
  ReduceOp op = ReduceOp::sum;
  Rank peer = 0;        // The root, or the other end of a send or receive.
  bool uneven = false;  // Whether the counts below give the sizes of the blocks.
  Counts input_counts = {};
  Counts output_counts = {};
};

}  // namespace detail

/// The operations of a Group, which runs each at once, and of a Batch, which collects them.
///
/// Ranks are ranks in the group. All ranks must call the same collectives in the same order. Input
/// and output may not overlap, except in the in-place forms named below. A floating-point reduction
/// combines its terms in rank order, and computes 16-bit types in float, so every rank gets the
/// same bits whatever the count, the transport or the timing.
///
/// An operation on device buffers, which must share a CUDA stream, returns once it is enqueued on
/// that stream. The buffers stay in use until the stream has passed the operation, even after a
/// throw, and its failure may be thrown by a later call. The order of a floating-point sum is
/// NCCL's, unless Options::ordered_reductions is set. See docs/gpu.md.
///
/// Throws
/// - UsageError, before anything is sent, if the arguments do not fit together.
/// - StepAborted on a fault. The output is then garbage, but no longer in use. Peers may have
///   succeeded: only a step's vote decides.
/// - Terminated if ranks disagree on operation, count, type or root, or the job has ended.
template <class Self, class Result>
class Operations {
  using Kind = detail::Kind;

 public:
  Result barrier() const { return add({Kind::barrier}); }

  Result all_reduce(Buffer values, ReduceOp op = ReduceOp::sum) const {
    return all_reduce(values, values, op);
  }
  Result all_reduce(ConstBuffer input, Buffer output, ReduceOp op = ReduceOp::sum) const {
    return add({Kind::all_reduce, input, output, op});
  }

  /// Only the root's `output` is used; it may equal `input`.
  Result reduce(ConstBuffer input, Buffer output, Rank root, ReduceOp op = ReduceOp::sum) const {
    return add({Kind::reduce, input, output, op, root});
  }

  Result broadcast(Buffer values, Rank root) const {
    return add({Kind::broadcast, values, values, {}, root});
  }

  /// In place if `input` is this rank's block of `output`.
  Result all_gather(ConstBuffer input, Buffer output) const {
    return add({Kind::all_gather, input, output});
  }
  Result all_gather(ConstBuffer input, Buffer output, Counts counts) const {
    return add({Kind::all_gather, input, output, {}, 0, true, {}, counts});
  }

  /// In place if `output` is this rank's block of `input`.
  Result reduce_scatter(ConstBuffer input, Buffer output, ReduceOp op = ReduceOp::sum) const {
    return add({Kind::reduce_scatter, input, output, op});
  }
  Result reduce_scatter(ConstBuffer input, Buffer output, Counts counts,
                        ReduceOp op = ReduceOp::sum) const {
    return add({Kind::reduce_scatter, input, output, op, 0, true, counts});
  }

  /// Only the root's `output` is used. In place if the root's `input` is its own block of `output`.
  Result gather(ConstBuffer input, Buffer output, Rank root) const {
    return add({Kind::gather, input, output, {}, root});
  }

  /// Only the root's `input` is used. In place if the root's `output` is its own block of `input`.
  Result scatter(ConstBuffer input, Buffer output, Rank root) const {
    return add({Kind::scatter, input, output, {}, root});
  }

  /// Block i of `input` goes to rank i, and block i of `output` comes from it. The even form is in
  /// place if `input` equals `output`.
  Result all_to_all(ConstBuffer input, Buffer output) const {
    return add({Kind::all_to_all, input, output});
  }
  Result all_to_all(ConstBuffer input, Buffer output, Counts input_counts,
                    Counts output_counts) const {
    return add({Kind::all_to_all, input, output, {}, 0, true, input_counts, output_counts});
  }

  /// Messages between two ranks arrive in order. A send may wait for its receive, so ranks that
  /// send to each other, or to themselves, put both in one Batch.
  Result send(ConstBuffer values, Rank peer) const {
    return add({Kind::send, values, {}, {}, peer});
  }
  Result recv(Buffer values, Rank peer) const { return add({Kind::recv, {}, values, {}, peer}); }

 private:
  Result add(const detail::Operation& operation) const {
    return const_cast<Self&>(static_cast<const Self&>(*this)).submit(operation);
  }
};

}  // namespace regroup
