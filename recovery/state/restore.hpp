#pragma once

#include "recovery/state/checkpointer.hpp"
#include "recovery/state/memory_tier.hpp"
#include "recovery/state/state_reader.hpp"

namespace regroup {

struct Restored {
  checkpoint::Id id;
  bool is_from_memory = false;
};

/// A collective of the world. Fills the table from the best checkpoint, of either tier, that every
/// rank can read. In a roll-back, and for `resume_step`, it revokes the checkpoints that rank above
/// that one. A tier that the job lacks is null.
///
/// Returns nothing if there are no checkpoints and the job may start afresh. Throws Terminated if
/// no checkpoint is whole, or if the checkpoint is of another model.
std::optional<Restored> restore(const StateReader& reader, Checkpointer* disk, MemoryTier* memory,
                                const protocol::Reload& reload, std::int64_t resume_step,
                                const Group& world);

}  // namespace regroup
