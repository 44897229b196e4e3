#pragma once

#include <compare>
#include <cstdint>
#include <optional>

namespace regroup::protocol {

/// How far a job has come: its committed steps, and the sections since the last one. Every call of
/// Job::run() or Job::once() ends with a section.
struct Position {
  std::int64_t step = 0;
  std::int64_t section = 0;
  /// The next call has begun, so the state includes what the program wrote between the two calls.
  bool opened = false;

  Position after_step() const noexcept { return {step + 1, 0}; }
  Position after_section() const noexcept { return {step, section + 1}; }
  Position opening() const noexcept { return {step, section, true}; }
  Position before_opening() const noexcept { return {step, section}; }
  /// Orders the positions within one step.
  std::int64_t stage() const noexcept { return 2 * section + (opened ? 1 : 0); }
  auto operator<=>(const Position&) const = default;
};

/// One member's side of the commit rule.
///
/// A member that passes a vote knows that all ranks have entered it, each holding all that its
/// update needs. So after a fault, the job stands at the furthest position that any survivor has
/// committed. The other survivors can all apply their updates to get there. If no survivor has
/// passed the vote, all discard the attempt.
///
/// Two conditions keep that safe. A member that has reported never passes the vote by itself, and
/// no message from an excluded member is ever accepted again.
struct Progress {
  Position committed;
  std::optional<Position> voted = {};  ///< If the member is in a vote, the position that it is for.
};

/// How a member stands to the position that the survivors have agreed on.
enum class Standing : std::uint8_t {
  current,       ///< It discards any attempt, and its state is good.
  roll_forward,  ///< It applies its update, and then its state is good.
  stale,         ///< It has missed steps, so its state is worthless.
};

inline Standing standing(const std::optional<Progress>& progress, Position agreed) noexcept {
  if (!progress) return Standing::stale;
  if (progress->committed == agreed) return Standing::current;
  return progress->voted == agreed ? Standing::roll_forward : Standing::stale;
}

}  // namespace regroup::protocol
