#include "recovery/state/restore.hpp"

#include <algorithm>

#include "recovery/state/gathered_storage.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/files.hpp"
#include "src/checkpoint/names.hpp"
#include "src/checkpoint/spill.hpp"

namespace regroup {
namespace {

using checkpoint::MemoryStorage;
using Reason = Terminated::Reason;

/// One attempt to find and load a checkpoint. All ranks see the same candidates in the same order.
class Restorer {
 public:
  Restorer(const StateReader& reader, Checkpointer* disk, MemoryTier* memory,
           const protocol::Reload& reload, const Group& world)
      : reader_(reader), disk_(disk), memory_(memory), reload_(reload), world_(world) {}

  std::optional<Restored> run(std::int64_t resume_step) {
    list_memory();
    list_disk();
    std::erase_if(candidates_,
                  [&](const Restored& each) { return each.id.step > reload_.newest_step; });
    // Of two equal checkpoints, the one in memory comes first.
    std::ranges::stable_sort(candidates_, std::greater(), &Restored::id);
    const bool goes_back = resume_step != 0 && reload_.may_start_afresh && choose(resume_step);

    std::string damage;
    for (const Restored& candidate : candidates_) {
      if (const auto problem = first_problem(attempt(candidate), world_)) {
        damage = *problem;
        if (world_.rank() == 0)
          log::warning("passing over {}: {}", to_string(candidate.id), damage);
        continue;
      }
      accept(candidate, goes_back);
      return candidate;
    }
    const bool must_resume =
        gathered_ && !has_start_ && checkpoint::is_marked_as_resuming(*gathered_);
    if (!candidates_.empty() || !reload_.may_start_afresh || must_resume) give_up(damage);
    if (disk_ != nullptr && world_.rank() == 0) {
      log::info("{} has no checkpoint, so the job starts from nothing", folder());
    }
    return std::nullopt;
  }

 private:
  std::string folder() const { return quote(disk_->folder().string()); }

  checkpoint::Store disk_store() {
    return folders_ ? checkpoint::Store(disk_->folder(), *folders_) : disk_->store();
  }

  /// A snapshot that a fault has cut short is no damage, and is left out in silence. So is an
  /// earlier launch's snapshot of step 0, since the new workers have made that state themselves.
  void list_memory() {
    if (memory_ == nullptr) return;
    memory_->drain();
    world_.barrier();
    memory_->fetch();
    const checkpoint::Store store(
        MemoryStorage::root, gathered_.emplace(memory_->storage(), MemoryStorage::root, world_));
    const std::vector<checkpoint::Id> ids = store.list();
    if (ids.empty()) return;
    std::vector<std::uint8_t> are_complete;
    for (const checkpoint::Id& id : ids) are_complete.push_back(store.is_complete(id));
    gathered_->serve();
    world_.all_reduce(are_complete, ReduceOp::min);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (are_complete[i] == 0) continue;
      if (ids[i].step == 0 && ids[i].run != reader_.holder.view.run) {
        has_start_ = true;
      } else {
        candidates_.push_back({ids[i], true});
      }
    }
  }

  void list_disk() {
    if (disk_ == nullptr) return;
    disk_->settle(world_);
    if (disk_->is_per_host()) folders_.emplace(disk_->store().storage(), disk_->folder(), world_);
    for (const checkpoint::Id& id : folders_ ? disk_store().list() : disk_->list(world_)) {
      candidates_.push_back({id, false});
    }
  }

  /// Keeps only the checkpoints of `step`, and returns true. But a scheduler repeats a command
  /// line, so a job that has already gone back to that step keeps the work that it has done since.
  bool choose(std::int64_t step) {
    std::int32_t has_gone_back = disk_ != nullptr && disk_->store().went_back_to(step);
    world_.all_reduce({&has_gone_back, 1}, ReduceOp::max);
    if (has_gone_back != 0) {
      if (world_.rank() == 0) {
        log::info("the job has gone back to step {} before, and goes on from its best checkpoint",
                  step);
      }
      return false;
    }
    std::erase_if(candidates_, [&](const Restored& each) { return each.id.step != step; });
    if (!candidates_.empty()) return true;
    throw Terminated(Reason::mismatch,
                     fmt::format("--resume-step is {}, and {} has no checkpoint of that step", step,
                                 disk_ != nullptr ? folder() : "the job"));
  }

  /// Returns what is wrong with the checkpoint on this rank, if anything.
  std::string attempt(const Restored& candidate) {
    std::string problem;
    try {
      reader_.read(candidate.is_from_memory
                       ? checkpoint::Store(MemoryStorage::root, gathered_.value())
                       : disk_store(),
                   candidate.id);
    } catch (const checkpoint::LaterFormat& error) {
      throw Terminated(Reason::mismatch, error.what());
    } catch (const checkpoint::Damaged& error) {
      problem = error.what();
    } catch (const std::system_error& error) {
      throw Terminated(Reason::state_lost,
                       fmt::format("cannot read a checkpoint: {}", error.what()));
    }
    if (auto& used = candidate.is_from_memory ? gathered_ : folders_) used->serve();
    return problem;
  }

  /// Every launcher holds the revocation before any rank goes on.
  void accept(const Restored& loaded, bool goes_back) {
    const protocol::View& view = reader_.holder.view;
    const bool revokes = goes_back || !reload_.may_start_afresh;
    if (revokes && memory_ != nullptr) {
      const std::string name = checkpoint::revocation_name({loaded.id, view.run, view.generation});
      checkpoint::replace_file(memory_->storage(), memory_->store().root() / name, {});
    }
    std::string problem;
    if (revokes && disk_ != nullptr && (folders_ || world_.rank() == 0)) try {
        disk_->store().revoke(loaded.id, view.run, view.generation);
      } catch (const std::system_error& error) {
        // After a lost copy, a later checkpoint that is whole would do no harm.
        const bool distrusts = goes_back || reload_.newest_step != protocol::Reload().newest_step;
        if (distrusts) problem = error.what();
        log::warning("the checkpoints after step {} are not revoked: {}", loaded.id.step,
                     error.what());
      }
    if (const auto first = first_problem(problem, world_)) {
      throw Terminated(Reason::mismatch,
                       fmt::format("the job cannot go back to step {0}: {1}. Mend that, and resume "
                                   "with --resume-step {0}",
                                   loaded.id.step, *first));
    }
    if (world_.rank() == 0) {
      log::info("loaded {}", loaded.is_from_memory ? to_string(loaded.id) + " from memory"
                                                   : disk_->store().folder(loaded.id).string());
    }
  }

  [[noreturn]] void give_up(std::string damage) const {
    if (!damage.empty()) damage = fmt::format(" ({})", damage);
    const std::string place = disk_ != nullptr ? folder() : "the job's memory";
    throw Terminated(
        Reason::state_lost,
        reload_.may_start_afresh && disk_ != nullptr && !candidates_.empty()
            ? fmt::format("no checkpoint in {} is whole{}; move them away to train from scratch",
                          place, damage)
            : fmt::format("{}, and {} has no whole checkpoint to go back to{}",
                          reload_.may_start_afresh ? "the workers have started again" : reload_.why,
                          place, damage));
  }

  const StateReader& reader_;
  Checkpointer* const disk_;
  MemoryTier* const memory_;
  const protocol::Reload& reload_;
  const Group& world_;
  std::optional<GatheredStorage> gathered_;  // The memory of all ranks.
  std::optional<GatheredStorage> folders_;   // Their folders, if those are not shared.
  std::vector<Restored> candidates_;
  bool has_start_ = false;  // There is a complete snapshot of step 0.
};

}  // namespace

std::optional<Restored> restore(const StateReader& reader, Checkpointer* disk, MemoryTier* memory,
                                const protocol::Reload& reload, std::int64_t resume_step,
                                const Group& world) {
  return Restorer(reader, disk, memory, reload, world).run(resume_step);
}

}  // namespace regroup
