#pragma once

#include <mutex>

#include "src/failpoint/fault_board.hpp"

namespace regroup {

/// Fires injected faults in one member. Each entry of REGROUP_INJECT fires once in the whole job,
/// on the first member that matches it. Under `regroup chaos`, faults also come from the
/// FaultBoard. Any thread.
class Injector {
 public:
  /// Where a member is when it hits a point.
  struct Site {
    Point point;
    MemberId member;
    Rank rank;
    Generation generation;
    std::int64_t step;  ///< The step that is being computed, committed or saved.
    std::string_view group = {};
    std::string_view operation = {};
  };

  struct Hooks {
    /// Asks for the right to fire the entry with that index. False if another member has fired it.
    std::function<bool(std::uint32_t index)> claim;
    /// Whether this kind can damage the member's state or gradients now, and will be detected.
    std::function<bool(Injection::Kind)> can_damage;
    /// Carries out the faults that need the member's internals: abort, leave, slow with a
    /// percentage, and the kinds that damage state or gradients.
    std::function<void(const Injection&)> apply;
  };

  /// `injections` is the value of REGROUP_INJECT. Throws UsageError.
  Injector(std::string_view injections, Hooks hooks)
      : injections_(Injection::parse(injections)), hooks_(std::move(hooks)) {}

  /// Whether hit() must also be called at the points inside operations.
  bool follows_operations() const {
    return !injections_.empty() || (board_ && board_->follows_operations());
  }

  /// Fires at most one fault that matches `site`. It may then throw, or never return.
  void hit(const Site& site);

 private:
  void fire(const Injection& injection) const;

  const std::vector<Injection> injections_;
  const Hooks hooks_;
  std::optional<FaultBoard> board_ = FaultBoard::find();
  std::mutex mutex_;  ///< Guards `claimed_`, and lets only one call of Hooks::claim run at a time.
  std::vector<bool> claimed_ = std::vector<bool>(injections_.size());  ///< Granted or not.
};

}  // namespace regroup
