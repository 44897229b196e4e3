// The back end for host memory. It turns operations into tasks, which the Engine then drives.

#include "src/collective/batch_state.hpp"
#include "src/collective/validate.hpp"

namespace regroup::collective {
namespace {

// Above this size, copying an all_reduce into and out of a bundle costs more than the round saved.
constexpr std::size_t max_coalesced_part_bytes = std::size_t{16} << 10;
constexpr std::size_t max_bundle_parts = 64;

/// How many of the first `operations` can travel as one bundle. A bundle reads all of its inputs
/// before it writes any output, so no part may need the result of an earlier one.
std::size_t count_bundled(std::span<const Operation> operations) {
  const Operation& first = operations.front();
  const auto is_alike = [&](const Operation& each) {
    return each.input.bytes() <= max_coalesced_part_bytes && each.op == first.op &&
           each.input.type() == first.input.type();
  };
  operations = operations.first(std::min(operations.size(), max_bundle_parts));
  const auto alike = std::ranges::find_if_not(operations, is_alike) - operations.begin();
  return count_coalescible(
      operations.first(alike), [](const Operation& earlier, const Operation& next) {
        return next.kind == Kind::all_reduce && !overlap(earlier.output, next.input);
      });
}

/// A batch on the host. It owns the tasks, so destroying it cancels those that are unfinished.
class HostBatch final : public detail::BatchState {
 public:
  using BatchState::BatchState;

  ~HostBatch() override {
    if (tasks_.empty()) return;
    const auto lock = engine_.lock();
    engine_.cancel(completion_, group_->name());
  }

  void run() override {
    const auto lock = engine_.lock();
    start_tasks();
    engine_.wait(completion_, group_->name());
  }

  void start() override {
    const auto lock = engine_.lock();
    start_tasks();
    engine_.leave_running();
  }

  void wait() override {
    const auto lock = engine_.lock();
    engine_.wait(completion_, group_->name());
  }

  bool done() override {
    const auto lock = engine_.lock();
    return engine_.done(completion_);
  }

 private:
  void start_tasks() {
    admit();
    for (std::span<const Operation> rest = operations_; !rest.empty();) {
      const std::size_t count = count_bundled(rest);
      tasks_.push_back(count == 1 ? Task{rest.front()} : coalesce(rest.first(count)));
      tasks_.back().queue = &group_->queue_for(rest.front());
      rest = rest.subspan(count);
    }
    engine_.start(tasks_, completion_);
  }

  /// Returns one task that does the work of all the all_reduces in `parts`.
  Task coalesce(std::span<const Operation> parts) {
    std::size_t count = 0;
    for (const Operation& part : parts) count += part.input.count();
    const DataType type = parts.front().input.type();
    Bundle& bundle = bundles_.emplace_back();
    bundle.parts = parts;
    bundle.packed.resize(count * size_of(type));
    const Buffer packed(bundle.packed.data(), count, type);
    return {{Kind::all_reduce, packed, packed, parts.front().op}, Form::coalesced, &bundle};
  }

  Engine& engine_ = group_->engine();
  std::list<Bundle> bundles_;
  std::vector<Task> tasks_;
  Completion completion_;
};

class HostBackend final : public Backend {
 public:
  explicit HostBackend(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  /// The task lives on the caller's stack, so that a blocking operation allocates nothing.
  void run(detail::GroupState& group, const Operation& operation, Form form) override {
    const auto lock = engine_->lock();
    Task task{group.admit_single(operation), form};
    task.queue = &group.queue_for(operation);
    Completion completion;
    engine_->start({&task, 1}, completion);
    engine_->wait(completion, group.name());
  }

  std::unique_ptr<detail::BatchState> make_batch(
      std::shared_ptr<detail::GroupState> group) override {
    return std::make_unique<HostBatch>(std::move(group));
  }

  void close() override { engine_->close(); }

  void quiesce() override {
    const auto lock = engine_->lock();
    engine_->quiesce();
  }

  bool idle() const override {
    const auto lock = engine_->lock();
    return engine_->idle();
  }

  void extend_deadlines(Clock::time_point until) noexcept override {
    engine_->extend_deadlines(until);
  }

  void install(const Roster& roster) override { engine_->install(roster); }
  bool has_used(int group) const override { return engine_->has_used(group); }
  Stall stall() const override { return engine_->stalls().stall(); }

 private:
  const std::shared_ptr<Engine> engine_;
};

}  // namespace

std::shared_ptr<Backend> make_host_backend(std::shared_ptr<Engine> engine) {
  return std::make_shared<HostBackend>(std::move(engine));
}

}  // namespace regroup::collective
