#pragma once

#include <list>
#include <string>

#include "recovery/state/state_table.hpp"
#include "src/base/posix.hpp"
#include "src/checkpoint/background_writer.hpp"

// How a member's protected state maps to the arrays and parts of a checkpoint, in either tier.
namespace regroup {

/// The member whose state is saved or loaded, and the view in which it holds that state.
struct StateHolder {
  StateTable& table;
  const protocol::View& view;
  MemberId member;
  protocol::ModelCoords model_coords;
};

/// The axes of the mesh that determine what state a rank has. The other axes may differ between the
/// job that saves a checkpoint and the job that loads it.
std::string split_of(const MeshShape& shape);

checkpoint::Id id_of(const protocol::View& view, protocol::Position position);

/// In the key of a mirror, this goes between the owner's key and the id of the writing member.
inline constexpr std::string_view mirror_mark = ".mirror";

/// The key of the array that stores `entry` for `stable_id`. A mirror of another rank's per-rank
/// state may lack the owner's last update. So each mirror is stored as an array of its own, and is
/// loaded only if the owner has saved nothing.
std::string key_of(const StateHolder& holder, const StateEntry& entry, int stable_id);

/// Host memory for the values of replica ranges that lie on a device or in external storage.
using Staging = std::list<Mapping>;
Buffer stage(const ReplicaRange& replica, protocol::Range range, Staging& staging);

/// The sizes of this rank's share of the state, for BackgroundWriter::reserve(). The ranks that
/// hold copies of the same values divide them up, so that each value is written once.
checkpoint::Part outline_share(const StateHolder& holder);

/// Hands that share to `writer`, and returns whether it has taken it. Throws StepAborted if the
/// state is damaged.
bool submit_share(checkpoint::BackgroundWriter& writer, const StateHolder& holder,
                  protocol::Position position, Duration timeout);

/// For an idle writer whose Finish copies parts between ranks. If the share cannot be staged, it
/// gets a part with no arrays, because the peers wait for that Finish all the same.
void submit_share_or_nothing(checkpoint::BackgroundWriter& writer, const StateHolder& holder,
                             protocol::Position position);

/// A part with every good block that the member holds. Its pieces point into the state or into
/// `staging`. If the program `may_write` its state meanwhile, all is copied, and the copy verified.
checkpoint::Part all_held(const StateHolder& holder, protocol::Position position, bool may_write,
                          Staging& staging);

}  // namespace regroup
