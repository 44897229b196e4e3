#include "recovery/job/declarations.hpp"

#include <fmt/format.h>

#include <set>

#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

using namespace protocol;

constexpr int max_microbatches = 1 << 20;
constexpr std::size_t max_settings = 4096;
constexpr std::size_t max_setting_bytes = 4096;
constexpr std::string_view reserved_prefix = "regroup/";

}  // namespace

ProgramDeclarations::ProgramDeclarations(MemberRuntime& runtime, MemberSession& session,
                                         std::function<void()> before_release)
    : runtime_(runtime),
      session_(session),
      table_(
          runtime.options.verify_state, [this] { raise_damage(); }, std::move(before_release)) {}

void ProgramDeclarations::require_unfrozen(const char* what) const {
  require(!is_frozen(), "{} must be declared before the first step", what);
}

bool ProgramDeclarations::is_new_shape(const MeshShape& shape) const {
  if (declaration_.shape == shape) return false;
  require_unfrozen("the mesh");
  require(table_.entries().empty(), "the mesh must be set before any state is declared");
  require(!declaration_.shape || runtime_.generation == 0,
          "the mesh cannot change after a recovery");
  return true;
}

Group ProgramDeclarations::group(std::vector<Rank> ranks) {
  std::string members = fmt::format("ranks {}", fmt::join(ranks, ","));
  Group group = runtime_.comm.group(std::move(ranks));
  if (!is_frozen()) declaration_.settings[fmt::format("group {}", group.index())] = members;
  return group;
}

std::shared_ptr<StateEntry> ProgramDeclarations::declare(StateEntry entry, const Group& group) {
  require_unfrozen("state");
  const std::string name = quote(entry.declaration.name);
  require(!entry.declaration.name.starts_with(reserved_prefix),
          "state {}: names that begin with '{}' are Regroup's", name, reserved_prefix);
  require(group.index() < GroupRule::index_limit,
          "state {} needs a group of the mesh, not a list of ranks", name);
  const GroupRule rule = GroupRule::parse(group.name());
  const bool spans_dense =
      rule.spans(Axis::dp) && (rule.spans(Axis::cp) || session_.mesh().shape().cp == 1);
  require(spans_dense || rule.spans(Axis::expert_dp),
          "state {} needs a group that spans all of its copies, such as 'dp-cp' or 'expert_dp', "
          "not '{}'",
          name, group.name());
  entry.declaration.group = rule.name();
  return table_.add(std::move(entry));
}

void ProgramDeclarations::set_batching(Batching batching) {
  if (!is_restoring_) require_unfrozen("the batching");
  require(batching.microbatches >= 1 && batching.microbatches <= max_microbatches,
          "a step needs 1 to {} microbatches, not {}", max_microbatches, batching.microbatches);
  batching_ = std::move(batching);
}

void ProgramDeclarations::limit_world_size(int ranks) {
  const int world = session_.mesh().world();
  const int least = runtime_.options.strategies.elastic ? runtime_.options.min_world_size : world;
  require(ranks >= least, "the job has work for {} ranks, but may not have fewer than {}", ranks,
          least);
  world_limit_ = ranks;
  if (world <= ranks) return;
  session_.abort(Cause::membership, "the job has more ranks than it has work for");
  if (runtime_.is_in_call) runtime_.latch.check();
}

void ProgramDeclarations::allow_resize_by_restart(int least, int most) {
  require(least >= 1 && most >= 1, "a job cannot restart with {} to {} ranks", least, most);
  least_restart_size_ = least;
  if (declaration_.most_restart_size == std::min(most, max_ranks)) return;
  require_unfrozen("the largest size for a restart");
  declaration_.most_restart_size = std::min(most, max_ranks);
}

void ProgramDeclarations::allow_communication_in_updates() {
  require(Policy::of(runtime_.options).has_checkpoints(),
          "an update that communicates survives a fault only through a checkpoint, so it needs "
          "--checkpoint-memory above 0, or a --checkpoint-dir");
  require_same("communication in updates", "allowed");
  updates_communicate_ = true;
}

void ProgramDeclarations::start_after(std::int64_t step) {
  require_unfrozen("the first step");
  require(step >= 0 && step < INT32_MAX, "a job cannot start after step {}", step);
  first_step_ = step;
}

Registration ProgramDeclarations::on_reshard(Job::Reshard hook) {
  require_unfrozen("a reshard hook");
  require(hook && reshard_.expired(), "a job has one reshard hook, which cannot be empty");
  auto kept = std::make_shared<Job::Reshard>(std::move(hook));
  reshard_ = kept;
  return Registration(std::move(kept));
}

void ProgramDeclarations::require_same(std::string_view name, std::string value) {
  require_unfrozen("a setting");
  require(name.size() + value.size() <= max_setting_bytes &&
              declaration_.settings.size() < max_settings,
          "setting {} is past the limit of {} settings of {} bytes", quote(name), max_settings,
          max_setting_bytes);
  declaration_.settings["setting " + quote(name)] = std::move(value);
}

void ProgramDeclarations::freeze() {
  if (is_frozen()) return;
  counters_entry_ = table_.add({{std::string(reserved_prefix) + "counters", StateKind::replicated,
                                 "world", DataType::int64, 2},
                                Buffer(&counters_, 2, DataType::int64)});
  ledger_.declare(table_, std::string(reserved_prefix) + "ledger");
  // A checkpoint lists only the per-rank state that it holds, so a missing stable id would go
  // unnoticed. Each group with per-rank state therefore gets a marker, which is mirrored like that
  // state but is listed for every stable id. "seat" is the stored format's word for a stable id.
  std::set<std::string> groups;
  for (const auto& entry : table_.entries()) {
    if (entry->is(StateKind::per_rank)) groups.insert(entry->declaration.group);
  }
  for (const std::string& group : groups) {
    stable_id_markers_.push_back(
        table_.add({.declaration = {fmt::format("{}seat/{}", reserved_prefix, group),
                                    StateKind::per_rank, group, DataType::uint8, 1},
                    .memory = Buffer(&stable_id_marker_, 1, DataType::uint8)}));
    stable_id_markers_.back()->marks_stable_ids = true;
  }
  table_.close();
  on_publish.forget_dropped();
  if (!declaration_.shape) {
    declaration_.shape = MeshShape{};
    declaration_.model_coords = ModelCoords{};
  }
  declaration_.states = table_.declarations();
  declaration_.settings["the batching"] =
      fmt::format("{} microbatches{} with seed {}", batching_.microbatches,
                  batching_.ramp ? " at most" : "", batching_.seed);
  const Options& options = runtime_.options;
  declaration_.settings["the checking of arithmetic"] =
      fmt::format("audit_every {}, audit_roll_back {}, spike_factor {}, max_skips {}",
                  options.audit_every ? std::to_string(*options.audit_every) : "unset",
                  options.audit_roll_back, options.spike_factor, options.max_skips);
  declaration_.settings["the checking of state"] =
      runtime_.options.verify_state
          ? fmt::format("on, comparing every {} steps", runtime_.options.compare_every)
          : "off";
  declaration_.complete = true;
  session_.watch_device();
  if (runtime_.machine.is_admitted()) session_.client().send(declaration_);
  warn_of_host_loss_risk();
}

void ProgramDeclarations::warn_of_host_loss_risk() {
  if (session_.view().index_of(runtime_.member) != 0 || !is_frozen()) return;
  const auto why = host_loss_risk(session_.view(), declaration_.states, runtime_.options.replicas);
  if (std::exchange(host_loss_risk_, why) == why || !why) return;
  log::warning("the loss of one host would lose the steps since the last checkpoint: {}", *why);
}

void ProgramDeclarations::report_damage(ConstBuffer memory, std::string_view reason) {
  table_.report(memory);
  session_.abort(Cause::memory, reason);
}

/// Throws StepAborted if any state has been found damaged since the last call. The member's next
/// report leaves the damaged ranges out, so the planner has them rewritten from a good copy.
void ProgramDeclarations::raise_damage() {
  const std::string damage = table_.take_damage();
  if (damage.empty()) return;
  session_.abort(Cause::memory, damage);
  runtime_.latch.check();
}

void ProgramDeclarations::restore_state() {
  if (table_.restore()) run_restore_hooks();
}

void ProgramDeclarations::run_restore_hooks() {
  const ScopedFlag restoring(is_restoring_);
  const NoOperations local(runtime_.comm, "in a restore hook");
  after_restore.run();
}

void ProgramDeclarations::run_deferring_failure(const char* where,
                                                const std::function<void()>& hooks) {
  const NoOperations local(runtime_.comm, where);
  try {
    hooks();
  } catch (...) {
    log::error("the program threw {}: {}", where, describe_current_exception());
    if (!hook_failure_) hook_failure_ = std::current_exception();
  }
}

void ProgramDeclarations::rethrow_hook_failure() {
  if (hook_failure_) std::rethrow_exception(std::exchange(hook_failure_, nullptr));
}

}  // namespace regroup
