// Batch and Work, and the part of a batch that is the same on every back end.

#include <algorithm>
#include <utility>

#include "src/base/check.hpp"
#include "src/collective/batch_state.hpp"
#include "src/collective/validate.hpp"

namespace regroup {
namespace {

using detail::Kind;
using detail::Operation;

/// Turns each send from rank `self` to itself into a local copy: gives the send the output buffer
/// of the matching recv, and removes that recv.
void pair_messages_to_self(std::vector<Operation>& operations, Rank self) {
  const auto is = [self](Kind kind) {
    return [self, kind](const Operation& each) { return each.kind == kind && each.peer == self; };
  };
  const auto sends = std::count_if(operations.begin(), operations.end(), is(Kind::send));
  const auto recvs = std::count_if(operations.begin(), operations.end(), is(Kind::recv));
  require(sends == recvs, "a batch has {} sends from rank {} to itself, but {} recvs", sends, self,
          recvs);
  auto recv = operations.begin();
  for (Operation& send : operations) {
    if (!is(Kind::send)(send)) continue;
    recv = std::find_if(recv, operations.end(), is(Kind::recv));
    send.output = (recv++)->output;
    require(send.input.count() == send.output.count() && send.input.type() == send.output.type(),
            "rank {} sends itself {} {}, but expects {} {}", self, send.input.count(),
            to_string(send.input.type()), send.output.count(), to_string(send.output.type()));
    require(
        send.input.data() == send.output.data() || !collective::overlap(send.input, send.output),
        "rank {} sends itself a buffer that partly overlaps the one for the recv", self);
  }
  std::erase_if(operations, is(Kind::recv));
}

}  // namespace

void detail::BatchState::add(Operation operation) {
  for (Counts* counts : {&operation.input_counts, &operation.output_counts}) {
    if (!counts->empty()) *counts = counts_.emplace_back(counts->begin(), counts->end());
  }
  operations_.push_back(operation);
}

std::optional<CudaStream> detail::BatchState::admit() {
  std::optional<CudaStream> stream;
  for (Operation& operation : operations_) {
    const Operation admitted = group_->admit(operation);
    const std::optional<CudaStream> own = collective::device_stream(operation, admitted);
    if (&operation == &operations_.front()) stream = own;
    require(own == stream,
            "a batch must be all on the host, as a barrier is, or all on one stream");
    operation = admitted;
  }
  pair_messages_to_self(operations_, group_->rank());
  // Ranks have the same collectives but different messages. With the messages moved to the end, the
  // same collectives are adjacent on every rank, and so every rank coalesces the same ones.
  std::stable_partition(operations_.begin(), operations_.end(), [](const Operation& operation) {
    return !collective::is_point_to_point(operation.kind);
  });
  return stream;
}

void detail::BatchState::log_sent() {
  is_logged_ = group_->engine().exchanges().is_open();
  if (!is_logged_) return;
  for (const Operation& operation : operations_) group_->log(operation, true);
}

void detail::BatchState::log_received(std::optional<CudaStream> waiting) {
  if (!is_logged_) return;
  std::call_once(has_logged_received_, [&] {
    for (Operation operation : operations_) {
      if (waiting && operation.output.on_device()) operation.output = operation.output.on(*waiting);
      group_->log(operation, false);
    }
  });
}

Work::Work() noexcept = default;
Work::Work(std::unique_ptr<detail::BatchState> state) noexcept : state_(std::move(state)) {}
Work::Work(Work&& other) noexcept = default;
Work& Work::operator=(Work&& other) noexcept = default;
Work::~Work() = default;

void Work::wait() {
  if (!state_) return;
  state_->wait();
  state_->log_received();
}

void Work::wait(CudaStream stream) {
  if (!state_) return;
  state_->wait_on(stream);
  state_->log_received(stream);
}

std::optional<CudaStream> Work::stream() const { return state_ ? state_->stream() : std::nullopt; }

bool Work::done() const {
  if (!state_) return true;
  if (!state_->done()) return false;
  if (!state_->stream()) state_->log_received();
  return true;
}

Batch::Batch(std::shared_ptr<detail::GroupState> group) : group_(std::move(group)) {}
Batch::Batch(Batch&& other) noexcept = default;
Batch& Batch::operator=(Batch&& other) noexcept = default;
Batch::~Batch() = default;

Batch& Batch::submit(const Operation& operation) {
  require(group_ != nullptr, "this Batch has been moved from");
  // The first operation chooses the back end. BatchState::admit() checks that the others fit it.
  if (!state_) state_ = group_->backend_for(operation).make_batch(group_);
  state_->add(operation);
  return *this;
}

Batch& Batch::order_with_collectives() noexcept {
  is_ordered_with_collectives_ = true;
  return *this;
}

/// Leaves the batch empty.
std::unique_ptr<detail::BatchState> Batch::take() noexcept {
  const bool is_ordered = std::exchange(is_ordered_with_collectives_, false);
  if (state_) state_->is_ordered_with_collectives = is_ordered;
  return std::move(state_);
}

Work Batch::start() {
  auto state = take();
  if (state) state->log_sent();
  if (state) state->start();
  return Work(std::move(state));
}

void Batch::run() {
  const auto state = take();
  if (!state) return;
  state->log_sent();
  state->run();
  state->log_received();
}

}  // namespace regroup
