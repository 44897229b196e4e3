#include "src/collective/comm_context.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <optional>
#include <variant>

#include "src/base/check.hpp"
#include "src/collective/group_state.hpp"
#include "src/collective/host/engine.hpp"
#include "src/collective/nccl/device_engine.hpp"

namespace regroup {
namespace {

using Rule = std::variant<GroupRule, InternalGroup, std::vector<Rank>>;

constexpr std::array<const char*, 3> internal_names{"vote", "state", "repair"};
constexpr int first_internal_index = GroupRule::index_limit;
constexpr int first_list_index = first_internal_index + internal_names.size();

/// The engine's lock can be held for long, as by a store to the flight ring that waits for the
/// disk.
constexpr Duration snapshot_timeout = std::chrono::milliseconds(20);

/// What decides who is in a group.
struct RankLayout {
  Mesh mesh;
  int entries = 0;
  int self = 0;
};

std::vector<Rank> resolve(const Rule& rule, const RankLayout& layout) {
  const int world = layout.mesh.world();
  std::vector<Rank> ranks;
  if (const auto* axes = std::get_if<GroupRule>(&rule)) {
    if (layout.self < world) ranks = axes->members(layout.mesh, layout.self);
  } else if (const auto* internal = std::get_if<InternalGroup>(&rule)) {
    ranks.resize(*internal == InternalGroup::repair ? layout.entries : world);
    std::iota(ranks.begin(), ranks.end(), 0);
  } else {
    ranks = std::get<std::vector<Rank>>(rule);
    std::erase_if(ranks, [&](Rank rank) { return rank >= world; });
  }
  return ranks;
}

void check_list(std::vector<Rank> ranks) {
  require(!ranks.empty(), "a group needs at least one rank");
  std::sort(ranks.begin(), ranks.end());
  for (const Rank rank : {ranks.front(), ranks.back()}) {
    require(rank >= 0 && rank < max_ranks, "a group lists rank {}, but ranks run from 0 to {}",
            rank, max_ranks - 1);
  }
  const auto twice = std::adjacent_find(ranks.begin(), ranks.end());
  if (twice != ranks.end()) throw UsageError(fmt::format("a group lists rank {} twice", *twice));
}

std::string list_name(const std::vector<Rank>& ranks) {
  constexpr std::size_t most_shown = 16;
  std::string name;
  for (std::size_t i = 0; i < std::min(ranks.size(), most_shown); ++i) {
    name += fmt::format("{}{}", i == 0 ? '[' : ',', ranks[i]);
  }
  return name + (ranks.size() > most_shown ? ",...]" : "]");
}

std::shared_ptr<collective::Engine> start_engine(FaultLatch& latch,
                                                 CommContext::Settings settings) {
  try {
    return std::make_shared<collective::Engine>(latch, std::move(settings));
  } catch (const std::runtime_error& error) {
    throw Terminated(Terminated::Reason::failed, error.what());
  }
}

}  // namespace

/// The table of groups. The engine's lock guards it.
class CommContext::Impl {
 public:
  struct Declared {
    Rule rule;
    std::shared_ptr<detail::GroupState> state;
  };

  Group declare(int index, Rule rule, std::string name) {
    if (const auto known = groups.find(index); known != groups.end()) {
      return Group(known->second.state);
    }
    auto state = std::make_shared<detail::GroupState>(engine, index, std::move(name), device);
    if (layout) state->assign(resolve(rule, *layout), layout->self);
    groups.emplace(index, Declared{std::move(rule), state});
    return Group(std::move(state));
  }

  void lay_out(const RankLayout& next) {
    layout = next;
    for (auto& [index, group] : groups) group.state->assign(resolve(group.rule, next), next.self);
  }

  std::shared_ptr<collective::Engine> engine;
  std::shared_ptr<collective::DeviceEngine> device;
  std::optional<RankLayout> layout;
  std::map<int, Declared> groups;
  int lists = 0;
};

CommContext::CommContext(FaultLatch& latch, Settings settings) : impl_(std::make_unique<Impl>()) {
  impl_->engine = start_engine(latch, settings);
  impl_->device =
      std::make_shared<collective::DeviceEngine>(impl_->engine, latch, std::move(settings));
}

CommContext::~CommContext() {
  if (impl_->device->used()) quiesce();
  impl_->device->close();
  impl_->engine->launches().clear();
  auto lock = impl_->engine->lock();
  impl_->engine->close(lock);
}

std::string CommContext::address() const { return impl_->engine->fabric().address(); }

Group CommContext::group(const GroupRule& rule) {
  const auto lock = impl_->engine->lock();
  return impl_->declare(rule.index(), rule, rule.name());
}

Group CommContext::group(std::vector<Rank> ranks) {
  check_list(ranks);
  std::string name = list_name(ranks);
  const auto lock = impl_->engine->lock();
  return impl_->declare(first_list_index + impl_->lists++, std::move(ranks), std::move(name));
}

Group CommContext::group(InternalGroup internal) {
  const auto lock = impl_->engine->lock();
  const int number = static_cast<int>(internal);
  return impl_->declare(first_internal_index + number, internal, internal_names.at(number));
}

void CommContext::install(Roster roster) {
  const int entries = static_cast<int>(roster.entries.size());
  REGROUP_CHECK(roster.mesh.world() <= entries && roster.self >= 0 && roster.self < entries);
  if (impl_->device->used()) quiesce();
  impl_->device->install(roster.generation);
  impl_->engine->launches().clear();
  const auto lock = impl_->engine->lock();
  impl_->engine->install(roster);
  for (auto& [index, group] : impl_->groups) group.state->forget_device();
  impl_->lay_out({std::move(roster.mesh), entries, roster.self});
}

void CommContext::set_mesh(const Mesh& mesh) {
  const auto lock = impl_->engine->lock();
  if (!impl_->layout) throw UsageError("cannot set the mesh: this member has no rank yet");
  RankLayout next = *impl_->layout;
  require(mesh.world() == next.mesh.world(), "a mesh of {} ranks does not fit a world of {}",
          mesh.world(), next.mesh.world());
  next.mesh = mesh;
  for (const auto& [index, group] : impl_->groups) {
    const bool used = impl_->engine->has_used(index) || group.state->has_used_device();
    require(!used || resolve(group.rule, next) == group.state->ranks(),
            "the new mesh would change group {}, which has already been used", group.state->name());
  }
  impl_->lay_out(next);
}

void CommContext::quiesce() {
  {
    const auto lock = impl_->engine->lock();
    impl_->engine->quiesce();
  }
  impl_->device->quiesce();
}

bool CommContext::device_is_stuck() const noexcept { return impl_->device->hung(); }

void CommContext::drain() { impl_->device->drain(); }

void CommContext::warm_up(const std::vector<Roster::Entry>& peers) {
  const auto lock = impl_->engine->lock();
  impl_->engine->warm_up(peers);
}

void CommContext::forbid(const char* reason) noexcept {
  const auto lock = impl_->engine->lock();
  impl_->engine->forbid(reason);
}

bool CommContext::idle() const {
  if (!impl_->device->idle()) return false;
  const auto lock = impl_->engine->lock();
  return impl_->engine->idle();
}

std::vector<MemberId> CommContext::awaited(Duration min_wait) const {
  const auto lock = impl_->engine->try_lock(snapshot_timeout);
  return lock ? impl_->engine->awaited(min_wait) : std::vector<MemberId>();
}

Stall CommContext::try_snapshot() const {
  const auto lock = impl_->engine->try_lock(snapshot_timeout);
  return lock ? impl_->engine->stall() : Stall{};
}

Stall CommContext::stall() const {
  const auto lock = impl_->engine->lock();
  return impl_->engine->stall();
}

void CommContext::extension(collective::Clock::time_point until) noexcept {
  impl_->engine->extension(until);
}

collective::Clock::time_point CommContext::extended_deadline() const noexcept {
  return impl_->engine->extended_deadline();
}

std::uint64_t CommContext::operations() const noexcept { return impl_->engine->admitted(); }

std::uint64_t CommContext::dropped_messages() const {
  const auto lock = impl_->engine->lock();
  const transport::Network* network = impl_->engine->fabric().network();
  return network != nullptr ? network->dropped() : 0;
}

std::uint64_t CommContext::network_bytes() const {
  const auto lock = impl_->engine->lock();
  const transport::Network* network = impl_->engine->fabric().network();
  return network != nullptr ? network->sent_bytes() : 0;
}

}  // namespace regroup
