#include <algorithm>
#include <list>

#include "regroup/group.hpp"
#include "src/base/check.hpp"
#include "src/collective/group_state.hpp"
#include "src/collective/nccl/device_group.hpp"
#include "src/collective/validate.hpp"

namespace regroup {
namespace {

using collective::Task;
using detail::Kind;
using detail::Operation;

// Beyond these, copying in and out costs more than the rounds that it saves.
constexpr std::size_t max_coalesced_part_bytes = std::size_t{16} << 10;
constexpr std::size_t max_coalesced_parts = 64;

bool is_small_all_reduce(const Operation& operation) {
  return operation.kind == Kind::all_reduce && operation.input.bytes() <= max_coalesced_part_bytes;
}

/// How many operations at the start of `operations` can travel as one.
std::size_t coalescible(std::span<const Operation> operations) {
  const Operation& first = operations.front();
  if (!is_small_all_reduce(first)) return 1;
  std::size_t count = 1;
  for (; count < std::min(operations.size(), max_coalesced_parts); ++count) {
    const Operation& next = operations[count];
    if (!is_small_all_reduce(next) || next.op != first.op) break;
    if (next.input.type() != first.input.type()) break;
    const auto feeds_next = [&](const Operation& earlier) {
      return collective::overlap(earlier.output, next.input);
    };
    if (std::any_of(operations.begin(), operations.begin() + count, feeds_next)) break;
  }
  return count;
}

/// Gives each send to `self` the output of its recv, and removes the recv.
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

class detail::BatchState {
 public:
  explicit BatchState(std::shared_ptr<GroupState> group) : group_(std::move(group)) {}
  BatchState(const BatchState&) = delete;
  BatchState& operator=(const BatchState&) = delete;

  ~BatchState() {
    if (tasks_.empty()) return;
    const auto lock = engine().lock();
    engine().cancel(completion_, group_->name());
  }

  void add(Operation operation) {
    operation.input_counts = keep(operation.input_counts);
    operation.output_counts = keep(operation.output_counts);
    operations_.push_back(operation);
  }

  void run() {
    if (on_device()) return launch();
    const auto lock = engine().lock();
    queue();
    engine().wait(completion_, group_->name());
  }

  void start() {
    if (on_device()) return launch();
    const auto lock = engine().lock();
    queue();
    engine().leave_running();
  }

  void wait() {
    if (launch_) {
      const Stopwatch::Pause pause(engine().stopwatch());
      return group_->device_engine().wait(*launch_);
    }
    const auto lock = engine().lock();
    engine().wait(completion_, group_->name());
  }

  bool done() {
    if (launch_) return group_->device_engine().done(*launch_);
    const auto lock = engine().lock();
    return engine().done(completion_);
  }

 private:
  collective::Engine& engine() const { return group_->engine(); }

  Counts keep(Counts counts) {
    return counts.empty() ? Counts{} : counts_.emplace_back(counts.begin(), counts.end());
  }

  bool on_device() const {
    return std::any_of(operations_.begin(), operations_.end(), [](const Operation& operation) {
      return operation.input.on_device() || operation.output.on_device();
    });
  }

  void launch() {
    auto lock = engine().lock();
    std::optional<CudaStream> stream;
    for (Operation& operation : operations_) {
      const Operation admitted = group_->admit(operation);
      const std::optional<CudaStream> own = collective::device_stream(operation, admitted);
      require(own && own == stream.value_or(*own),
              "a batch must be all on the host, as a barrier is, or all on one stream");
      stream = own;
      operation = admitted;
    }
    arrange();
    launch_ = group_->launch(operations_, stream.value(), lock);
  }

  void arrange() {
    pair_messages_to_self(operations_, group_->rank());
    // Messages go last, so that ranks coalesce alike whatever they send in between.
    std::stable_partition(operations_.begin(), operations_.end(), [](const Operation& operation) {
      return !collective::is_point_to_point(operation.kind);
    });
  }

  void queue() {
    for (Operation& operation : operations_) operation = group_->admit(operation);
    arrange();
    for (std::span<const Operation> rest = operations_; !rest.empty();) {
      const std::size_t count = coalescible(rest);
      tasks_.push_back(count == 1 ? Task{rest.front()} : coalesce(rest.first(count)));
      tasks_.back().queue = &group_->stream(rest.front());
      rest = rest.subspan(count);
    }
    engine().start(tasks_, completion_);
  }

  Task coalesce(std::span<const Operation> parts) {
    std::size_t count = 0;
    for (const Operation& part : parts) count += part.input.count();
    const DataType type = parts.front().input.type();
    collective::Bundle& bundle = bundles_.emplace_back();
    bundle.parts = parts;
    bundle.packed.resize(count * size_of(type));
    const Buffer packed(bundle.packed.data(), count, type);
    return {
        {Kind::all_reduce, packed, packed, parts.front().op}, collective::Form::coalesced, &bundle};
  }

  const std::shared_ptr<GroupState> group_;
  std::vector<Operation> operations_;
  std::list<std::vector<std::size_t>> counts_;
  std::list<collective::Bundle> bundles_;
  std::vector<Task> tasks_;
  collective::Completion completion_;
  std::shared_ptr<collective::Launch> launch_;
};

Work::Work() noexcept = default;
Work::Work(std::unique_ptr<detail::BatchState> state) noexcept : state_(std::move(state)) {}
Work::Work(Work&& other) noexcept = default;
Work& Work::operator=(Work&& other) noexcept = default;
Work::~Work() = default;

void Work::wait() {
  if (state_) state_->wait();
}

bool Work::done() const { return !state_ || state_->done(); }

Batch::Batch(std::shared_ptr<detail::GroupState> group) : group_(std::move(group)) {}
Batch::Batch(Batch&& other) noexcept = default;
Batch& Batch::operator=(Batch&& other) noexcept = default;
Batch::~Batch() = default;

Batch& Batch::submit(const Operation& operation) {
  require(group_ != nullptr, "this Batch has been moved from");
  if (!state_) state_ = std::make_unique<detail::BatchState>(group_);
  state_->add(operation);
  return *this;
}

Work Batch::start() {
  auto state = std::move(state_);
  if (state) state->start();
  return Work(std::move(state));
}

void Batch::run() {
  if (const auto state = std::move(state_)) state->run();
}

}  // namespace regroup
