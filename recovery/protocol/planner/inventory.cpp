#include "recovery/protocol/planner/inventory.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "src/base/check.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {
namespace {

/// A range is split over several donors only into parts of at least this size.
constexpr std::uint64_t min_part_bytes = 1 << 20;
constexpr std::uint64_t max_donors = 8;
constexpr int max_losses_named = 6;

bool is_good(const Report* report, Position position) {
  return report != nullptr && standing(report->progress, position) != Standing::stale;
}

/// Whether two states have the same shards, as an optimizer's arrays do.
bool is_sharded_alike(const StateDeclaration& a, const StateDeclaration& b) {
  return a.count == b.count && a.granule == b.granule && a.group == b.group;
}

}  // namespace

Inventory::Inventory(const View& view, std::span<const Report* const> reports, Position position,
                     int replicas)
    : view_(view), mesh_(view.mesh()), reports_(reports), position_(position), replicas_(replicas) {
  std::map<ModelCoords, const Report*> examples;
  for (int member = 0; member < std::ssize(reports); ++member) {
    const Report* report = reports[member];
    if (report == nullptr || !report->declaration.complete) continue;
    examples.try_emplace(report->declaration.coords(), report);
    if (!is_good(report, position)) continue;
    for (const auto& [state, stable_id, range] : report->holdings) {
      if (!range.empty())
        array_of(*report, state, stable_id).sources.push_back({range, member, state});
    }
  }

  std::set<ModelCoords> seen;
  for (Rank rank = 0; rank < view.world(); ++rank) {
    const ModelCoords model_coords = model_coords_of(mesh_, rank);
    const bool first = seen.insert(model_coords).second;
    const auto example = examples.find(model_coords);
    if (example == examples.end()) {
      if (first) undeclared_.push_back(model_coords);
      continue;
    }
    const std::vector<StateDeclaration>& states = example->second->declaration.states;
    const StableId& stable_id = view.ranks[rank].stable_id;
    for (std::uint32_t state = 0; state < states.size(); ++state) {
      const bool per_rank = states[state].kind == StateKind::per_rank;
      if (per_rank ? stable_id.since < position : first) {
        array_of(*example->second, state, per_rank ? stable_id.number : no_stable_id).required =
            true;
      }
    }
  }
  for (auto& [key, array] : arrays_) array.index();
}

Inventory::Array& Inventory::array_of(const Report& report, std::uint32_t state, int stable_id) {
  const Declaration& declaration = report.declaration;
  const ModelCoords model_coords = declaration.coords();
  const auto look_up = [&] {
    const StateDeclaration& declared = declaration.states[state];
    Array& array = arrays_[array_key(declared, view_.shape, model_coords, stable_id)];
    array.declaration = &declared;
    return &array;
  };
  if (stable_id != no_stable_id) return *look_up();

  // Members with the same model coordinates declare the same states, so the key is worked out once
  // for all of them.
  if (recent_ == by_coords_.end() || recent_->first != model_coords) {
    recent_ = by_coords_.try_emplace(model_coords).first;
  }
  std::vector<Array*>& known = recent_->second;
  if (known.size() <= state) known.resize(state + 1);
  if (known[state] == nullptr) known[state] = look_up();
  return *known[state];
}

void Inventory::Array::index() {
  std::ranges::stable_sort(sources, {}, &Source::range);
  std::uint64_t furthest_end = 0;
  for (std::uint32_t i = 0; i < sources.size(); ++i) {
    const Range range = sources[i].range;
    furthest_end = std::max(furthest_end, range.end);
    if (spans.empty() || spans.back().range != range) spans.push_back({range, furthest_end, i});
    ++spans.back().count;
  }
  if (furthest_end != 0)
    density = static_cast<double>(spans.size()) / static_cast<double>(furthest_end);
}

Inventory::Span* Inventory::Array::furthest_from(std::uint64_t element) {
  if (spans.empty()) return nullptr;
  // Find the last span that begins at or before the element. Shards have equal sizes, so
  // interpolation nearly always finds it, whereas a binary search would miss the cache at each
  // step.
  const auto is_later = [](std::uint64_t at, const Span& other) { return at < other.range.begin; };
  Span* const first = spans.data();
  Span* const last = &spans.back();
  Span* span = first + std::min(static_cast<std::size_t>(static_cast<double>(element) * density),
                                spans.size() - 1);
  if (is_later(element, *span) || (span != last && !is_later(element, span[1]))) {
    span = std::upper_bound(first + 1, last + 1, element, is_later) - 1;
  }
  if (span->range.begin > element || span->furthest_end <= element) return nullptr;
  while (span->range.end != span->furthest_end) --span;
  return span;
}

std::string Inventory::lost() const {
  std::vector<std::string> losses;
  losses.reserve(undeclared_.size());
  for (const ModelCoords& model_coords : undeclared_) {
    losses.push_back(fmt::format("all of tp {}, pp {}, ep {}", model_coords.tp, model_coords.pp,
                                 model_coords.ep));
  }
  for (const auto& [key, array] : arrays_) {
    if (!array.required) continue;
    std::vector<Range> held;
    for (const Span& span : array.spans) {
      if (held.empty() || held.back().end < span.range.begin) held.push_back(span.range);
      held.back().end = span.furthest_end;
    }
    for (const Range range : subtract({0, array.declaration->count}, std::move(held))) {
      losses.push_back(fmt::format("'{}' [{}, {})", key, range.begin, range.end));
    }
  }
  std::string text;
  for (int i = 0; i < std::min<int>(std::ssize(losses), max_losses_named); ++i) {
    text += (i == 0 ? "" : ", ") + losses[i];
  }
  if (losses.size() > max_losses_named) {
    text += fmt::format(" and {} more", losses.size() - max_losses_named);
  }
  return text;
}

std::vector<Transfer> Inventory::transfers() {
  // A resize cuts most of the held ranges in two.
  std::size_t sources = 0;
  for (const auto& [key, array] : arrays_) sources += array.sources.size();
  transfers_.reserve(2 * sources);
  std::vector<Range> shards;
  for (Rank rank = 0; rank < view_.world(); ++rank) {
    const std::vector<StateDeclaration>& states = reports_[rank]->declaration.states;
    const StateDeclaration* laid_out = nullptr;  // The state that `shards` are of.
    for (std::uint32_t state = 0; state < states.size(); ++state) {
      const Range whole{0, states[state].count};
      if (states[state].kind == StateKind::sharded) {
        if (laid_out == nullptr || !is_sharded_alike(*laid_out, states[state])) {
          find_shards(rank, *(laid_out = &states[state]), shards);
        }
        for (const Range shard : shards) fetch(rank, state, no_stable_id, shard);
      } else if (states[state].kind != StateKind::per_rank) {
        fetch(rank, state, no_stable_id, whole);
      } else if (const int stable_id = view_.ranks[rank].stable_id.number;
                 array_of(*reports_[rank], state, stable_id).required) {
        fetch(rank, state, stable_id, whole);
      } else if (states[state].inherited) {
        inherit(rank, state);
      }
    }
  }
  return std::move(transfers_);
}

/// A new stable id starts from the state of the first id at its model coordinates that has some.
/// That may be an id which is as new, and has inherited it in an earlier recovery.
void Inventory::inherit(Rank rank, std::uint32_t state) {
  const Report& report = *reports_[rank];
  const auto is_of_state = [&](const Holding& holding) { return holding.state == state; };
  if (is_good(&report, position_) && std::ranges::any_of(report.holdings, is_of_state)) return;
  const Range whole{0, report.declaration.states[state].count};
  for (Rank other = 0; other < view_.world(); ++other) {
    if (model_coords_of(mesh_, other) != model_coords_of(mesh_, rank)) continue;
    const StableId& stable_id = view_.ranks[other].stable_id;
    const auto is_own_copy = [&](const Holding& each) {
      return is_of_state(each) && each.stable_id == stable_id.number && each.range == whole;
    };
    const bool has_state = stable_id.since < position_ ||
                           (is_good(reports_[other], position_) &&
                            std::ranges::any_of(reports_[other]->holdings, is_own_copy));
    if (has_state) return fetch_missing(rank, state, stable_id.number, whole);
  }
}

void Inventory::find_shards(Rank rank, const StateDeclaration& state, std::vector<Range>& shards) {
  const Share& share = share_of(rank, state.group);
  shards.clear();
  for (const Rank owner : share.owners) {
    shards.push_back(shard_range(state.count, state.granule, share.shards, owner));
  }
}

/// Computes the shares of the whole group when the first of its ranks is asked for.
const Inventory::Share& Inventory::share_of(Rank rank, const std::string& group_name) {
  std::vector<Share>& shares = shares_[group_name];
  shares.resize(view_.world());
  if (shares[rank].shards != 0) return shares[rank];
  const std::vector<Rank> group = GroupRule::parse(group_name).members(mesh_, rank);
  const Placement placement(view_, group, replicas_);
  for (Rank owner = 0; owner < placement.size(); ++owner) {
    for (const Rank holder : placement.holders(owner)) {
      Share& share = shares[group[holder]];
      share.shards = placement.size();
      share.owners.reserve(replicas_);
      share.owners.push_back(owner);
    }
  }
  return shares[rank];
}

void Inventory::fetch(Rank rank, std::uint32_t state, int stable_id, Range wanted) {
  const Report& report = *reports_[rank];
  std::vector<Range> islands;  // Most holdings only trim an end of `wanted`, and need no entry.
  if (is_good(&report, position_)) {
    for (const Holding& holding : report.holdings) {
      if (holding.state != state || holding.stable_id != stable_id) continue;
      const Range held = overlap(wanted, holding.range);
      if (held.empty()) continue;
      if (held.begin == wanted.begin) {
        wanted.begin = held.end;
      } else if (held.end == wanted.end) {
        wanted.end = held.begin;
      } else {
        islands.push_back(held);
      }
    }
  }
  if (islands.empty()) return fetch_missing(rank, state, stable_id, wanted);
  for (const Range missing : subtract(wanted, std::move(islands))) {
    fetch_missing(rank, state, stable_id, missing);
  }
}

void Inventory::fetch_missing(Rank rank, std::uint32_t state, int stable_id, Range missing) {
  if (missing.empty()) return;
  Array& array = array_of(*reports_[rank], state, stable_id);
  const std::uint64_t element_bytes = size_of(array.declaration->type);
  while (!missing.empty()) {
    Span* span = array.furthest_from(missing.begin);
    REGROUP_CHECK(span != nullptr);
    // Ranks are served in order, so the next sources and spans of this array will be needed soon,
    // after the other arrays have had their turn.
    const std::size_t ahead = std::min<std::size_t>(span->first + 8, array.sources.size() - 1);
    __builtin_prefetch(&array.sources[ahead]);
    __builtin_prefetch(span + std::min<std::ptrdiff_t>(4, &array.spans.back() - span));
    const Range range = overlap(missing, span->range);
    // This runs for every transfer of the job, so it divides by a variable only once.
    const auto parts = std::clamp<std::uint64_t>(range.size() * element_bytes / min_part_bytes, 1,
                                                 std::min<std::uint64_t>(span->count, max_donors));
    const std::uint64_t each = range.size() / parts;
    const std::uint64_t longer = range.size() % parts;
    for (std::uint64_t i = 0; i < parts; ++i) {
      const Source& source = array.sources[span->first + span->next_source];
      if (++span->next_source == span->count) span->next_source = 0;
      const Range part{missing.begin, missing.begin + each + (i < longer ? 1 : 0)};
      transfers_.push_back({source.member, rank, source.state, state, stable_id, part});
      missing.begin = part.end;
    }
  }
}

}  // namespace regroup::protocol
