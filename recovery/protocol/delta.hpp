#pragma once

#include <optional>
#include <vector>

#include "recovery/protocol/view.hpp"

namespace regroup::protocol {

/// A view in terms of the one before. Its size follows the change and not the job, so that a
/// recovery does not cost members² bytes.
struct ViewDelta {
  /// Participants that stand together in the base, or else in `fresh`.
  struct Run {
    static constexpr int from_fresh = -1;

    int first = from_fresh;
    int count = 0;
  };

  std::optional<Stamp> base;  ///< None if it is complete in itself.
  View header;                ///< The new view, with no participants.
  int world = 0;
  std::vector<Run> runs;
  std::vector<View::Slot> fresh;
};

/// `base` may be null.
ViewDelta delta_between(const View* base, const View& view);

/// Empty if `delta` is not one of `base`, or yields no possible view.
std::optional<View> apply_delta(const View* base, const ViewDelta& delta);

}  // namespace regroup::protocol
