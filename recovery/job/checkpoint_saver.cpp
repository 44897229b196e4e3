#include "recovery/job/checkpoint_saver.hpp"

#include <algorithm>
#include <array>

#include "src/base/check.hpp"
#include "src/base/foreign_launchers.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/spill.hpp"

namespace regroup {

using checkpoint::emergency_folder_name;

namespace {

struct EarlierSave {
  std::filesystem::path folder;
  std::int64_t step = 0;
};

/// The best checkpoint in the newest emergency folder of `parent` that has one.
std::optional<EarlierSave> newest_emergency_save(const std::filesystem::path& parent) try {
  std::vector<std::string> names = checkpoint::Storage::posix().list(parent);
  std::ranges::reverse(names);
  for (const std::string& name : names) {
    if (!name.starts_with(checkpoint::emergency_folder_prefix)) continue;
    const checkpoint::Store store(parent / name);
    for (const checkpoint::Id& id : store.list()) {
      if (store.is_finalized(id)) return EarlierSave{store.root(), id.step};
    }
  }
  return std::nullopt;
} catch (const std::system_error& error) {
  log::debug("cannot look for earlier checkpoints: {}", error.what());
  return std::nullopt;
}

}  // namespace

CheckpointSaver::CheckpointSaver(MemberRuntime& runtime, MemberSession& session,
                                 ProgramDeclarations& declarations)
    : runtime_(runtime), session_(session), declarations_(declarations) {
  std::error_code removed;  // The working directory may no longer exist.
  working_folder_ = std::filesystem::current_path(removed);
  snapshots_.set_veto([this] { return weights_.are_spoiled(); });
  if (!runtime.options.checkpoint_dir.empty()) open(runtime.options.checkpoint_dir);
}

Checkpointer::Hooks CheckpointSaver::hooks() {
  Failpoints& failpoints = runtime_.failpoints;
  return {[&](std::int64_t step) { failpoints.hit_while_writing(Point::checkpoint, step); },
          [&] { failpoints.hit(Point::gasp); },
          [this] { session_.request_stop("another job has taken the checkpoint folder"); }};
}

void CheckpointSaver::open(const std::filesystem::path& folder) {
  checkpointer_.emplace(runtime_.options, folder, hooks(), runtime_.folder_copies_group);
}

std::filesystem::path CheckpointSaver::emergency_folder() const {
  return working_folder_ / emergency_folder_name(session_.launch());
}

Checkpointer* CheckpointSaver::emergency_checkpointer() {
  if (checkpointer_ && (is_in_emergency_folder_ || !checkpointer_->is_taken())) {
    return checkpointer();
  }
  return move_to_emergency_folder();
}

Checkpointer* CheckpointSaver::move_to_emergency_folder() {
  try {
    open(emergency_folder());
    is_in_emergency_folder_ = true;
    note_joined();
    return checkpointer();
  } catch (const std::exception& error) {
    log::error("{}", error.what());
    return nullptr;
  }
}

bool CheckpointSaver::save_emergency(const protocol::View& view, protocol::Position position,
                                     bool may_write) {
  Checkpointer* own = emergency_checkpointer();
  if (own == nullptr) return false;
  return own->save_emergency(holder(view), position, may_write) ||
         (!is_in_emergency_folder_ && save_and_move(view, position, may_write, false));
}

void CheckpointSaver::follow_peers(const protocol::View& view, protocol::Position position) {
  std::error_code unreadable;
  if (is_in_emergency_folder_ || !exists(emergency_folder(), unreadable)) return;
  save_and_move(view, position, runtime_.state_lock.is_in_program(), true);
}

/// A member that cannot write there either stays with the job's folder and its older checkpoints.
bool CheckpointSaver::save_and_move(const protocol::View& view, protocol::Position position,
                                    bool may_write, bool only_if_begun) try {
  Checkpointer other(runtime_.options, emergency_folder(), hooks(), runtime_.folder_copies_group);
  if (only_if_begun && !other.begun(view, position)) return false;
  return other.save_emergency(holder(view), position, may_write) &&
         move_to_emergency_folder() != nullptr;
} catch (const std::exception& error) {
  log::error("{}", error.what());
  return false;
}

std::uint32_t CheckpointSaver::last_run() {
  if (!checkpointer_) return snapshots_.last_run();
  const std::optional<checkpoint::Store> fallback = earlier_fallback();
  return std::max(
      {checkpointer_->last_run(), snapshots_.last_run(), fallback ? fallback->last_run() : 0});
}

std::optional<checkpoint::Store> CheckpointSaver::earlier_fallback() const {
  return checkpoint::find_fallback(checkpointer_.value().store(), working_folder_,
                                   session_.launch());
}

void CheckpointSaver::fetch_earlier_save(const Group& world) {
  const std::optional<checkpoint::Store> fallback =
      world.rank() == 0 ? earlier_fallback() : std::nullopt;
  std::string problem;
  if (fallback) {
    const std::string name = quote(fallback->root().string());
    // One rank copies the parts of all, which can take far longer than an operation may.
    const Registration phase = runtime_.long_phase("fetching a checkpoint", std::chrono::hours(6));
    try {
      const auto id = checkpoint::copy_best(*fallback, checkpointer_.value().store(),
                                            runtime_.options.checkpoint_keep);
      if (id)
        log::info("copied step {} from {}, where the last launch had to save", id->step, name);
    } catch (const std::system_error& error) {
      problem = fmt::format(
          "the last launch had to save in {0}, and the checkpoint folder cannot take a copy: {1}. "
          "Mend that, or give --checkpoint-dir {0}",
          name, error.what());
    }
  }
  end_on_any(problem, world);
}

void CheckpointSaver::note_joined() {
  snapshots_.spill_to(checkpointer_ ? checkpointer_->folder() : emergency_folder(),
                      emergency_folder());
}

/// Nothing says that the folder is this program's, so the job never resumes from it unasked.
void CheckpointSaver::recall_earlier_save() const {
  const std::string_view restarts = read_variable("SLURM_RESTART_COUNT");
  const bool is_requeued = !restarts.empty() && restarts != "0";
  if (!is_requeued && runtime_.rank != 0) return;
  const std::optional<EarlierSave> save = newest_emergency_save(working_folder_);
  if (!save) return;
  const std::string advice =
      fmt::format("an earlier launch has saved step {}; to resume, give --checkpoint-dir {}",
                  save->step, quote(save->folder.filename().string()));
  require(!is_requeued,
          "Slurm has requeued this job, which would train from the start again, but {}. Any other "
          "--checkpoint-dir starts anew",
          advice);
  log::warning("this job trains from the start, but {}", advice);
}

void CheckpointSaver::interrupt() {
  snapshots_.interrupt();
  if (checkpointer_) checkpointer_->interrupt();
}

bool CheckpointSaver::may_wait_for_peers() {
  return (snapshots_.tier() != nullptr && snapshots_.tier()->is_writing()) ||
         (checkpointer_ && checkpointer_->is_copying());
}

bool CheckpointSaver::agree_on_saving(bool is_wanted, bool is_possible) {
  if (!checkpointer_) return false;
  std::array<std::int32_t, 3> flags{is_wanted, !is_possible, checkpointer_->is_per_host()};
  runtime_.state_group.all_reduce(flags, ReduceOp::max);
  if (flags[2] != 0) checkpointer_->note_per_host();
  return flags[0] != 0 && flags[1] == 0;
}

bool CheckpointSaver::refuses_weights(bool is_collective) {
  const bool is_spoiled = is_collective ? weights_.are_spoiled() : weights_.holds_spoiled();
  const bool is_news = is_spoiled && !has_refused();
  refused_step_ = is_spoiled ? runtime_.step() : -1;
  if (is_news && (!is_collective || runtime_.rank == 0)) {
    log::warning("step {} is not saved: an update has made weights non-finite", runtime_.step());
  }
  return is_spoiled;
}

void CheckpointSaver::save(const protocol::View& view, bool is_collective) {
  if (refuses_weights(is_collective)) return;
  checkpointer_.value().save(holder(view), runtime_.machine.position(),
                             is_collective ? &runtime_.state_group : nullptr);
  runtime_.checkpoint_step = saved_step_ = runtime_.step();
}

/// A roll-back cannot return into an earlier call of the program's, so a run begins with a
/// checkpoint of its own. A run that is shorter than the checkpoint interval gets none, so this at
/// most doubles the number of checkpoints.
void CheckpointSaver::save_at_opening() {
  const bool is_run = runtime_.machine.activity() == protocol::Activity::stepping;
  const bool is_long = is_run && last_step_ - runtime_.step() >= every_;
  // Ranks whose calls differ must all come to the vote that shows it.
  if (is_periodic() && reduce_flag(runtime_.state_group, is_long, ReduceOp::min)) {
    save(session_.view());
  }
}

/// Any run may be the last, and the program may then overwrite or destroy its weights. To keep a
/// series of short runs cheap, this saves once a minute at most. ExitHandler saves a last step that
/// is left unsaved.
void CheckpointSaver::save_at_closing() {
  snapshots_.finish();
  if (!checkpointer_ || runtime_.step() == 0) return;
  const auto now = std::chrono::steady_clock::now();
  const bool is_recent = closing_saved_at_ && now < *closing_saved_at_ + std::chrono::minutes(1);
  const bool is_wanted = saved_step_ != runtime_.step() && !is_recent;
  if (!reduce_flag(runtime_.state_group, is_wanted, ReduceOp::max)) return;
  save(session_.view());
  closing_saved_at_ = now;
}

}  // namespace regroup
