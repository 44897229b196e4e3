#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "recovery/state/state_table.hpp"
#include "regroup/group.hpp"
#include "regroup/options.hpp"
#include "src/checkpoint/background_writer.hpp"
#include "src/checkpoint/claim.hpp"

namespace regroup {

/// Carries a member's state to and from the job's checkpoint folder. Use it from the job's thread.
class Checkpointer {
 public:
  /// The member on whose behalf it acts.
  struct Holder {
    StateTable& table;
    const protocol::View& view;
    MemberId member;
    protocol::ModelCoords place;
  };

  struct Hooks {
    std::function<void(std::int64_t step)> writing;  ///< Half way through, in the background.
    std::function<void()> gasping;                   ///< Half way through.
    std::function<void()> loading;
    std::function<void()> losing_folder;  ///< To another job. On any thread.
  };

  /// Creates the folder. Throws UsageError if it cannot be written to.
  Checkpointer(const Options& options, const std::filesystem::path& folder, Hooks hooks);

  ~Checkpointer() { drain(); }

  /// Lets a write that is under way land, unless it makes no progress for the grace period.
  void drain();

  const std::filesystem::path& folder() const noexcept { return store_.root(); }

  // One job at a time has the folder. See checkpoint::Claim.

  void join(std::int64_t job) { claim_.emplace(folder(), job, hooks_.losing_folder); }

  /// A collective of the world. Throws Terminated if another job has the folder or, with `tries`,
  /// if some rank cannot write there or sees another folder under that name.
  void take_folder(MemberId member, bool tries, const Group& world);

  /// For the participant of that index. The first few renew the claim.
  void keep_folder(int index, Generation generation);
  void leave_folder(bool job_is_over);
  bool is_taken() const;
  bool is_kept_by_others(Generation generation, Duration patience);

  std::uint32_t last_run() const { return store_.last_run(); }

  /// Makes room for save() under the table's layout, so that not even the first pauses for long.
  void reserve(const Holder& holder);

  /// Copies this rank's share of the state, and writes it in the background. Throws StepAborted if
  /// it is damaged.
  void save(const Holder& holder, protocol::Position position);

  /// Writes every good block that the member holds, now. A failure is logged. If the program
  /// `may_write` its state meanwhile, that is copied first and the copy verified.
  void save_emergency(const Holder& holder, protocol::Position position, bool may_write = false);

  /// Whether any member has written its part of a last gasp, and whether the parts add up.
  bool begun(const protocol::View& view, protocol::Position position) const;
  bool publish(const protocol::View& view, protocol::Position position) const;

  std::uint64_t bytes_so_far(const protocol::View& view, protocol::Position position) const;

  /// Whether the best complete checkpoint is of that step.
  bool has_step(std::int64_t step) const;

  /// Says where the best complete checkpoint is, if there is one.
  std::optional<std::string> describe_best() const;

  /// A collective of the world. Fills the table's layout from the best checkpoint that every rank
  /// can read, and revokes those that a roll-back abandons. Returns it; nothing if there are
  /// no checkpoints and the job may start afresh. Throws Terminated if no whole one will do.
  std::optional<checkpoint::Id> load(const Holder& holder, const protocol::Reload& reload,
                                     const Group& world);

  /// Fills the table's layout from one checkpoint, by itself. Throws checkpoint::Damaged and
  /// std::system_error, and Terminated if it is of another model.
  void read(const Holder& holder, const checkpoint::Id& id) const;

 private:
  bool publish(const checkpoint::Id& id) const;
  std::optional<checkpoint::Id> best() const;
  std::vector<checkpoint::Id> candidates(const protocol::Reload& reload, const Group& world);

  const Options& options_;
  Hooks hooks_;
  checkpoint::Store store_;
  checkpoint::BackgroundWriter writer_;
  std::optional<checkpoint::Claim> claim_;
  bool keeps_claim_ = false;
};

}  // namespace regroup
