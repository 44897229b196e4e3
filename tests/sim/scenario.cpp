#include "tests/sim/scenario.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "tests/sim/process.hpp"

namespace regroup::sim {
namespace {

using namespace protocol;

/// Faults begin within this time, and a temporary fault lasts no longer.
constexpr Duration fault_period = 700ms;
constexpr Duration longest_run = 120s;

/// In every kind but the last two, the job must finish as long as a copy of its state survives.
enum class Kind : std::uint8_t {
  crashes,        ///< Crashes, above all of coordinators; also joins, leaves and pauses.
  broken_links,   ///< One member loses links to others. That must cost exactly one member.
  lost_host,      ///< With a lease store: one process is cut off from the others for good.
  outage,         ///< All links between hosts fail, once or in flaps. If briefly, at no cost.
  anything,       ///< The job may stop, but must keep the invariants, and must not hang.
  sole_survivor,  ///< With no lease store: a member pauses, and all others crash before it wakes.
};

/// Random faults almost never leave an evicted member as the only survivor, so some seeds do only
/// that.
Kind choose_kind(std::uint64_t seed, World& world) {
  if (seed % 32 == 0) return Kind::sole_survivor;
  return std::array{Kind::crashes,      Kind::crashes,   Kind::crashes,
                    Kind::broken_links, Kind::lost_host, Kind::outage,
                    Kind::anything,     Kind::anything,  Kind::anything}[world.below(9)];
}

class Scenario {
 public:
  Scenario(std::uint64_t seed, bool verbose)
      : world_(seed, verbose), kind_(choose_kind(seed, world_)) {}
  Tally play();

 private:
  void set_up();
  void plan_faults();
  void once_training(Duration most, World::Event fault);
  Process& anyone();
  Process& any_member();
  void crash(Process& victim);
  void join(std::optional<Rank> rank);
  void break_links();
  void isolate(const std::vector<Process*>& side, bool one_way, std::optional<Duration> time);
  void cause_outage();
  void leave_sole_survivor();
  void gentle_fault();
  void harsh_fault();
  void check_outcome();

  World world_;
  const Kind kind_;
  int hosts_ = 1;
  Process* launcher_ = nullptr;
  int targeted_crashes_ = 0;  ///< How many are left, for critical moments.
  bool may_stop_ = false;
  bool has_lost_coordinator_ = false;
  bool forbids_evictions_ = false;
  std::vector<Process*> lost_;  ///< Cut off for good, even from processes that start later.
};

void Scenario::set_up() {
  const bool has_sole_survivor = kind_ == Kind::sole_survivor;
  world_.shape.tp = !has_sole_survivor && world_.one_in(3) ? 2 : 1;
  const int world =
      world_.shape.tp *
      (kind_ == Kind::broken_links ? 3 + world_.below(2) : 2 + world_.below(4 / world_.shape.tp));
  world_.policy = {.world_size = world,
                   .max_world_size = world + 2,
                   .replicas = 2 + world_.below(2),
                   .heartbeat_timeout = 200ms,
                   .op_timeout = 1500ms,
                   .join_timeout = 1500ms,
                   .grace_period = 10s,
                   .checkpoint_dir = world_.one_in(2) ? "saved" : ""};
  world_.policy.warm_spares = world_.policy.replicas == 3;
  world_.slowest_message = kind_ == Kind::anything && world_.one_in(3) ? 150ms : 15ms;
  world_.local_peers_can_kill = world_.one_in(2);
  world_.program_writes = !world_.one_in(3);
  hosts_ = kind_ == Kind::outage ? 2 + world_.below(6) : 1 + world_.below(4);
  if (has_sole_survivor) {
    world_.policy.replicas = world;  // The survivor has a whole copy, with which it could go on.
    hosts_ = 1;                      // Only there can the survivor prove the deaths.
    world_.local_peers_can_kill = false;
  } else if (kind_ == Kind::lost_host || (kind_ != Kind::broken_links && world_.one_in(2))) {
    world_.lease_store.emplace().is_folder = world_.policy.can_save() && !world_.one_in(4);
  } else if (kind_ == Kind::crashes && !world_.one_in(4)) {
    hosts_ = 1;
  }
  if (!world_.lease_store || world_.lease_store->is_folder) {
    launcher_ = &world_.spawn(0);
    launcher_->start_as_launcher();
  }
  for (Rank rank = 0; rank < world; ++rank) join(rank);
  for (int spares = world_.below(3); spares > 0; --spares) join(std::nullopt);
}

void Scenario::join(std::optional<Rank> rank) {
  const Process* coordinator = launcher_;
  for (const auto& process : world_.processes()) {
    if (!world_.lease_store && process->coordinates()) coordinator = process.get();
  }
  Process& newcomer = world_.spawn(world_.below(hosts_));
  for (const Process* lost : lost_) {
    world_.cut(newcomer, *lost, +1);
    world_.cut(*lost, newcomer, +1);
  }
  newcomer.start_as_member(rank, coordinator);
}

Process& Scenario::anyone() {
  const auto& all = world_.processes();
  for (const auto& process : all) {
    if (process->coordinates() && world_.one_in(3)) return *process;
  }
  return *all[world_.below(static_cast<int>(all.size()))];
}

Process& Scenario::any_member() {
  Process& process = anyone();
  return process.trainer ? process : any_member();
}

void Scenario::crash(Process& victim) {
  // Until the job has formed, nobody can succeed the coordinator.
  may_stop_ = may_stop_ || !world_.checker.has_stepped();
  // Without a lease store, a failover across several hosts may not succeed: only deaths on the
  // successor's own host can be proven.
  has_lost_coordinator_ = has_lost_coordinator_ || victim.coordinates();
  may_stop_ = may_stop_ || (!world_.lease_store && hosts_ > 1 && has_lost_coordinator_);
  victim.crash();
}

void Scenario::once_training(Duration most, World::Event fault) {
  world_.after(world_.up_to(most), [this, fault = std::move(fault)] {
    if (!world_.checker.has_stepped() && world_.now() < 2s) return once_training(50ms, fault);
    ++world_.checker.tally.faults;
    fault();
  });
}

void Scenario::break_links() {
  const auto initial_member = [&](int rank) -> Process& { return *world_.processes()[1 + rank]; };
  const int world = world_.policy.world_size;
  const int victim = world_.below(world);
  const int count = world_.one_in(2) ? 1 : 1 + world_.below(world - 1);
  for (int i = 1; i <= count; ++i) {
    Process& other = initial_member((victim + i) % world);
    const int ways = world_.below(3);
    if (ways != 0) world_.cut(initial_member(victim), other, +1);
    if (ways != 1) world_.cut(other, initial_member(victim), +1);
    world_.trace(initial_member(victim), fmt::format("LOSES ITS LINK to process {}", other.index));
  }
}

void Scenario::isolate(const std::vector<Process*>& side, bool one_way,
                       std::optional<Duration> time) {
  const bool loses_lease_store = world_.one_in(2);
  const bool rejects = world_.one_in(2);
  for (Process* inside : side) {
    world_.trace(*inside, fmt::format("IS CUT OFF for {} ms", time.value_or(longest_run) / 1ms));
    if (!time) lost_.push_back(inside);
    if (loses_lease_store) inside->reaches_lease_store = false;
    if (time) world_.after(*time, [inside] { inside->reaches_lease_store = true; });
    for (const auto& process : world_.processes()) {
      if (std::count(side.begin(), side.end(), process.get()) != 0) continue;
      const auto change = [this, inside, outside = process.get(), one_way, rejects](int by) {
        world_.cut(*inside, *outside, by, rejects && inside->host != outside->host);
        if (!one_way) world_.cut(*outside, *inside, by);
      };
      change(+1);
      if (time) world_.after(*time, [change] { change(-1); });
    }
  }
}

void Scenario::cause_outage() {
  const Duration timeout = world_.policy.heartbeat_timeout;
  const bool is_short = world_.one_in(2);
  const Duration time = is_short ? world_.up_to(timeout) : timeout + world_.up_to(fault_period);
  const int flaps = 1 + world_.below(4);
  const bool rejects = world_.one_in(2);
  if (world_.lease_store && world_.one_in(2)) {
    world_.lease_store->up = false;
    world_.after(time, [this] { world_.lease_store.value().up = true; });
  }
  std::map<int, int> ranks_on;
  for (const auto& from : world_.processes()) {
    if (from->trainer && from->trainer->is_active()) ++ranks_on[from->host];
    for (const auto& to : world_.processes()) {
      for (int flap = 0; flap < flaps && from->host != to->host; ++flap) {
        const auto change = [this, &a = *from, &b = *to, rejects](int by) {
          return [=, this, &a, &b] { world_.cut(a, b, by, rejects); };
        };
        world_.after(time * flap / flaps, change(+1));
        world_.after(time * (4 * flap + (flap + 1 == flaps ? 4 : 3)) / (4 * flaps), change(-1));
      }
    }
  }
  // A host with half of the job cannot tell an outage from the loss of the other half.
  forbids_evictions_ =
      is_short || (flaps == 1 && std::ranges::all_of(ranks_on, [&](const auto& host) {
                     return 2 * host.second < world_.policy.world_size;
                   }));
  if (world_.verbose()) fmt::print("OUTAGE of {} ms in {} parts\n", time / 1ms, flaps);
}

/// The member may have been evicted during its pause, and the notice lost in the coordinator's
/// crash. It must then not take over, because the others may have committed steps without it.
void Scenario::leave_sole_survivor() {
  Process& survivor = any_member();
  const Duration time = world_.up_to(fault_period);
  may_stop_ = true;
  survivor.pause(time);
  world_.after(world_.up_to(time), [this, &survivor] {
    for (const auto& process : world_.processes()) {
      if (process.get() != &survivor) crash(*process);
    }
  });
}

void Scenario::gentle_fault() {
  switch (world_.below(8)) {
    case 0:
    case 1: return join(std::nullopt);
    case 2: any_member().trainer.value().request_leave(); return world_.checker.check_copies();
    case 3: return anyone().pause(world_.up_to(25ms));
    case 4:
      for (const auto& process : world_.processes())
        process->command({.verb = Command::Verb::pause});
      // An operator repeats the command until a coordinator has got it.
      for (Duration delay = 50ms; delay < longest_run; delay *= 2) {
        world_.after(delay, [this] {
          for (const auto& process : world_.processes())
            process->command({.verb = Command::Verb::proceed});
        });
      }
      return;
    default: return crash(anyone());
  }
}

void Scenario::harsh_fault() {
  std::vector<Process*> side;
  const int host = world_.below(hosts_);
  for (const auto& process : world_.processes()) {
    if (hosts_ > 1 ? process->host == host : world_.one_in(2)) side.push_back(process.get());
  }
  switch (world_.below(7)) {
    case 0:
    case 1: return anyone().pause(world_.up_to(fault_period));
    case 2: return isolate(side, world_.one_in(3), world_.up_to(fault_period));
    case 3: return isolate({&anyone()}, world_.one_in(3), world_.up_to(fault_period));
    case 4: return isolate(side, false, std::nullopt);
    case 5:
      isolate(side, false, std::nullopt);
      for (Process* process : side) crash(*process);
      return;
    default:
      if (!world_.lease_store) return break_links();
      world_.lease_store->up = false;
      return world_.after(world_.up_to(3 * fault_period),
                          [this] { world_.lease_store.value().up = true; });
  }
}

void Scenario::plan_faults() {
  if (kind_ == Kind::broken_links) return once_training(100ms, [this] { break_links(); });
  if (kind_ == Kind::outage) return once_training(200ms, [this] { cause_outage(); });
  if (kind_ == Kind::sole_survivor) return once_training(50ms, [this] { leave_sole_survivor(); });
  if (kind_ == Kind::lost_host) {
    return once_training(200ms, [this] {
      Process& victim = anyone();
      isolate({&victim}, false, std::nullopt);
      if (world_.one_in(2)) crash(victim);
    });
  }
  for (int faults = 1 + world_.below(5); faults > 0; --faults) {
    const auto fault = [this] {
      kind_ == Kind::anything && !world_.one_in(3) ? harsh_fault() : gentle_fault();
    };
    world_.one_in(16) ? world_.after(world_.up_to(50ms), fault)
                      : once_training(fault_period, fault);
  }
  targeted_crashes_ = world_.below(3);
  world_.at_critical_moment = [this](Process& process) {
    if (targeted_crashes_ == 0 || !world_.checker.has_stepped()) return;
    if (!world_.one_in(process.coordinates() ? 4 : 60)) return;
    --targeted_crashes_;
    ++world_.checker.tally.faults;
    crash(process);
  };
}

Tally Scenario::play() {
  set_up();
  if (world_.verbose()) {
    fmt::print("kind {}, {} ranks, tp {}, {} copies, {}\n", static_cast<int>(kind_),
               world_.policy.world_size, world_.shape.tp, world_.policy.replicas,
               !world_.lease_store             ? "no lease store"
               : world_.lease_store->is_folder ? "a folder"
                                               : "etcd");
  }
  plan_faults();
  const auto is_busy = [](const auto& process) { return process->trainer && process->alive(); };
  const auto& all = world_.processes();
  while (std::any_of(all.begin(), all.end(), is_busy) && world_.step()) {
    require_that(world_.now() < longest_run, "the job hangs");
  }
  check_outcome();
  return world_.checker.tally;
}

void Scenario::check_outcome() {
  Tally& tally = world_.checker.tally;
  const auto& all = world_.processes();
  tally.finished = std::any_of(all.begin(), all.end(), [](const auto& process) {
    return process->trainer && process->trainer->position().step == last_step;
  });
  if (kind_ == Kind::broken_links) {
    require_that(tally.evictions == 1, "a broken link does not cost exactly one member");
  }
  require_that(tally.evictions == 0 || !forbids_evictions_, "an outage costs a member");
  const bool may_stop = kind_ == Kind::anything || may_stop_ || world_.checker.has_lost_copies();
  require_that(tally.finished != 0 || may_stop, "the job stops though it could go on");
}

}  // namespace

Tally play(std::uint64_t seed, bool verbose) { return Scenario(seed, verbose).play(); }

}  // namespace regroup::sim
