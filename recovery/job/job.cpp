// The public Job and Step, which pass each call on to Job::Impl or one of its collaborators.

#include "recovery/job/job_impl.hpp"
#include "src/base/units.hpp"
#include "src/health/resources.hpp"

namespace regroup {
namespace {

StateEntry entry_for(std::string name, Buffer memory, Protection protection) {
  using protocol::StateKind;
  const StateKind kind = protection == Protection::replicated ? StateKind::replicated
                         : protection == Protection::rewound  ? StateKind::rewound
                                                              : StateKind::per_rank;
  StateEntry entry{{std::move(name), kind, {}, memory.type(), memory.count()}, memory};
  entry.declaration.inherited = protection == Protection::inherited;
  return entry;
}

Auditor& auditor_of(const detail::StepState& step, const char* call) {
  require(step.auditor != nullptr && !step.committed,
          "{} must be called in a step, before its commit point", call);
  return *step.auditor;
}

}  // namespace

Job Job::join(const Options& options) {
  validate(options);
  // A peer can cost two descriptors, because two members that connect to each other at the same
  // time have two sockets for a while. In a large job a rank connects to only a few of the others.
  require_descriptors(32 + 2 * std::min(options.world_size, 64), "to join the job");
  auto impl = std::make_unique<Impl>(options);
  impl->join();
  return Job(std::move(impl));
}

Job::Job(std::unique_ptr<Impl> impl) noexcept : impl_(std::move(impl)) {}
Job::Job(Job&& other) noexcept = default;

Job& Job::operator=(Job&& other) noexcept {
  const Job previous(std::exchange(impl_, std::move(other.impl_)));
  return *this;
}

Job::~Job() {
  if (!impl_) return;
  std::uncaught_exceptions() == 0 ? impl_->exits.finish()
                                  : impl_->exits.fail("an exception ends the program");
}

void Job::fail(std::string_view reason) noexcept {
  impl_->exits.fail(reason);
  impl_.reset();
}

void Job::abandon() noexcept { impl_.reset(); }

const Options& Job::options() const noexcept { return impl_->runtime.options; }
MemberId Job::member() const noexcept { return impl_->runtime.member; }
Generation Job::generation() const noexcept { return impl_->runtime.generation; }
Rank Job::rank() const noexcept { return impl_->runtime.rank; }
int Job::world_size() const noexcept { return impl_->session.mesh().world(); }
Mesh Job::mesh() const { return impl_->session.mesh(); }
std::int64_t Job::step() const noexcept { return impl_->runtime.step(); }
std::int64_t Job::consumed_microbatches() const noexcept {
  return impl_->declarations.counters().consumed;
}
bool Job::catching_up() const noexcept { return impl_->runtime.machine.is_behind(); }

void Job::set_mesh(const MeshShape& shape) { impl_->set_mesh(shape); }
Group Job::world() { return group("world"); }
Group Job::group(std::string_view name) { return impl_->runtime.group(name); }
Group Job::group(std::vector<Rank> ranks) { return impl_->declarations.group(std::move(ranks)); }
Group Job::local_group(std::vector<Rank> ranks) {
  return impl_->runtime.comm.local_group(std::move(ranks));
}
Group Job::duplicate(const Group& group) { return impl_->runtime.comm.duplicate(group); }

Registration Job::protect(std::string name, Buffer memory, Protection protection,
                          const Group& group) {
  require(memory.data() != nullptr || memory.count() == 0, "state '{}' has no memory", name);
  if (protection == Protection::derived) {
    impl_->declarations.require_unfrozen("state");
    return Registration(impl_->declarations.table().add_derived(std::move(name), memory));
  }
  return Registration(
      impl_->declarations.declare(entry_for(std::move(name), memory, protection), group));
}

ResizableState Job::protect_resizable(std::string name, Buffer memory,
                                      ResizableState::Resize resize, Protection protection,
                                      const Group& group) {
  require(protection != Protection::derived && resize,
          "resizable state '{}' needs a resize function, and cannot be derived", name);
  require(memory.data() != nullptr || memory.count() == 0, "state '{}' has no memory", name);
  StateEntry entry = entry_for(std::move(name), memory, protection);
  entry.declaration.count = 1;
  entry.declaration.resizable = true;
  entry.resize = std::move(resize);
  entry.is_optional = memory.count() == 0;
  return ResizableState(impl_->declarations.declare(std::move(entry), group));
}

ShardedState Job::shard(std::string name, ShardedSpec spec, const Group& group) {
  return ShardedState(impl_->declarations.declare(
      {.declaration =
           {std::move(name), protocol::StateKind::sharded, {}, spec.type, spec.count, spec.granule},
       .memory = spec.device ? Buffer().on(*spec.device) : Buffer(),
       .external_storages = std::move(spec.memory),
       .initialize = std::move(spec.initialize),
       .contents = std::move(spec.contents)},
      group));
}

void Job::set_batching(Batching batching) { impl_->declarations.set_batching(std::move(batching)); }

void Job::require_same(std::string_view name, std::string value) {
  impl_->declarations.require_same(name, std::move(value));
}

Registration Job::on_start(std::function<void()> hook) {
  impl_->declarations.require_unfrozen("a start hook");
  return impl_->declarations.on_start.add(std::move(hook));
}

Registration Job::on_publish(std::function<void()> hook) {
  impl_->declarations.require_unfrozen("a publish hook");
  return impl_->declarations.on_publish.add(std::move(hook));
}

Registration Job::after_update(std::function<void()> hook) {
  return impl_->declarations.after_update.add(std::move(hook));
}

Registration Job::after_restore(std::function<void()> hook) {
  return impl_->declarations.after_restore.add(std::move(hook));
}

Registration Job::before_recovery(std::function<void(const Fault&)> hook) {
  return impl_->declarations.before_recovery.add(std::move(hook));
}

Registration Job::after_recovery(std::function<void(const Recovery&)> hook) {
  return impl_->declarations.after_recovery.add(std::move(hook));
}

Registration Job::on_hang(std::function<std::string()> hook) {
  return impl_->runtime.stack_dumper.add(std::move(hook));
}

void Job::remember(std::string key, std::string value) {
  impl_->declarations.require_unfrozen("a result of start-up work");
  impl_->session.remember(std::move(key), std::move(value));
}

std::optional<std::string> Job::recall(const std::string& key) const {
  return impl_->session.recall(key);
}
void Job::limit_world_size(int ranks) { impl_->declarations.limit_world_size(ranks); }
void Job::allow_resize_by_restart(int least, int most) {
  impl_->declarations.allow_resize_by_restart(least, most);
}
void Job::allow_communication_in_updates() { impl_->declarations.allow_communication_in_updates(); }
void Job::start_after(std::int64_t step) { impl_->declarations.start_after(step); }
Registration Job::on_reshard(Reshard hook) {
  return impl_->declarations.on_reshard(std::move(hook));
}
Recovery Job::recover_at_full_size() { return impl_->recover(true); }
void Job::missed_start_up() noexcept { impl_->loader.note_missed_start_up(); }

void Job::run(const std::function<Next()>& plan, const std::function<void(Step&)>& body) {
  impl_->run(plan, body);
}

std::int64_t Job::sections() const noexcept { return impl_->runtime.machine.position().section; }

void Job::run(std::int64_t last_step, const std::function<void(Step&)>& body) {
  impl_->run(last_step, body);
}

bool Job::once(const std::function<void()>& body) { return impl_->once(body); }

Registration Job::long_phase(std::string name, Duration limit) {
  return impl_->runtime.long_phase(std::move(name), limit);
}

void Job::log_scalar(std::string_view name, double value) {
  impl_->runtime.journal.scalar(name, value);
}
Recovery Job::recover() { return impl_->recover(false); }
void Job::check() const { impl_->runtime.latch.check(); }

std::optional<std::string> Job::store(StoreOp op, std::string key, std::string value,
                                      std::string expected) {
  using protocol::Store;
  require(key.size() <= Store::max_key_bytes,
          "a key of the store has {} bytes, and the limit is {}", key.size(), Store::max_key_bytes);
  require(std::max(value.size(), expected.size()) <= Store::max_bytes,
          "a value is past the store's limit of {}", format_size(Store::max_bytes));
  protocol::StoreReply reply = impl_->session.client().ask_store(
      {op, std::move(key), std::move(value), std::move(expected)});
  require(reply.error.empty(), "{}", reply.error);
  return std::move(reply.value);
}

void Job::stop(std::string_view reason) { impl_->stop(reason); }
void Job::abort(std::string_view reason) { impl_->session.abort(Cause::application, reason); }
void Job::roll_back(std::int64_t step, std::string_view reason) { impl_->roll_back(step, reason); }
void Job::roll_back(std::int64_t step, std::string_view reason, MicrobatchRange bad) {
  require(bad.begin >= 0 && bad.begin < bad.end, "the bad microbatches, [{}, {}), are no range",
          bad.begin, bad.end);
  try {
    impl_->roll_back(step, reason);
  } catch (const StepAborted&) {
    impl_->transactions.auditor().mark_bad(bad);
    throw;
  }
}
detail::StepChecks& Job::checks() noexcept { return impl_->transactions.auditor(); }
std::vector<std::int64_t> Job::skipped_steps() const {
  return impl_->declarations.ledger().skipped_steps();
}
void Job::report_damage(ConstBuffer memory, std::string_view reason) {
  impl_->declarations.report_damage(memory, reason);
}
void Job::request_stop(std::string_view reason) { impl_->session.request_stop(reason); }
void Job::handle_signals() { impl_->runtime.signals.install(); }
void Job::request_leave() noexcept { impl_->session.request_leave(); }

std::int64_t Step::number() const noexcept { return state_.number; }
std::span<const MicrobatchId> Step::microbatches() const noexcept { return state_.microbatches; }
int Step::global_microbatches() const noexcept { return state_.global_microbatches; }

std::uint64_t Step::seed(MicrobatchId id) const noexcept {
  // This is SplitMix64's finaliser. Resumed jobs depend on these values, so they can never change.
  const auto mix = [](std::uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  };
  return mix(mix(state_.seed) + 0x9e3779b97f4a7c15 * (static_cast<std::uint64_t>(id) + 1));
}

void Step::commit() { state_.commit(); }
bool Step::committed() const noexcept { return state_.committed; }

void Step::on_update(std::function<void()> update) {
  require(update != nullptr, "an update cannot be empty");
  state_.updates.push_back(std::move(update));
}

void Step::on_commit(std::function<void()> committed) {
  require(committed != nullptr, "a commit hook cannot be empty");
  state_.commits.push_back(std::move(committed));
}

void Step::skip(std::string_view reason) { auditor_of(state_, "skip()").skip(reason); }
void Step::alarm(std::string_view reason) { auditor_of(state_, "alarm()").own_alarm(reason); }
void Step::check(Buffer gradients) { auditor_of(state_, "check()").check(gradients); }
bool Step::skipped() const noexcept { return state_.auditor && state_.auditor->is_skipping(); }
bool Step::replaying() const noexcept { return state_.auditor && state_.auditor->is_replaying(); }

}  // namespace regroup
