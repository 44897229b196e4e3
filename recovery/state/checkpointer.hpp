#pragma once

#include <functional>
#include <optional>
#include <string>

#include "recovery/state/host_folders.hpp"
#include "regroup/group.hpp"
#include "regroup/options.hpp"
#include "src/checkpoint/background_writer.hpp"
#include "src/checkpoint/claim.hpp"

namespace regroup {

/// Saves a member's protected state to the job's checkpoint folder, and holds
/// the member's share in the job's claim on that folder. Use it from one thread at a time. Periodic
/// checkpoints are written by a BackgroundWriter's thread, and a Claim's thread renews the claim.
class Checkpointer {
 public:
  using Holder = StateHolder;

  /// The first two are failpoints.
  struct Hooks {
    /// Half way through a periodic checkpoint, on the writer's thread.
    std::function<void(std::int64_t step)> writing;
    std::function<void()> emergency_writing;  ///< Half way through an emergency checkpoint.
    std::function<void()> losing_folder;      ///< Another job has taken the folder. On any thread.
  };

  /// Creates the folder. Throws UsageError if it cannot be written to. `copies` is for HostFolders.
  Checkpointer(const Options& options, const std::filesystem::path& folder, Hooks hooks,
               Group copies, checkpoint::Storage& storage = checkpoint::Storage::posix());

  ~Checkpointer() { drain(); }

  /// Waits for a write that is under way, unless it makes no progress for the grace period.
  void drain();

  const std::filesystem::path& folder() const noexcept { return store_.root(); }

  // Only one job at a time may use the folder. See checkpoint::Claim.

  /// Call it before the functions below. `job` is a number that all members of the job share.
  void join(std::int64_t job) { claim_.emplace(folder(), job, hooks_.losing_folder); }

  /// A collective of the world. Claims the folder, and throws Terminated if another job holds it.
  /// Also throws if some rank cannot write there. Finds out whether all ranks see the same folder.
  void take_folder(MemberId member, const Group& world);

  /// Whether the folder's path leads to different folders on different ranks. A member that joins
  /// without take_folder() is told so.
  bool is_per_host() const noexcept { return host_folders_.has_value(); }
  void note_per_host();
  /// For folders on each host: the coordinator knows that the checkpoint at `position` is complete.
  void note_complete(const protocol::View& view, protocol::Position position) const;
  /// Call it once operations fail.
  void interrupt();
  bool is_copying() { return host_folders_ && !host_folders_->drain(Duration::zero()); }

  /// Starts or stops renewing the claim. Only the participants with the lowest indices renew it.
  void keep_folder(int index, Generation generation);
  /// Stops renewing the claim. If `job_is_over`, also frees the folder for the next job.
  void leave_folder(bool job_is_over);
  /// Whether another job holds the folder.
  bool is_taken() const;
  /// Stops renewing the claim, and waits up to `timeout` to see whether other members renew it in a
  /// later generation, which shows that the job has gone on without this member.
  bool is_kept_by_others(Generation generation, Duration timeout);

  std::uint32_t last_run() const { return store_.last_run(); }

  /// Prepares the staging memory that save() needs for the table's layout, so that even the first
  /// save() pauses training only briefly.
  void reserve(const Holder& holder);

  /// Copies this rank's share of the state, and writes the copy in the background. Throws
  /// StepAborted if the state is damaged. If `world` is given, all of its ranks are saving, and
  /// with folders on each host they copy each other's parts.
  void save(const Holder& holder, protocol::Position position, const Group* world);

  /// Writes every good block that the member holds, on the calling thread. A failure is logged. If
  /// the program `may_write` its state meanwhile, the state is copied first and the copy is
  /// verified. Returns whether it has written its part.
  bool save_emergency(const Holder& holder, protocol::Position position, bool may_write = false);

  /// Whether any member has finished its part of the checkpoint at `position`.
  bool begun(const protocol::View& view, protocol::Position position) const;
  /// Finalizes the checkpoint at `position` if its parts cover the state. Returns whether they do.
  bool finalize(const protocol::View& view, protocol::Position position) const;

  /// How much all members have written of the checkpoint at `position`. It shows their progress.
  std::uint64_t bytes_so_far(const protocol::View& view, protocol::Position position) const;

  /// Whether the best complete checkpoint is of that step.
  bool has_step(std::int64_t step) const;

  /// Says where the best complete checkpoint is, if there is one.
  std::optional<std::string> describe_best() const;

  /// A collective of the world. Gives the checkpoints that are not revoked, best first. Only rank 0
  /// lists the folder, so that all ranks try the same ones.
  std::vector<checkpoint::Id> list(const Group& world) const;
  /// A collective of the world, to call before list(). Waits for the writes that are under way.
  void settle(const Group& world);
  const checkpoint::Store& store() const noexcept { return store_; }

 private:
  bool drain(Duration timeout);
  bool finalize(const checkpoint::Id& id) const;
  std::optional<checkpoint::Id> best() const;

  const Options& options_;
  Hooks hooks_;
  checkpoint::Store store_;
  checkpoint::BackgroundWriter writer_;
  const Group copies_;
  std::optional<HostFolders> host_folders_;
  std::optional<checkpoint::Claim> claim_;
  bool renews_claim_ = false;
};

/// A collective of the world. Returns the `problem` of the lowest rank whose problem is not empty.
std::optional<std::string> first_problem(const std::string& problem, const Group& world);

/// A collective of the world. If any rank has a problem, throws Terminated on every rank.
void end_on_any(const std::string& problem, const Group& world);

}  // namespace regroup
