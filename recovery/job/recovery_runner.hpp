#pragma once

#include "recovery/job/device_recovery.hpp"
#include "recovery/job/state_loader.hpp"

namespace regroup {

/// Takes the member from a fault to its next transaction, in five stages: stop, agree, rebuild,
/// repair and resume. A new fault at any point starts again from the first stage. For the training
/// thread, under the StateLock.
class RecoveryRunner {
 public:
  RecoveryRunner(MemberRuntime& runtime, MemberSession& session, ProgramDeclarations& declarations,
                 WriteTracker& writes, CheckpointSaver& saver, Termination& termination,
                 TransactionRunner& transactions, StateLoader& loader)
      : runtime_(runtime),
        session_(session),
        declarations_(declarations),
        writes_(writes),
        saver_(saver),
        termination_(termination),
        transactions_(transactions),
        loader_(loader) {}

  /// Each carries out the machine's task of the same name. report() covers the stages stop and
  /// agree. Then discard() or TransactionRunner::update() applies the commit rule.
  void report();
  void discard();
  void rebuild();
  void repair();
  void resume();

  protocol::Report make_report() const;
  /// While this is set, reports ask the job not to shrink. See Job::recover_at_full_size().
  void set_needs_full_size(bool needs) noexcept { needs_full_size_ = needs; }

  bool is_under_way() const noexcept { return under_way_.has_value(); }
  /// Forgets the recovery that is under way. The member's next report begins a new one.
  void abandon() noexcept { under_way_.reset(); }
  /// What the last complete recovery did.
  const Recovery& last() const noexcept { return last_; }

 private:
  /// Lasts from the member's first report until it trains again, over any number of generations.
  struct UnderWay {
    Recovery result;
    std::chrono::steady_clock::time_point began = std::chrono::steady_clock::now();
    bool is_explained = false;  ///< `result` has the fault as the coordinator sees it.
  };

  void stop_operations();
  bool await_decision();
  void find_damage();
  void stand_by();

  MemberRuntime& runtime_;
  MemberSession& session_;
  ProgramDeclarations& declarations_;
  WriteTracker& writes_;
  CheckpointSaver& saver_;
  Termination& termination_;
  TransactionRunner& transactions_;
  StateLoader& loader_;
  protocol::MemberMachine& machine_ = runtime_.machine;
  FaultLatch& latch_ = runtime_.latch;
  StateTable& table_ = declarations_.table();

  DeviceRecovery device_{runtime_, session_};
  std::optional<UnderWay> under_way_;
  Recovery last_;
  bool needs_full_size_ = false;
  /// An operator has asked for a checkpoint that is not written yet.
  bool is_checkpoint_requested_ = false;
};

}  // namespace regroup
