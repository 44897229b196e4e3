// What a program declares before its first step.

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "recovery/job/job_impl.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/manifest.hpp"
#include "src/device/memory.hpp"

namespace regroup {
namespace {

using namespace protocol;

constexpr int max_microbatches = 1 << 20;
constexpr std::size_t max_settings = 4096;
constexpr std::size_t max_setting_bytes = 4096;
constexpr std::string_view reserved_prefix = "regroup/";

}  // namespace

void Job::Impl::require_unsealed(const char* what) const {
  require(!declaration_.complete, "{} must be declared before the first step", what);
}

void Job::Impl::set_mesh(const MeshShape& shape) {
  // The job may have shrunk before it knew its mesh, to a size that does not fit it.
  const bool fitting = (generation_ == 0 && machine_.is_admitted()) ||
                       fits(Mesh(options_.world_size, shape).shape(), mesh_.world());
  const Mesh mesh(fitting ? mesh_.world() : options_.world_size, shape);
  if (declaration_.shape == mesh.shape()) return;
  require_unsealed("the mesh");
  require(table_.entries().empty(), "the mesh must be set before any state is declared");
  require(!declaration_.shape || generation_ == 0, "the mesh cannot change after a recovery");

  if (offered_shape_ && offered_shape_ != mesh.shape()) {
    client_->send(Declaration{.shape = mesh.shape()});
    while (client_->await()) continue;  // The coordinator refuses this member, and says why.
    end(Terminated(Terminated::Reason::refused, difference(mesh.shape(), *offered_shape_).value()));
  }
  if (fitting) comm_.set_mesh(mesh);
  declaration_.shape = mesh.shape();
  if (fitting) {
    mesh_ = mesh;
    view_.shape = mesh.shape();
  } else {
    halt("the ranks that are left do not fill the mesh");
    at_boundary_ = false;
    machine_.begin_recovery(Activity::section);
    drive({});
    if (!machine_.is_admitted()) {
      end(Terminated(Terminated::Reason::finished, "the job has no rank for this member"));
    }
  }
  declaration_.model_coords = model_coords_of(mesh_, rank_);
}

Group Job::Impl::group(std::vector<Rank> ranks) {
  std::string members = fmt::format("ranks {}", fmt::join(ranks, ","));
  Group group = comm_.group(std::move(ranks));
  if (!declaration_.complete) {
    declaration_.settings[fmt::format("group {}", group.index())] = std::move(members);
  }
  return group;
}

std::shared_ptr<StateEntry> Job::Impl::declare(StateEntry entry, const Group& group) {
  require_unsealed("state");
  const std::string name = quote(entry.declaration.name);
  require(!entry.declaration.name.starts_with(reserved_prefix),
          "state {}: names that begin with '{}' are Regroup's", name, reserved_prefix);
  require(group.index() < GroupRule::index_limit,
          "state {} needs a group of the mesh, not a list of ranks", name);
  const GroupRule rule = GroupRule::parse(group.name());
  const bool spans_dense = rule.spans(Axis::dp) && (rule.spans(Axis::cp) || mesh_.shape().cp == 1);
  require(spans_dense || rule.spans(Axis::expert_dp),
          "state {} needs a group that spans all of its copies, such as 'dp-cp' or 'expert_dp', "
          "not '{}'",
          name, group.name());
  entry.declaration.group = rule.name();
  return table_.add(std::move(entry));
}

ShardedState Job::shard(std::string name, ShardedSpec spec, const Group& group) {
  return ShardedState(impl_->declare(
      {.declaration =
           {std::move(name), protocol::StateKind::sharded, {}, spec.type, spec.count, spec.granule},
       .memory = spec.device ? Buffer().on(*spec.device) : Buffer(),
       .external_storages = std::move(spec.memory),
       .initialize = std::move(spec.initialize),
       .contents = std::move(spec.contents)},
      group));
}

Registration Job::Impl::declare_derived(std::string name, Buffer memory) {
  require_unsealed("state");
  return Registration(table_.add_derived(std::move(name), memory));
}

void Job::Impl::set_batching(Batching batching) {
  if (!is_restoring_) require_unsealed("the batching");
  require(batching.microbatches >= 1 && batching.microbatches <= max_microbatches,
          "a step needs 1 to {} microbatches, not {}", max_microbatches, batching.microbatches);
  batching_ = std::move(batching);
}

void Job::Impl::limit_world_size(int ranks) {
  const int least = options_.strategies.elastic ? options_.min_world_size : mesh_.world();
  require(ranks >= least, "the job has work for {} ranks, but may not have fewer than {}", ranks,
          least);
  world_limit_ = ranks;
  if (mesh_.world() <= ranks) return;
  abort(Cause::membership, "the job has more ranks than it has work for");
  if (busy_) latch_.check();
}

void Job::Impl::require_same(std::string_view name, std::string value) {
  require_unsealed("a setting");
  require(name.size() + value.size() <= max_setting_bytes &&
              declaration_.settings.size() < max_settings,
          "setting {} is past the limit of {} settings of {} bytes", quote(name), max_settings,
          max_setting_bytes);
  declaration_.settings["setting " + quote(name)] = std::move(value);
}

void Job::Impl::remember(std::string key, std::string value) {
  require_unsealed("a result of start-up work");
  if (start_up_log_.entries.contains(key)) return;
  require(checkpoint::is_utf8(key) && checkpoint::is_utf8(value),
          "a result of start-up work, and its key, must be UTF-8 text");
  require(key.size() + value.size() <= StartUpLog::max_bytes - remembered_bytes_,
          "the results of start-up work are past the limit of {}",
          format_size(StartUpLog::max_bytes));
  remembered_bytes_ += key.size() + value.size();
  start_up_log_.entries.emplace(key, value);
  client_->send(StartUpLog{{{std::move(key), std::move(value)}}});
}

std::optional<std::string> Job::Impl::recall(const std::string& key) const {
  const auto found = start_up_log_.entries.find(key);
  return found == start_up_log_.entries.end() ? std::nullopt : std::optional(found->second);
}

void Job::Impl::seal() {
  if (declaration_.complete) return;
  counters_entry_ = table_.add({{std::string(reserved_prefix) + "counters", StateKind::replicated,
                                 "world", DataType::int64, 2},
                                Buffer(&counters_, 2, DataType::int64)});
  // Of per-rank state a checkpoint lists only what it has. These markers are listed for every seat,
  // and mirrored alike, so that it cannot lack a seat unnoticed.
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
  declaration_.settings["the checking of state"] =
      options_.verify_state ? fmt::format("on, comparing every {} steps", options_.compare_every)
                            : "off";
  declaration_.complete = true;
  if (device::in_use()) {
    device::set_patience(options_.op_timeout);
    device_watch_.emplace([this](const device::Finding& finding) { act_on(finding); });
  }
  if (machine_.is_admitted()) client_->send(declaration_);
  warn_of_host_loss_risk();
}

}  // namespace regroup
