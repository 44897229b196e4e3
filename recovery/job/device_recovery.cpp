#include "recovery/job/device_recovery.hpp"

#include <algorithm>
#include <system_error>

#include "recovery/protocol/coordinator/link_checker.hpp"
#include "src/base/log.hpp"
#include "src/collective/nccl/reconnector.hpp"

namespace regroup {
namespace {

/// A device is given up at this many faults within that many steps. It must happen before the
/// coordinator stops the job, at the fourth fault of one step.
constexpr std::size_t most_device_faults = 3;
constexpr std::int64_t device_fault_window = 1000;

/// Whether the fault is one of NCCL's, which name no member.
bool is_unexplained(const Fault& fault) {
  return fault.member == MemberId::none &&
         (fault.cause == Cause::link || fault.cause == Cause::device);
}

}  // namespace

void DeviceRecovery::note_fault(const Fault& fault) {
  if (fault.cause != Cause::device || fault.member != runtime_.member) return;
  failed_at_.push_back(runtime_.step());
  while (failed_at_.front() < runtime_.step() - device_fault_window) failed_at_.pop_front();
  if (failed_at_.size() < most_device_faults || session_.mesh().world() == 1) return;
  give_up_device(fmt::format("its device has failed {} times", failed_at_.size()));
}

void DeviceRecovery::around_repair(const protocol::Decision& decision, bool holds_state,
                                   const Repair& repair) {
  try {
    decision.uses_device ? repair_and_reconnect(decision, repair) : repair(std::nullopt, [] {});
  } catch (const std::system_error& error) {
    // All ranks tend to run short alike. If they ended, they would take every copy with them.
    const bool is_shortage = error.code() == std::errc::not_enough_memory;
    if (!is_shortage || !holds_state || !device::in_use()) throw;
    session_.request_stop(fmt::format("its state for {} ranks does not fit in memory: {}",
                                      session_.view().world(), error.what()));
    runtime_.latch.check();
  }
}

void DeviceRecovery::before_reload(const protocol::Decision& decision) {
  if (!decision.uses_device) return;
  repair_and_reconnect(decision, [](const auto& route, const auto& before_barrier) {
    route.value().connect({});
    before_barrier();
  });
}

void DeviceRecovery::repair_and_reconnect(const protocol::Decision& decision,
                                          const Repair& repair) {
  const std::unique_ptr<collective::Reconnector> reconnector = runtime_.comm.reconnect();
  const bool distrusts_nccl = is_unexplained(decision.fault);
  if (distrusts_nccl) test_links(*reconnector);
  repair(DeviceRoute{[&](Rank peer) { return !distrusts_nccl && reconnector->reaches(peer); },
                     [&](std::span<const Rank> peers) { reconnector->start(peers); }},
         [&] { reconnector->finish(); });
  reconnector->discard_repair_group();
}

/// All participants get the same results, so they choose the same members to leave.
void DeviceRecovery::test_links(collective::Reconnector& reconnector) {
  const protocol::View& view = session_.view();
  std::set<protocol::Link> broken;
  for (const auto& [from, to] : reconnector.find_broken_links()) {
    broken.insert(std::minmax(view.peer(from).member, view.peer(to).member));
  }
  const std::vector<MemberId> culprits = protocol::vertex_cover(std::move(broken));
  // If much of the job seems broken, the cause is the network's, and no eviction would help.
  if (culprits.empty() || std::ssize(culprits) > std::max(view.participants() / 4, 1)) return;
  if (std::ranges::count(culprits, runtime_.member.load()) != 0) {
    give_up_device("NCCL cannot reach its device from others");
  }
  // A member that ended the generation sooner could keep a culprit from learning the results.
  runtime_.repair_group.barrier();
  session_.suspend("NCCL cannot reach a member, which leaves", /*is_expecting=*/false);
  runtime_.latch.check();
}

void DeviceRecovery::give_up_device(std::string_view why) {
  log::warning("rank {} leaves, because {}", runtime_.rank.load(), why);
  session_.client().send(protocol::BadDevice{});
  session_.request_leave();
}

}  // namespace regroup
