#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "checkpoint/background_writer.hpp"
#include "regroup/group.hpp"
#include "regroup/options.hpp"
#include "repair/state_table.hpp"

namespace regroup {

/// Carries a member's state to and from the job's checkpoint folder. Use it from the job's thread.
class Archive {
 public:
  /// The member on whose behalf it acts.
  struct Holder {
    StateTable& table;
    const protocol::View& view;
    MemberId member;
    protocol::Place place;
  };

  struct Hooks {
    std::function<void(std::int64_t step)> writing;  ///< Half way through, in the background.
    std::function<void()> gasping;                   ///< Half way through.
    std::function<void()> loading;
  };

  /// Creates the folder. Throws UsageError if it cannot be written to.
  Archive(const Options& options, Hooks hooks);

  /// Gives a write that is under way the grace period to land.
  ~Archive();

  std::uint32_t last_run() const { return store_.last_run(); }

  /// Makes room for save() under the table's layout, so that not even the first pauses for long.
  void reserve(const Holder& holder);

  /// Copies this rank's share of the state, and writes it in the background. Throws StepAborted if
  /// it is damaged.
  void save(const Holder& holder, protocol::Position position);

  /// Writes every good block that the member holds, now. A failure is logged.
  void gasp(const Holder& holder, protocol::Position position);

  /// Whether any member has written its part of a last gasp, and whether the parts add up.
  bool begun(const protocol::View& view, protocol::Position position) const;
  bool publish(const protocol::View& view, protocol::Position position) const;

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
  std::vector<checkpoint::Id> candidates(const protocol::Reload& reload, const Group& world);

  const Options& options_;
  Hooks hooks_;
  checkpoint::Store store_;
  checkpoint::BackgroundWriter writer_;
};

}  // namespace regroup
