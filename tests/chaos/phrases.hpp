#pragma once

#include <string>

/// Phrases of the log that tests count or wait for, because the journals do not hold those facts.
///
/// A check that a phrase is absent would pass for ever once the message was reworded. So such a
/// check uses a constant from here, and some other test expects the same constant to be present.
namespace regroup::chaos::phrase {

/// The launcher starts a replacement for a dead worker.
inline const std::string restart = "starting another";

/// A fault of REGROUP_INJECT fires. The injection's text follows.
inline const std::string injection = "injecting ";

/// A member has found damage. If the job is already recovering, only the member's log shows this.
inline const std::string damaged = "damaged";

/// The coordinator waits for silent members, because evicting them would lose too much.
inline const std::string waiting_for_silent = "the job needs them";

/// The log level of warnings.
inline const std::string warning = "warning";

/// A test worker has found its own state wrong. The workers print this very constant.
inline const std::string wrong_state = "WRONG STATE";

}  // namespace regroup::chaos::phrase
