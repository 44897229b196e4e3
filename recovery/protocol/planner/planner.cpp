#include "recovery/protocol/planner/planner.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "recovery/protocol/planner/inventory.hpp"
#include "recovery/protocol/planner/rank_assignment.hpp"
#include "src/base/options.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {
namespace {

using Lineup = std::vector<const Survivor*>;  // By new rank. Empty if no view is possible.
using Outcome = std::variant<Invitations, Plan, End>;

bool takes_part(const Survivor& survivor) {
  return survivor.report != nullptr && survivor.report->progress;
}

bool has_finished(const Survivor& survivor) {
  return survivor.report != nullptr && survivor.report->activity == Activity::finished;
}

bool is_ready(const Survivor& survivor) {
  return !survivor.leaving && (survivor.rank >= 0 || survivor.report != nullptr);
}

bool is_staying(const Survivor& survivor) { return !survivor.leaving; }

template <class Predicate>
bool any_participant(const Situation& situation, Predicate predicate) {
  return std::ranges::any_of(situation.survivors, [&](const Survivor& s) {
    return takes_part(s) && predicate(*s.report);
  });
}

MeshShape shape_of(const Situation& situation) { return situation.shape.value_or(MeshShape{}); }

/// The largest world, of `least` to `most` ranks, that the `eligible` survivors can fill.
Lineup line_up(const Situation& situation, bool (*eligible)(const Survivor&), int least, int most) {
  if (situation.world_limit != 0) most = std::min(most, situation.world_limit);
  const MeshShape shape = shape_of(situation);
  const int world = situation.view.world();
  const std::optional<Mesh> mesh = mesh_if_valid(world, shape);
  Lineup pool;
  std::vector<Candidate> candidates;
  for (const Survivor& survivor : situation.survivors) {
    if (!eligible(survivor)) continue;
    std::optional<ModelCoords> model_coords = survivor.model_coords;
    if (!model_coords && survivor.rank >= 0 && mesh)
      model_coords = model_coords_of(*mesh, survivor.rank);
    pool.push_back(&survivor);
    candidates.push_back({model_coords, survivor.rank, survivor.initial_rank, survivor.peer->host});
  }
  Lineup lineup;
  for (const int index :
       assign_ranks(shape, world, candidates, least, most, situation.policy.world_size)) {
    lineup.push_back(pool[index]);
  }
  return lineup;
}

/// How many tensor-parallel groups the lineup spreads over several hosts.
std::ptrdiff_t split_groups(const Situation& situation, const Lineup& lineup) {
  const Mesh mesh(static_cast<int>(lineup.size()), shape_of(situation));
  return std::ranges::count_if(mesh.groups("tp"), [&](const std::vector<Rank>& group) {
    return std::ranges::any_of(
        group, [&](Rank rank) { return lineup[rank]->peer->host != lineup[group[0]]->peer->host; });
  });
}

/// Makes an Offer to each spare of the lineup that needs one. The offer is for the rank that the
/// spare will have once the job is back at its initial size. What the spare's program remembers
/// from its start-up is then true, and the recorded results of start-up collectives fit.
Invitations invite(const Situation& situation, const Lineup& lineup, Position position) {
  const auto needs_offer = [](const Survivor* s) { return !is_ready(*s) && !s->invited; };
  Invitations invitations;
  if (std::ranges::none_of(lineup, needs_offer)) return invitations;

  const Mesh next(static_cast<int>(lineup.size()), shape_of(situation));
  const Mesh whole(std::max(next.world(), situation.policy.world_size), next.shape());
  std::set<Rank> taken;
  for (const Survivor& survivor : situation.survivors) {
    if (!survivor.leaving && survivor.initial_rank && !needs_offer(&survivor))
      taken.insert(*survivor.initial_rank);
  }
  for (Rank rank = 0; rank < next.world(); ++rank) {
    if (!needs_offer(lineup[rank])) continue;
    const auto suits = [&](Rank initial_rank) {
      return initial_rank < whole.world() && !taken.contains(initial_rank) &&
             model_coords_of(whole, initial_rank) == model_coords_of(next, rank);
    };
    Rank initial_rank =
        next.world() == whole.world() ? rank : lineup[rank]->initial_rank.value_or(rank);
    if (!suits(initial_rank)) initial_rank = 0;
    while (initial_rank < whole.world() && !suits(initial_rank)) ++initial_rank;
    Offer offer{situation.view.generation, situation.shape, next.world(), rank, position};
    if (initial_rank < whole.world())
      std::tie(offer.world, offer.rank) = std::pair(whole.world(), initial_rank);
    taken.insert(offer.rank);
    invitations.offers.emplace_back(lineup[rank]->peer->member, offer);
  }
  return invitations;
}

/// Sends on the participants that are still in the call which ended just before `position`.
Invitations advance_laggards(const Situation& situation, Position position) {
  Invitations invitations;
  for (const Survivor& survivor : situation.survivors) {
    if (!position.opened || !takes_part(survivor)) continue;
    const Report& report = *survivor.report;
    const bool is_in_call = report.activity <= Activity::section && !report.reloading;
    if (is_in_call && standing(report.progress, position.before_opening()) != Standing::stale) {
      invitations.offers.emplace_back(
          survivor.peer->member,
          Offer{situation.view.generation, situation.shape, 0, Offer::same_rank, position});
    }
  }
  return invitations;
}

/// Survivors keep their stable ids. A newcomer takes an id that was vacated at its model
/// coordinates, or else a new one.
std::vector<StableId> assign_stable_ids(const Situation& situation, const Lineup& lineup,
                                        Position now) {
  const View& last = situation.view;
  const Mesh mesh(static_cast<int>(lineup.size()), shape_of(situation));
  std::vector<bool> kept(last.world());
  std::vector<bool> used(last.ranks.size() + lineup.size());
  for (const Survivor* survivor : lineup) {
    if (survivor->rank >= 0) kept[survivor->rank] = true;
  }
  std::map<ModelCoords, std::deque<StableId>> vacated;
  const bool same_shape = fits(mesh.shape(), last.world());
  const Mesh last_mesh = same_shape ? Mesh(last.world(), mesh.shape()) : mesh;
  for (Rank rank = 0; rank < last.world(); ++rank) {
    const StableId& stable_id = last.ranks[rank].stable_id;
    if (stable_id.number < std::ssize(used)) used[stable_id.number] = true;
    if (!kept[rank] && same_shape) vacated[model_coords_of(last_mesh, rank)].push_back(stable_id);
  }

  std::vector<StableId> ids;
  int unused = 0;
  for (Rank rank = 0; rank < mesh.world(); ++rank) {
    if (lineup[rank]->rank >= 0) {
      ids.push_back(last.ranks[lineup[rank]->rank].stable_id);
    } else if (std::deque<StableId>& free = vacated[model_coords_of(mesh, rank)]; !free.empty()) {
      ids.push_back(free.front());
      free.pop_front();
    } else {
      // A job that resumes from a checkpoint gives stable id r to rank r, so keep the two equal
      // where possible.
      const Rank initial_rank = lineup[rank]->initial_rank.value_or(rank);
      while (used[unused]) ++unused;
      const int number =
          initial_rank < std::ssize(used) && !used[initial_rank] ? initial_rank : unused;
      used[number] = true;
      ids.push_back({number, now});
    }
  }
  return ids;
}

/// A view, and the report of each of its participants.
struct NextView {
  View view;
  std::vector<const Report*> reports;
};

NextView next_view(const Situation& situation, const Lineup& lineup, Position position) {
  NextView next{{situation.view.run, situation.generation, shape_of(situation)}};
  const std::vector<StableId> ids = assign_stable_ids(situation, lineup, position);
  std::vector<bool> has_rank(situation.survivors.size());
  next.view.ranks.reserve(lineup.size());
  for (std::size_t rank = 0; rank < lineup.size(); ++rank) {
    next.view.ranks.push_back({*lineup[rank]->peer, ids[rank]});
    next.reports.push_back(lineup[rank]->report);
    has_rank[lineup[rank] - situation.survivors.data()] = true;
  }
  for (std::size_t i = 0; i < has_rank.size(); ++i) {
    const Survivor& survivor = situation.survivors[i];
    if (has_rank[i] || !takes_part(survivor) || has_finished(survivor)) continue;
    next.view.donors.push_back(*survivor.peer);
    next.reports.push_back(survivor.report);
  }
  return next;
}

/// The last view with the next generation's number. The ranks of lost members stay as gaps.
NextView same_view(const Situation& situation) {
  NextView next{situation.view, std::vector<const Report*>(situation.view.ranks.size())};
  next.view.generation = situation.generation;
  if (fits(shape_of(situation), next.view.world())) next.view.shape = shape_of(situation);
  next.view.donors.clear();
  for (const Survivor& survivor : situation.survivors) {
    if (survivor.rank >= 0) {
      next.reports[survivor.rank] = survivor.report;
    } else if (takes_part(survivor)) {
      next.view.donors.push_back(*survivor.peer);
      next.reports.push_back(survivor.report);
    }
  }
  for (Rank rank = 0; rank < next.view.world(); ++rank) {
    if (next.reports[rank] == nullptr) next.view.ranks[rank].peer.endpoint.clear();
  }
  return next;
}

bool is_reloading(const Situation& situation) {
  return any_participant(situation, [](const Report& report) { return report.reloading; });
}

std::optional<std::int64_t> roll_back_target(const Situation& situation) {
  std::optional<std::int64_t> target;
  for (const Survivor& survivor : situation.survivors) {
    if (!takes_part(survivor) || !survivor.report->roll_back_to) continue;
    const std::int64_t step = *survivor.report->roll_back_to;
    target = std::min(target.value_or(step), step);
  }
  return target;
}

Outcome emergency_checkpoint(const Situation& situation, Position position,
                             const std::string& why) {
  const bool has_survivor = any_participant(situation, [](const Report&) { return true; });
  if (!has_survivor)
    return End{End::Reason::state_lost, why + "; no member that held state is left"};
  if (position.step == 0 || is_reloading(situation) || roll_back_target(situation)) {
    return End{End::Reason::stopped, why};
  }
  NextView next = same_view(situation);
  const std::string lost =
      Inventory(next.view, next.reports, position, situation.policy.replicas).lost();
  if (!lost.empty()) {
    return End{End::Reason::state_lost, fmt::format("{}; no copy is left of {}", why, lost)};
  }
  // Even with no checkpoint folder this takes a decision, because a step that one survivor has
  // committed must be committed by all.
  return Plan{
      {Decision::Action::emergency_checkpoint, situation.fault, std::move(next.view), position},
      why};
}

/// Lets the ranks that are still busy run to their end. Other ranks have finished and released
/// their state, so there is nothing to repair.
Plan close(Situation situation, Position position) {
  const auto is_busy = [](const Survivor& s) { return s.rank >= 0 && !has_finished(s); };
  situation.world_limit = 0;  // The limit applies to steps, and those are over.
  const Lineup lineup = line_up(situation, is_busy, 1, situation.view.world());
  const auto busy = std::ranges::count_if(situation.survivors, is_busy);
  const bool stranded = lineup.empty() || std::ssize(lineup) < busy;
  NextView next = stranded ? same_view(situation) : next_view(situation, lineup, position);
  return {{.action = Decision::Action::close,
           .fault = situation.fault,
           .view = std::move(next.view),
           .position = position,
           .stranded = stranded},
          "the ranks that have not finished go on alone"};
}

std::string summarise(const View& last, const View& next, const Lineup& lineup) {
  if (next.world() != last.world()) {
    return fmt::format("{} from {} to {} ranks", next.world() < last.world() ? "shrank" : "grew",
                       last.world(), next.world());
  }
  const auto newcomers =
      std::ranges::count_if(lineup, [](const Survivor* s) { return s->rank < 0; });
  return newcomers == 0 ? fmt::format("kept all {} ranks", next.world())
                        : fmt::format("replaced {} of {} ranks", newcomers, next.world());
}

/// Finds the state for a new view: on the survivors if they have all of it, or else in a
/// checkpoint.
Outcome restore(const Situation& situation, const Lineup& lineup, Position position) {
  NextView next = next_view(situation, lineup, position);
  Plan result{{Decision::Action::resume, situation.fault, {}, position},
              summarise(situation.view, next.view, lineup)};
  Reload reload{
      .may_start_afresh = position.step == 0 && !situation.has_stepped,
      .deferred = std::ranges::any_of(
          lineup, [](const Survivor* s) { return !s->report->declaration.complete; }),
  };
  if (const auto target = roll_back_target(situation)) {
    reload.newest_step = *target;
    reload.why = fmt::format("the state after step {} is not to be trusted", *target);
  } else if (position.step == 0 || is_reloading(situation)) {
    reload.why = "no member holds state";
  } else {
    Inventory inventory(next.view, next.reports, position, situation.policy.replicas);
    if (const std::string lost = inventory.lost(); !lost.empty()) {
      reload.why = "no copy is left of " + lost;
    } else {
      result.decision.transfers = inventory.transfers();
    }
  }
  if (!reload.why.empty()) {
    if (!reload.may_start_afresh && !situation.policy.can_roll_back()) {
      return End{End::Reason::state_lost,
                 fmt::format("{}; {}", to_string(situation.fault), reload.why)};
    }
    result.decision.reload = std::move(reload);
    // Every id gets its state from the checkpoint, which may be older than the id.
    for (auto& rank : next.view.ranks) rank.stable_id.since = {};
  }
  result.decision.view = std::move(next.view);
  return result;
}

/// Whether the state can be restored at all. If not, there is no point in waiting for a newcomer.
bool can_be_restored(const Situation& situation, Position position) {
  const bool may_have_checkpoint =
      situation.policy.can_save() || situation.has_launchers ||
      std::ranges::any_of(situation.survivors, [](const Survivor& s) { return s.rank >= 0; });
  if (situation.policy.can_roll_back() && may_have_checkpoint) return true;
  if (position.step == 0) return !situation.has_stepped;
  const NextView next = same_view(situation);
  return Inventory(next.view, next.reports, position, situation.policy.replicas).lost().empty();
}

}  // namespace

Position agreed_position(std::span<const Survivor> survivors) {
  Position furthest;
  for (const Survivor& survivor : survivors) {
    if (takes_part(survivor)) furthest = std::max(furthest, survivor.report->progress->committed);
  }
  return furthest;
}

Outcome plan(const Situation& situation) {
  const Policy& policy = situation.policy;
  const Strategies& allowed = policy.strategies;
  const std::span<const Survivor> survivors = situation.survivors;
  const Position position = agreed_position(survivors);
  const auto give_up = [&](std::string_view why) {
    return emergency_checkpoint(situation, position,
                                fmt::format("{}; {}", to_string(situation.fault), why));
  };
  const std::string forbidden = fmt::format("HIGH_AVAILABILITY is '{}'", to_string(allowed));

  if (Invitations laggards = advance_laggards(situation, position); !laggards.offers.empty()) {
    return laggards;
  }
  if (any_participant(situation, [](const Report& report) {
        return report.retired || report.activity == Activity::finished;
      })) {
    return close(situation, position);
  }
  if (!situation.stop.empty()) return emergency_checkpoint(situation, position, situation.stop);

  const int world = situation.view.world();
  const auto staying =
      std::ranges::count_if(survivors, [](const Survivor& s) { return s.rank >= 0 && !s.leaving; });
  const bool is_plain_retry = situation.fault.cause != Cause::membership &&
                              situation.fault.cause != Cause::died && !roll_back_target(situation);
  if (staying == world ? is_plain_retry && !allowed.retry : !allowed.recover && !allowed.elastic) {
    return give_up(forbidden);
  }

  const bool needs_full_size =
      !situation.has_stepped && std::ranges::any_of(survivors, [](const Survivor& s) {
        return s.report != nullptr && s.report->needs_full_size;
      });
  const int least = needs_full_size   ? policy.world_size
                    : allowed.elastic ? policy.min_world_size
                                      : world;
  const Lineup ready =
      line_up(situation, is_ready, least, allowed.elastic ? policy.max_world_size : world);
  if (std::ssize(ready) < world && (allowed.recover || ready.empty())) {
    const Lineup with_all_spares = line_up(situation, is_staying, least, std::max(least, world));
    const bool could_wait =
        with_all_spares.size() > ready.size() || (ready.empty() && situation.expects_newcomers);
    if (could_wait && can_be_restored(situation, position)) {
      return invite(situation, with_all_spares, position);
    }
  }
  const auto is_spare = [](const Survivor* s) { return s->rank < 0; };
  if (shape_of(situation).tp > 1 && std::ranges::any_of(ready, is_spare) && staying < world) {
    // Wait for slower spares if they keep a tensor-parallel group on one host, which the spare that
    // happens to be ready first would split.
    const int size = static_cast<int>(ready.size());
    const Lineup with_all_spares = line_up(situation, is_staying, size, size);
    const bool is_on_its_way =
        !std::ranges::all_of(with_all_spares, [](const Survivor* s) { return is_ready(*s); });
    if (is_on_its_way &&
        split_groups(situation, with_all_spares) < split_groups(situation, ready)) {
      return invite(situation, with_all_spares, position);
    }
  }
  if (ready.empty() && needs_full_size) {
    return give_up(
        "the program's start-up collectives need every rank, and no replacement has come");
  }
  if (ready.empty()) {
    return give_up(allowed.elastic
                       ? fmt::format("too few members are left for a world of {} or more ({})",
                                     least, to_string(shape_of(situation)))
                       : "no replacement has come, and " + forbidden);
  }
  return restore(situation, ready, position);
}

bool can_grow(const Situation& situation) {
  return !line_up(situation, is_ready, situation.view.world() + 1, situation.policy.max_world_size)
              .empty();
}

Invitations invite_to_grow(const Situation& situation, Position position) {
  const int least = situation.view.world() + 1;
  return invite(situation, line_up(situation, is_staying, least, situation.policy.max_world_size),
                position);
}

Invitations invite_to_warm_up(const Situation& situation, Position position) {
  struct Part {
    Rank last_rank = 0;  // Programs give rank 0 extra work, which a spare must not repeat.
    int spares = 0;
  };
  const Mesh mesh(situation.policy.world_size, shape_of(situation));
  std::map<ModelCoords, Part> parts;
  for (Rank rank = 0; rank < mesh.world(); ++rank) parts[model_coords_of(mesh, rank)] = {rank};
  std::vector<const Peer*> idle;
  for (const Survivor& each : situation.survivors) {
    if (each.rank >= 0 || each.leaving) continue;
    if (each.model_coords && parts.contains(*each.model_coords)) ++parts[*each.model_coords].spares;
    if (!each.invited && each.report == nullptr) idle.push_back(each.peer);
  }
  const auto has_none = [](const auto& part) { return part.second.spares == 0; };
  if (std::ssize(idle) < std::ranges::count_if(parts, has_none)) return {};

  // Taken host by host and in the order of ranks, a spare node gets whole tensor-parallel groups.
  std::ranges::stable_sort(idle, {}, &Peer::host);
  Invitations invitations;
  for (const Peer* peer : idle) {
    Part& part = std::ranges::min_element(parts, {}, [](const auto& each) {
                   return std::pair(each.second.spares, each.second.last_rank);
                 })->second;
    ++part.spares;
    invitations.offers.emplace_back(peer->member, Offer{situation.view.generation, situation.shape,
                                                        mesh.world(), part.last_rank, position});
  }
  return invitations;
}

}  // namespace regroup::protocol
