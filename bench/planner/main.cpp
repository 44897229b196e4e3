// What one death costs the coordinator of a large job: tp 8, pp 8, eight ranks a host, three
// sharded arrays of 2^30 elements for each part of the model, and a shrink that moves part of every
// shard.

#include <benchmark/benchmark.h>

#include "recovery/control/wire.hpp"
#include "recovery/protocol/coordinator/role.hpp"
#include "tests/support/protocol_samples.hpp"

namespace {

using namespace regroup;
using namespace protocol;

constexpr Rank victim = 100;

struct LargeJob {
  explicit LargeJob(int world)
      : policy(test::policy_for(world)),
        view(test::view_of(world, {.tp = 8, .pp = 8}, 8)),
        reports(test::reports_of(view, 10, 2, 1 << 30, 3)) {
    // About the length of a UCX address.
    for (View::Slot& slot : view.ranks) slot.peer.address.assign(600, 'a');
  }

  Policy policy;
  View view;
  std::vector<Report> reports;
};

void planning(benchmark::State& state) {
  const LargeJob job(static_cast<int>(state.range(0)));
  std::vector<Survivor> survivors;
  for (Rank rank = 0; rank < job.view.world(); ++rank) {
    const Report& report = job.reports[rank];
    if (rank != victim)
      survivors.push_back({&job.view.peer(rank), rank, &report, report.declaration.model_coords});
  }
  const Situation situation{
      .policy = job.policy, .view = job.view, .shape = job.view.shape, .survivors = survivors};
  for ([[maybe_unused]] const auto round : state) {
    state.counters["transfers"] = std::get<Plan>(plan(situation)).decision.transfers.size();
  }
}

/// From the death to the last decision, with every message encoded.
void recovery(benchmark::State& state) {
  const LargeJob job(static_cast<int>(state.range(0)));
  for ([[maybe_unused]] const auto round : state) {
    state.PauseTiming();
    CoordinatorRole coordinator(Candidacy{job.policy, {.view = job.view}}, {});
    for (const View::Slot& slot : job.view.ranks) {
      coordinator.greet(Rejoin{.hello = {.policy = job.policy, .peer = slot.peer},
                               .view = job.view.stamp(),
                               .admitted = true},
                        {});
    }
    coordinator.effects();
    state.ResumeTiming();

    std::size_t bytes = 0;
    coordinator.lose(initial_member_id(victim), "its process ended", {});
    for (Rank rank = 0; rank < job.view.world(); ++rank) {
      if (rank == victim) continue;
      MemberMessage report = job.reports[rank];
      bytes += wire::encode(report).size() + 1;
      coordinator.receive(initial_member_id(rank), std::move(report), {});
    }
    for (const auto& [id, message] : coordinator.effects().messages)
      bytes += wire::encode(message).size() + 1;
    state.counters["bytes"] = bytes;
    state.counters["bytes_per_rank"] = static_cast<double>(bytes) / job.view.world();
  }
}

BENCHMARK(planning)->RangeMultiplier(2)->Range(1024, 16384)->Unit(benchmark::kMillisecond);
BENCHMARK(recovery)
    ->RangeMultiplier(2)
    ->Range(1024, 16384)
    ->Unit(benchmark::kMillisecond)
    ->Iterations(1);

}  // namespace
