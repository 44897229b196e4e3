#pragma once

#include <optional>
#include <vector>

#include "recovery/protocol/view.hpp"

namespace regroup::protocol {

/// A view, expressed as a change to the previous view, the base. Its size depends on the change and
/// not on the job's size, so that a recovery does not cost members² bytes.
struct ViewDelta {
  /// `count` consecutive participants: those of the base from index `first` on, or else the next
  /// ones of `fresh`.
  struct Run {
    static constexpr int from_fresh = -1;

    int first = from_fresh;
    int count = 0;
  };

  std::optional<Stamp> base;  ///< Empty if the delta holds the whole view.
  View header;                ///< The new view, with no participants.
  int world = 0;
  std::vector<Run> runs;
  std::vector<View::Slot> fresh;  ///< The participants that are new or have changed.
};

/// With a null `base`, the delta holds the whole view.
ViewDelta delta_between(const View* base, const View& view);

/// Returns nothing if `delta` was made for another base, or yields no valid view.
std::optional<View> apply_delta(const View* base, const ViewDelta& delta);

}  // namespace regroup::protocol
