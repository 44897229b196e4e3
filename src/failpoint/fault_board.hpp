#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "src/base/posix.hpp"
#include "src/failpoint/injection.hpp"

namespace regroup {

/// A page that `regroup chaos` shares with a job's members. It posts faults there while the job
/// runs, and reads there how far they have come. A fault is taken or withdrawn in one atomic step,
/// so it fires at most once, and whoever posted it knows whether it has. Any thread.
class FaultBoard {
 public:
  /// Names the board in a worker's environment.
  static constexpr const char* variable = "REGROUP_CHAOS";
  static constexpr std::size_t slots = 8;

  struct Progress {
    bool transacts = false;     ///< Some member has come to a step or a section.
    std::int64_t furthest = 0;  ///< The highest step that has been committed.
    std::uint64_t commits = 0;  ///< By all members together, as are the operations.
    std::uint64_t operations = 0;
  };

  /// Unless it `follows_operations`, members do not stop at the points inside them, and run them as
  /// they would with no board. An earlier launch has come to the step `furthest`. Throws
  /// std::system_error.
  static FaultBoard create(bool follows_operations, std::int64_t furthest = 0);

  /// The one that the environment names, if any. Throws UsageError if that is no board.
  static std::optional<FaultBoard> find();

  // For its maker.

  /// The value for `variable`.
  std::string name() const;

  /// For the first member to reach `point` with that rank, or with any.
  void post(std::size_t slot, Injection::Kind kind, Point point, std::optional<Rank> rank);

  /// The process group of the member that has taken the fault.
  std::optional<int> taker(std::size_t slot) const;

  /// False if it is too late.
  bool withdraw(std::size_t slot);

  /// Members in that process group take no fault that would end them.
  void shield(int process_group);

  Progress progress() const;

  // For members.

  bool follows_operations() const;
  void note(Point point, std::int64_t step);

  /// A fault that the caller must now fire. It is offered those only that it `can_fire`.
  std::optional<Injection::Kind> take(Point point, Rank rank,
                                      const std::function<bool(Injection::Kind)>& can_fire);

 private:
  struct Page;

  FaultBoard() = default;
  Page& page() const { return *reinterpret_cast<Page*>(mapping_.data()); }

  Fd file_;
  Mapping mapping_;
};

}  // namespace regroup
