#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "recovery/protocol/coordinator/status_reporter.hpp"
#include "recovery/protocol/coordinator/wait_graph.hpp"

namespace regroup::protocol {

/// Finds the members that send heartbeats but make no progress, collects their stack dumps, and
/// works out whose fault a timeout was. Part of the Coordinator.
class HangDetector {
 public:
  HangDetector(const Policy& policy, Membership& members, StatusReporter& status, Effects& out)
      : policy_(policy), members_(members), status_(status), out_(out) {}

  /// Until then some participant is in a long phase, and no operation may time out.
  Time extended_deadline() const noexcept { return extended_deadline_; }
  /// Takes the member's deadline extension into account.
  void note_extension(const Member& member) {
    if (member.participant) {
      extended_deadline_ = std::max(extended_deadline_, member.extended_deadline);
    }
  }
  /// Drops the extensions that have been withdrawn, or whose members are gone.
  void refresh_extensions();

  /// Asks for a stack dump from each participant that is holding up the recovery which `began`
  /// then.
  void suspect_unreported(const GenerationEnd& ending, Time began, Time now);
  /// The suspects whose stack dump is overdue. They are hung too.
  std::vector<MemberId> find_unresponsive(Time now) const;
  /// Whether a suspect is evicted once it has sent its stack dump. It is not if all ranks hang.
  bool evicts_suspects() const noexcept { return !all_hung_since_; }

  /// A timeout, if `waiter` waits for a member that has finished and so will never send anything.
  std::optional<Fault> find_futile_wait(const Member& waiter, const std::vector<MemberId>& awaited,
                                        Time now) const;

  /// Notices that every rank is stuck in the same step. No operation times out then, because nobody
  /// waits in one. Returns why the job must stop, once the stack dumps are in or overdue.
  std::optional<std::string> check_all_ranks(std::int64_t step, Time now);

  /// Looks into a timeout after which all participants have reported, so that none of them hangs.
  /// Blames `ending.fault` on the member that was late, if there is one. Returns the End of the job
  /// if the ranks were deadlocked.
  std::optional<End> diagnose_timeout(GenerationEnd& ending, Time now);

  void begin_generation() { all_hung_since_.reset(); }

 private:
  WaitGraph wait_graph(Time now) const;
  void request_stack(Member& member, Time now);

  const Policy& policy_;
  Membership& members_;
  StatusReporter& status_;
  Effects& out_;

  Time extended_deadline_{};
  std::optional<Time> all_hung_since_;
};

}  // namespace regroup::protocol
