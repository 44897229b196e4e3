#pragma once

#include "recovery/job/transaction_runner.hpp"
#include "recovery/state/restore.hpp"

namespace regroup {

/// Fills protected state when no peer supplies it: from a checkpoint or, in a job that starts
/// afresh, from the program. For the training thread, under the StateLock.
class StateLoader {
 public:
  StateLoader(MemberRuntime& runtime, MemberSession& session, ProgramDeclarations& declarations,
              WriteTracker& writes, CheckpointSaver& saver, TransactionRunner& transactions)
      : runtime_(runtime),
        session_(session),
        declarations_(declarations),
        writes_(writes),
        saver_(saver),
        transactions_(transactions) {}

  /// Carries out Task::load. It is a collective of the world.
  void load();
  /// Carries out Task::catch_up. It is local.
  void catch_up();

  /// See Job::missed_start_up().
  void note_missed_start_up() noexcept { has_missed_start_up_ = true; }
  /// Says that the member's state is replaced by that of its peers, at the machine's position.
  void note_state_replaced() { has_state_since_ = machine_.position(); }

 private:
  struct Loaded {
    Restored source;
    protocol::Position position;
  };

  protocol::Position position_of(const checkpoint::Id& id);
  StateReader reader();
  bool start_afresh();

  MemberRuntime& runtime_;
  MemberSession& session_;
  ProgramDeclarations& declarations_;
  WriteTracker& writes_;
  CheckpointSaver& saver_;
  TransactionRunner& transactions_;
  protocol::MemberMachine& machine_ = runtime_.machine;
  const Group& world_ = runtime_.state_group;
  StateTable& table_ = declarations_.table();

  /// From this position on, the member has held state and so has seen every write outside a step.
  std::optional<protocol::Position> has_state_since_;
  std::optional<Loaded> loaded_;  ///< The checkpoint of the latest load, if it read one.
  bool has_missed_start_up_ = false;
};

}  // namespace regroup
