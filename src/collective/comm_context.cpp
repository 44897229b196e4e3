#include "src/collective/comm_context.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/collective/group_state.hpp"
#include "src/collective/nccl/reconnector.hpp"

namespace regroup {
namespace {

// Group indices run through the mesh rules, then the internal groups, then the lists of ranks.
constexpr std::array<const char*, 5> internal_names{"vote", "state", "repair", "memory copies",
                                                    "folder copies"};
constexpr int first_internal_index = GroupRule::index_limit;
constexpr int first_list_index = first_internal_index + internal_names.size();
// The index of a local group is this bit and a hash. That of a duplicate is its original's, with
// the next bit set.
constexpr int local_bit = 1 << 28;
constexpr int local_hashes = collective::pair_channel_bit;
constexpr int duplicate_bit = local_bit << 1;
static_assert(duplicate_bit < collective::side_channel_bit);

/// How long the heartbeat thread waits for the engine's lock. Another thread can hold that lock for
/// long, as when a store to the flight ring has to wait for the disk.
constexpr Duration snapshot_timeout = std::chrono::milliseconds(20);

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

/// The name of a group that was declared as a list, as in "[3,0,2]".
std::string list_name(const std::vector<Rank>& ranks) {
  constexpr std::size_t most_shown = 16;
  const auto shown = std::span(ranks).first(std::min(ranks.size(), most_shown));
  return fmt::format("[{}{}]", fmt::join(shown, ","), ranks.size() > most_shown ? ",..." : "");
}

std::shared_ptr<collective::Engine> start_engine(FaultLatch& latch,
                                                 CommContext::Settings settings) try {
  return std::make_shared<collective::Engine>(latch, std::move(settings));
} catch (const std::runtime_error& error) {
  throw Terminated(Terminated::Reason::failed, error.what());
}

}  // namespace

CommContext::CommContext(FaultLatch& latch, Settings settings)
    : engine_(start_engine(latch, std::move(settings))),
      host_(make_host_backend(engine_)),
      device_(make_nccl_backend(engine_, host_)) {}

CommContext::~CommContext() {
  device_->close();  // First, because it uses the host back end.
  host_->close();
}

std::array<collective::Backend*, 2> CommContext::backends() const noexcept {
  return {host_.get(), device_.get()};
}

std::string CommContext::address() const { return engine_->fabric().address(); }

/// The roster indices of the group that `rule` picks in `layout`.
std::vector<Rank> CommContext::resolve(const Rule& rule, const RankLayout& layout) {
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

Group CommContext::declare(int index, Rule rule, std::string name) {
  const auto known = groups_.find(index);
  if (known != groups_.end()) return Group(known->second.state);
  auto state =
      std::make_shared<detail::GroupState>(engine_, index, std::move(name), host_, device_);
  if (layout_) state->assign(resolve(rule, *layout_), layout_->self);
  groups_.emplace(index, Declared{std::move(rule), state});
  return Group(std::move(state));
}

void CommContext::lay_out(const RankLayout& next) {
  layout_ = next;
  for (auto& [index, group] : groups_) group.state->assign(resolve(group.rule, next), next.self);
}

Group CommContext::group(const GroupRule& rule) {
  const auto lock = engine_->lock();
  return declare(rule.index(), rule, rule.name());
}

Group CommContext::group(std::vector<Rank> ranks) {
  check_list(ranks);
  std::string name = list_name(ranks);
  const auto lock = engine_->lock();
  return declare(first_list_index + lists_++, std::move(ranks), std::move(name));
}

Group CommContext::group(InternalGroup internal) {
  const auto lock = engine_->lock();
  const int number = static_cast<int>(internal);
  return declare(first_internal_index + number, internal, internal_names.at(number));
}

/// Members that share no local group cannot count alike, so the index depends only on the list and
/// on how often it has been declared. Two groups that share a member must not share an index.
Group CommContext::local_group(std::vector<Rank> ranks) {
  check_list(ranks);
  const std::uint64_t hash = checksum(ranks.data(), ranks.size() * sizeof(Rank));
  std::string name = list_name(ranks);
  const auto lock = engine_->lock();
  const int index = local_bit | static_cast<int>((hash + local_lists_[ranks]++) % local_hashes);
  require(!groups_.contains(index), "group {} has the hash of another; declare it on all ranks",
          name);
  return declare(index, std::move(ranks), std::move(name));
}

Group CommContext::duplicate(const Group& group) {
  const auto lock = engine_->lock();
  const auto found = groups_.find(group.index());
  require(found != groups_.end() && (group.index() & duplicate_bit) == 0,
          "group {} is a duplicate, or of another job", group.name());
  return declare(group.index() | duplicate_bit, found->second.rule, group.name() + "'");
}

void CommContext::install(Roster roster) {
  const int entries = static_cast<int>(roster.entries.size());
  REGROUP_CHECK(roster.mesh.world() <= entries && roster.self >= 0 && roster.self < entries);
  for (auto* backend : backends()) backend->prepare_install(roster.generation);
  // One hold of the lock covers the rest, so that no operation meets new channels with old ranks.
  const auto lock = engine_->lock();
  for (auto* backend : backends()) backend->install(roster);
  lay_out({std::move(roster.mesh), entries, roster.self});
}

void CommContext::set_mesh(const Mesh& mesh) {
  const auto lock = engine_->lock();
  if (!layout_) throw UsageError("cannot set the mesh: this member has no rank yet");
  RankLayout next = *layout_;
  require(mesh.world() == next.mesh.world(), "a mesh of {} ranks does not fit a world of {}",
          mesh.world(), next.mesh.world());
  next.mesh = mesh;
  for (const auto& [index, group] : groups_) {
    const bool used = host_->has_used(index) || device_->has_used(index);
    require(!used || resolve(group.rule, next) == group.state->ranks(),
            "the new mesh would change group {}, which has already been used", group.state->name());
  }
  lay_out(next);
}

void CommContext::quiesce() {
  for (auto* backend : backends()) backend->quiesce();
}

bool CommContext::uses_device() const noexcept { return device_->is_used(); }

bool CommContext::device_has_aborted() const noexcept { return device_->has_aborted(); }

bool CommContext::device_is_stuck() const noexcept { return device_->is_stuck(); }

void CommContext::drain() {
  for (auto* backend : backends()) backend->drain();
}

bool CommContext::has_detached_operations() const { return device_->has_detached_operations(); }

void CommContext::order_after_operations(CudaStream stream) {
  device_->order_after_operations(stream);
}

void CommContext::keep_communicators() { device_->keep_communicators(); }

std::unique_ptr<collective::Reconnector> CommContext::reconnect() {
  const int repair = group(InternalGroup::repair).index();
  std::map<int, std::shared_ptr<detail::GroupState>> states;
  {
    const auto lock = engine_->lock();
    for (const auto& [index, declared] : groups_) states[index] = declared.state;
  }
  return device_->reconnect(std::move(states), repair);
}

void CommContext::warm_up(const std::vector<Roster::Entry>& peers) {
  const auto lock = engine_->lock();
  engine_->warm_up(peers);
}

void CommContext::forbid(const char* reason) noexcept {
  const auto lock = engine_->lock();
  engine_->forbid(reason);
}

bool CommContext::idle() const { return device_->idle() && host_->idle(); }

std::vector<MemberId> CommContext::awaited(Duration min_wait) const {
  const auto lock = engine_->try_lock(snapshot_timeout);
  return lock ? engine_->awaited(min_wait) : std::vector<MemberId>();
}

Stall CommContext::combined_stall() const {
  Stall stall = host_->stall();
  const Stall on_device = device_->stall();
  stall.waits.insert(stall.waits.end(), on_device.waits.begin(), on_device.waits.end());
  stall.counts.insert(stall.counts.end(), on_device.counts.begin(), on_device.counts.end());
  return stall;
}

Stall CommContext::try_snapshot() const {
  const auto lock = engine_->try_lock(snapshot_timeout);
  return lock ? combined_stall() : Stall{};
}

Stall CommContext::stall() const {
  const auto lock = engine_->lock();
  return combined_stall();
}

void CommContext::extend_deadlines(collective::Clock::time_point until) noexcept {
  for (auto* backend : backends()) backend->extend_deadlines(until);
}

collective::Clock::time_point CommContext::extended_deadline() const noexcept {
  return engine_->extended_deadline();
}

collective::Clock::time_point CommContext::long_wait_deadline() const noexcept {
  return std::max(engine_->long_wait_deadline(), device_->abort_deadline());
}

collective::ExchangeLog& CommContext::exchanges() noexcept { return engine_->exchanges(); }

std::uint64_t CommContext::operations() const noexcept { return engine_->admitted(); }

std::uint64_t CommContext::dropped_messages() const {
  const auto lock = engine_->lock();
  const transport::Network* network = engine_->fabric().network();
  return network != nullptr ? network->dropped() : 0;
}

std::uint64_t CommContext::network_bytes() const {
  const auto lock = engine_->lock();
  const transport::Network* network = engine_->fabric().network();
  return network != nullptr ? network->sent_bytes() : 0;
}

}  // namespace regroup
