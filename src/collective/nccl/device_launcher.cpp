#include "src/collective/nccl/device_launcher.hpp"

#include <algorithm>
#include <numeric>

#include "src/collective/validate.hpp"
#include "src/device/kernels.hpp"
#include "src/device/memory.hpp"

namespace regroup::collective {
namespace {

bool all_equal(const std::vector<std::size_t>& sizes) {
  return std::ranges::adjacent_find(sizes, std::not_equal_to()) == sizes.end();
}

/// Calls visit(rank, block) for each block that has elements.
template <class Whole, class Visit>
void for_each_block(Whole whole, const std::vector<std::size_t>& sizes, Visit visit) {
  std::size_t offset = 0;
  for (Rank rank = 0; rank < std::ssize(sizes); offset += sizes[rank++]) {
    if (sizes[rank] != 0) visit(rank, whole.slice(offset, sizes[rank]));
  }
}

/// Whether `operation` is a floating-point min or max, in which NCCL would drop NaNs.
bool compares_floats(const Operation& operation) {
  return reduces(operation.kind) && is_floating(operation.input.type()) &&
         (operation.op == ReduceOp::min || operation.op == ReduceOp::max);
}

}  // namespace

bool DeviceLauncher::needs_order(const Operation& operation) const noexcept {
  return ordered_ && reduces(operation.kind) && is_floating(operation.input.type());
}

std::size_t DeviceLauncher::coalescible(std::span<const Operation> operations) const {
  if (size_ == 1) return 1;
  const auto is_native = [&](const Operation& each) {
    const bool may_join = each.kind == Kind::all_reduce || each.kind == Kind::all_gather ||
                          each.kind == Kind::reduce_scatter;
    return may_join && !needs_order(each) && !compares_floats(each);
  };
  // NCCL may run the calls of one launch in any order, so none may touch what another writes.
  return count_coalescible(operations, [&](const Operation& earlier, const Operation& next) {
    return is_native(earlier) && is_native(next) && !overlap(earlier.output, next.input) &&
           !overlap(earlier.output, next.output) && !overlap(earlier.input, next.output);
  });
}

void DeviceLauncher::launch(std::span<const Operation> collectives) const {
  const Operation& operation = collectives.front();
  const ConstBuffer input = operation.input;
  const Buffer output = operation.output;
  if (size_ == 1) return copy(input, output);
  if (needs_order(operation)) return reduce_in_order(operation);
  if (compares_floats(operation)) return reduce_as_integers(operation);
  switch (operation.kind) {
    case Kind::gather:
      return exchange(input, only(operation.peer, input.count()), output,
                      sizes({}, output.count()));
    case Kind::scatter:
      return exchange(input, sizes({}, input.count()), output,
                      only(operation.peer, output.count()));
    case Kind::all_to_all: return all_to_all(operation);
    default: break;
  }
  Calls calls;
  for (const Operation& each : collectives) {
    if (each.kind == Kind::all_gather) {
      add_all_gather(each.input, each.output, sizes(each.output_counts, each.output.count()),
                     calls);
    } else if (each.kind == Kind::reduce_scatter) {
      add_reduce_scatter(each, calls);
    } else {
      calls.push_back(each);
    }
  }
  issue_(calls);
}

/// Each rank's number of elements: `counts` if given, otherwise `total` split as evenly as
/// possible.
DeviceLauncher::Sizes DeviceLauncher::sizes(Counts counts, std::size_t total) const {
  if (!counts.empty()) return {counts.begin(), counts.end()};
  Sizes shares(size_, total / size_);
  std::fill_n(shares.begin(), total % size_, total / size_ + 1);
  return shares;
}

/// Sizes in which `rank` has `count` elements and every other rank has none.
DeviceLauncher::Sizes DeviceLauncher::only(Rank rank, std::size_t count) const {
  Sizes shares(size_);
  shares[rank] = count;
  return shares;
}

void DeviceLauncher::copy(ConstBuffer from, Buffer to) const {
  device::convert(from.on(stream_), to);
}

void DeviceLauncher::add_all_gather(ConstBuffer block, Buffer whole, const Sizes& sizes,
                                    Calls& calls) const {
  if (all_equal(sizes)) return calls.push_back({Kind::all_gather, block, whole});
  for_each_block(whole, sizes, [&](Rank rank, Buffer part) {
    calls.push_back({Kind::broadcast, rank == self_ ? block : ConstBuffer(part), part, {}, rank});
  });
}

void DeviceLauncher::add_reduce_scatter(const Operation& operation, Calls& calls) const {
  const Sizes shares = sizes(operation.input_counts, operation.input.count());
  if (all_equal(shares)) return calls.push_back(operation);
  for_each_block(operation.input, shares, [&](Rank rank, ConstBuffer part) {
    const Buffer output = rank == self_ ? operation.output : Buffer();
    calls.push_back({Kind::reduce, part, output, operation.op, rank});
  });
}

void DeviceLauncher::all_to_all(const Operation& operation) const {
  const ConstBuffer input = operation.input;
  const Sizes sent = sizes(operation.input_counts, input.count());
  const Sizes received = sizes(operation.output_counts, operation.output.count());
  if (!overlap(input, operation.output)) return exchange(input, sent, operation.output, received);
  const device::Scratch scratch(input.bytes(), stream_);
  const Buffer saved(scratch.data<void>(), input.count(), input.type());
  copy(input, saved);
  exchange(saved, sent, operation.output, received);
}

void DeviceLauncher::exchange(ConstBuffer input, const Sizes& sent, Buffer output,
                              const Sizes& received) const {
  Calls calls;
  ConstBuffer kept;
  for_each_block(input, sent, [&](Rank rank, ConstBuffer part) {
    rank == self_ ? void(kept = part) : calls.push_back({Kind::send, part, {}, {}, rank});
  });
  for_each_block(output, received, [&](Rank rank, Buffer part) {
    rank == self_ ? copy(kept, part) : calls.push_back({Kind::recv, {}, part, {}, rank});
  });
  issue_(calls);
}

/// Each rank collects all terms of its share of the buffer, and combines them itself in rank order.
/// That moves as many bytes as NCCL's ring does.
void DeviceLauncher::reduce_in_order(const Operation& operation) const {
  const ConstBuffer input = operation.input;
  const Sizes shares = operation.kind == Kind::reduce
                           ? only(operation.peer, input.count())
                           : sizes(operation.input_counts, input.count());
  const std::size_t own = shares[self_];
  const std::size_t before = std::reduce(shares.begin(), shares.begin() + self_);
  const Buffer result =
      operation.kind == Kind::all_reduce ? operation.output.slice(before, own) : operation.output;

  const device::Scratch scratch(own * size_ * size_of(input.type()), stream_);
  const Buffer terms = Buffer(scratch.data<void>(), own * size_, input.type()).on(stream_);
  exchange(input, shares, terms, Sizes(size_, own));
  device::reduce(terms, result, operation.op);
  Calls calls;
  if (operation.kind == Kind::all_reduce) add_all_gather(result, operation.output, shares, calls);
  issue_(calls);
}

/// NCCL reduces integers that have the order of the values, in place.
void DeviceLauncher::reduce_as_integers(const Operation& operation) const {
  const ConstBuffer input = operation.input.on(stream_);
  const DataType type = device::order_key_type(input.type());
  const device::Scratch scratch(input.count() * size_of(type), stream_);
  const Buffer keys = Buffer(scratch.data<void>(), input.count(), type).on(stream_);
  std::size_t before = 0;
  if (operation.kind == Kind::reduce_scatter) {
    const Sizes shares = sizes(operation.input_counts, input.count());
    before = std::reduce(shares.begin(), shares.begin() + self_);
  }
  Operation on_keys = operation;
  on_keys.input = keys;
  on_keys.output = keys.slice(before, operation.output.count());

  device::to_order_keys(input, keys, operation.op);
  launch({&on_keys, 1});
  if (on_keys.output.count() == 0) return;
  device::from_order_keys(on_keys.output, operation.output, operation.op);
}

}  // namespace regroup::collective
