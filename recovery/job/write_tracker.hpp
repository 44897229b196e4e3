#pragma once

#include "recovery/job/declarations.hpp"

namespace regroup {

/// Adopts what the program writes to protected state between its calls of run() and once(), and
/// remembers where state was written outside a step. For the thread that holds the StateLock.
///
/// Adopted writes get a position of their own, the *opening* of the new call. The opening's
/// transaction then checks that all ranks have written alike.
class WriteTracker {
 public:
  WriteTracker(MemberRuntime& runtime, ProgramDeclarations& declarations)
      : runtime_(runtime), declarations_(declarations) {}

  /// Carries out Task::adopt. It is local, and precedes any report in the new call. So all state
  /// that moves from this member to a peer or a checkpoint has the writes, and a position to say
  /// so.
  void adopt();

  /// Whether StateTable::put_back_saved() would undo the adopted writes. That holds if they changed
  /// only rewound and per-rank state, of which the table keeps the earlier copies.
  bool can_undo_opening() const noexcept { return can_undo_opening_; }
  /// Drops those earlier copies, because all ranks have begun the new call or the job has moved
  /// state under the opening's position.
  void confirm_opening();

  /// The latest position at which, as far as this member knows, state was written outside a step.
  protocol::Position last_write() const noexcept { return last_write_; }
  /// Records a write at `position`, unless the table still has the digest from before.
  void note_writes(std::optional<std::uint64_t> digest_before, protocol::Position position);
  /// Records that some rank has written since the last step. That rank may die before it reports.
  void note_peer_writes() { last_write_ = std::max(last_write_, runtime_.machine.position()); }

  /// The digest of derived memory, if the program has written it and no opening has checked that.
  std::optional<std::uint64_t> written_derived() const noexcept { return written_derived_; }
  void forget_written_derived() noexcept { written_derived_.reset(); }

 private:
  MemberRuntime& runtime_;
  ProgramDeclarations& declarations_;
  StateTable& table_ = declarations_.table();
  protocol::Position last_write_;
  bool can_undo_opening_ = false;
  std::optional<std::uint64_t> written_derived_;
};

}  // namespace regroup
