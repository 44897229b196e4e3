#pragma once

#include <array>
#include <optional>
#include <vector>

#include "recovery/state/state_table.hpp"
#include "regroup/step.hpp"

namespace regroup {

/// What the job remembers of its past steps, as protected state: which were skipped, which
/// microbatches are bad, and the recent losses and norms. It is empty in most jobs. For the
/// training thread, which changes it only in an update, and alike on all ranks.
class StepLedger {
 public:
  /// The magnitudes of a step's loss and gradient norm.
  using Sizes = std::array<double, 2>;

  static constexpr int window = 128;       ///< The recent steps whose sizes are kept.
  static constexpr int least_window = 16;  ///< With fewer, nothing counts as a spike.
  static constexpr int most_stretches = 4096;

  void declare(StateTable& table, std::string name);
  bool is_in(const StateEntry& entry) const noexcept { return &entry == entry_.get(); }

  void add_skipped(std::int64_t step);
  std::vector<std::int64_t> skipped_steps() const;
  /// How many steps in a row were skipped, up to and with `step`.
  std::int64_t skipped_up_to(std::int64_t step) const;

  void add_bad(MicrobatchRange range);
  std::vector<MicrobatchRange> bad() const;

  void add_sizes(Sizes sizes);
  /// The largest of the recent sizes, if there are enough.
  std::optional<Sizes> largest() const;

 private:
  // Checkpoints store these numbers.
  enum class Kind : std::uint8_t { skipped, bad, sizes };
  using Pair = std::array<std::int64_t, 2>;
  static constexpr std::size_t row = 3;

  std::vector<Pair> rows_of(Kind kind) const;
  void add(Kind kind, Pair pair, int most);

  /// Rows of a Kind and a Pair, oldest first. The pair is the first and last of a stretch of
  /// skipped steps, a MicrobatchRange, or the bits of Sizes.
  std::vector<std::int64_t> words_;
  std::shared_ptr<StateEntry> entry_;
};

}  // namespace regroup
