#include "recovery/job/write_tracker.hpp"

#include "recovery/state/mirrors.hpp"

namespace regroup {

void WriteTracker::adopt() {
  protocol::MemberMachine& machine = runtime_.machine;
  const std::optional<std::uint64_t> before = table_.digest();
  const std::optional<std::uint64_t> in_place_before = table_.digest(false);
  const bool was_opened = machine.position().opened;
  if (!was_opened) table_.keep_saved();
  table_.begin_update();
  {
    const NoOperations local(runtime_.comm, in_an_update);
    declarations_.after_update.run();
  }
  table_.end_update(false);
  if (const auto written = table_.adopt_derived()) written_derived_ = written;
  if (!declarations_.is_retired()) extrapolate_mirrors(table_);
  note_writes(before, machine.position().opening());
  machine.done();
  can_undo_opening_ = (was_opened ? can_undo_opening_ : machine.position().opened) &&
                      in_place_before && in_place_before == table_.digest(false) &&
                      !written_derived_;
}

void WriteTracker::confirm_opening() {
  can_undo_opening_ = false;
  table_.forget_saved();
}

void WriteTracker::note_writes(std::optional<std::uint64_t> digest_before,
                               protocol::Position position) {
  if (!digest_before || digest_before != table_.digest()) last_write_ = position;
}

}  // namespace regroup
