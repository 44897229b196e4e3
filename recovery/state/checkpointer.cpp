#include "recovery/state/checkpointer.hpp"

#include <array>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/files.hpp"
#include "src/checkpoint/record_log.hpp"

namespace regroup {
namespace {

using namespace protocol;
using Reason = Terminated::Reason;

/// A member that renews the claim reads the folder several times a second, so only a few do.
constexpr int max_claim_renewers = 8;

}  // namespace

void end_on_any(const std::string& problem, const Group& world) {
  if (const auto first = first_problem(problem, world)) throw Terminated(Reason::mismatch, *first);
}

std::optional<std::string> first_problem(const std::string& problem, const Group& world) {
  Rank first = problem.empty() ? world.size() : world.rank();
  world.all_reduce({&first, 1}, ReduceOp::min);
  if (first == world.size()) return std::nullopt;
  return world.broadcast_bytes(problem, first);
}

Checkpointer::Checkpointer(const Options& options, const std::filesystem::path& folder, Hooks hooks,
                           Group copies, checkpoint::Storage& storage)
    : options_(options),
      hooks_(std::move(hooks)),
      store_(folder, storage),
      writer_(store_, options.checkpoint_keep,
              [writing = hooks_.writing](const checkpoint::Id& id) { writing(id.step); }),
      copies_(std::move(copies)) {
  const std::error_code error = storage.prepare_root(folder);
  // A disk that fails under a running job must not keep its newcomers out. At the job's start,
  // take_folder() finds that the folder cannot be written.
  require(!error || storage.status(checkpoint::RecordLog::folder_in(folder)).has_value(),
          "cannot keep checkpoints in {}: {}", quote(folder.string()), error.message());
  require(!store_.is_one_checkpoint(),
          "{} is one checkpoint, and no folder of checkpoints. To resume from it, name the folder "
          "that it lies in; if that has later ones, copy it into a new folder first",
          quote(folder.string()));
}

void Checkpointer::take_folder(MemberId member, const Group& world) {
  checkpoint::Claim& claim = claim_.value();
  const std::string name = quote(folder().string());
  const auto acquire = [&]() -> std::string {
    try {
      const std::optional<std::string> holder = claim.acquire();
      if (!holder) return "";
      return fmt::format("another job is using the checkpoint folder {}: {}", name, *holder);
    } catch (const std::system_error& error) {
      // The file system has no hard links, or is full. The job can go on without a claim. If the
      // folder cannot be written at all, the test below finds that out.
      log::warning("nothing keeps a second job out of {}: {}", name, error.what());
      return "";
    }
  };
  std::string problem = world.rank() == 0 ? acquire() : "";

  // Each rank writes a probe file, and then looks for the next rank's.
  checkpoint::Storage& storage = store_.storage();
  try {
    checkpoint::make_folder(storage, claim.probe(member).parent_path());
    checkpoint::PendingFile(storage, claim.probe(member)).rename();
  } catch (const std::system_error& error) {
    if (problem.empty()) {
      problem = fmt::format("rank {} cannot write files in the checkpoint folder: {}", world.rank(),
                            error.what());
    }
  }
  std::vector<std::int64_t> members(world.size());
  world.all_gather(std::array{static_cast<std::int64_t>(member)}, members);
  const Rank next = (world.rank() + 1) % world.size();
  const auto sees_next = storage.status(claim.probe(static_cast<MemberId>(members[next])));
  world.barrier();
  checkpoint::discard_file(storage, claim.probe(member));
  end_on_any(problem, world);
  std::int32_t is_shared = sees_next && !is_per_host();
  world.all_reduce({&is_shared, 1}, ReduceOp::min);
  if (is_shared != 0) return;
  if (world.rank() == 0 && !is_per_host()) {
    log::warning(
        "the checkpoint folder {} is not shared, so each part is kept on two hosts. A later launch "
        "needs these hosts, or all but one of them",
        name);
  }
  note_per_host();
}

void Checkpointer::note_per_host() {
  if (host_folders_) return;
  host_folders_.emplace(store_, options_.checkpoint_keep, copies_,
                        [writing = hooks_.writing](const checkpoint::Id& id) { writing(id.step); });
}

void Checkpointer::note_complete(const View& view, Position position) const {
  if (!is_per_host() || !begun(view, position)) return;
  finalize_own_folder(store_, id_of(view, position), split_of(view.shape),
                      options_.checkpoint_keep);
}

void Checkpointer::interrupt() {
  if (host_folders_) host_folders_->interrupt();
}

void Checkpointer::keep_folder(int index, Generation generation) {
  renews_claim_ = claim_ && index < max_claim_renewers;
  if (claim_) claim_->keep(renews_claim_ ? std::optional(index) : std::nullopt, generation);
}

void Checkpointer::leave_folder(bool job_is_over) {
  if (!claim_ || !std::exchange(renews_claim_, false)) return;
  job_is_over ? claim_->release() : claim_->keep(std::nullopt, 0);
}

bool Checkpointer::is_taken() const try {
  // Only rank 0 claims a folder of its own host, so another may still have a dead job's claim.
  return claim_ && !is_per_host() && claim_->is_lost();
} catch (const std::system_error&) {
  return false;
}

bool Checkpointer::is_kept_by_others(Generation generation, Duration timeout) try {
  leave_folder(false);
  return claim_ && claim_->is_kept_after(generation, timeout);
} catch (const std::system_error&) {
  return false;
}

void Checkpointer::drain() {
  std::uint64_t bytes = checkpoint::bytes_written();
  while (!drain(options_.grace_period)) {
    if (const auto before = std::exchange(bytes, checkpoint::bytes_written()); bytes == before)
      return;
  }
}

bool Checkpointer::drain(Duration timeout) {
  return writer_.drain(timeout) && (!host_folders_ || host_folders_->drain(timeout));
}

void Checkpointer::save(const Holder& holder, Position position, const Group* world) {
  if (host_folders_ && world != nullptr) {
    return host_folders_->save(holder, position, options_.op_timeout / 2, *world);
  }
  submit_share(writer_, holder, position, options_.op_timeout / 2);
}

void Checkpointer::reserve(const Holder& holder) {
  if (options_.checkpoint_every != 0 && !is_per_host()) writer_.reserve(outline_share(holder));
}

bool Checkpointer::save_emergency(const Holder& holder, Position position, bool may_write) {
  Staging staging;
  const checkpoint::Part part = all_held(holder, position, may_write, staging);
  try {
    store_.write(part, hooks_.emergency_writing);
    return true;
  } catch (const std::system_error& error) {
    log::error("cannot save step {}: {}", position.step, error.what());
    return false;
  }
}

bool Checkpointer::begun(const View& view, Position position) const {
  return store_.begun(id_of(view, position));
}

bool Checkpointer::finalize(const View& view, Position position) const {
  return finalize(id_of(view, position));
}

bool Checkpointer::finalize(const checkpoint::Id& id) const {
  try {
    if (is_per_host() && store_.is_finalized(id)) return true;
    return store_.finalize(id, options_.checkpoint_keep);
  } catch (const std::system_error& error) {
    log::warning("cannot finalize {}: {}", to_string(id), error.what());
  }
  // Finalizing is optional: the checkpoint can be loaded if its parts are complete.
  return store_.is_complete(id);
}

std::uint64_t Checkpointer::bytes_so_far(const View& view, Position position) const try {
  return store_.bytes_so_far(id_of(view, position));
} catch (const std::system_error&) {
  return 0;
}

std::optional<checkpoint::Id> Checkpointer::best() const try {
  for (const checkpoint::Id& id : store_.list()) {
    if (finalize(id)) return id;
  }
  return std::nullopt;
} catch (const std::system_error& error) {
  log::warning("{}", error.what());
  return std::nullopt;
}

bool Checkpointer::has_step(std::int64_t step) const {
  const std::optional<checkpoint::Id> id = best();
  return id && id->step == step;
}

std::optional<std::string> Checkpointer::describe_best() const {
  const std::optional<checkpoint::Id> id = best();
  if (!id) return std::nullopt;
  return fmt::format("step {} is saved in {}", id->step, store_.folder(*id).string());
}

void Checkpointer::settle(const Group& world) {
  drain(options_.op_timeout / 2);
  world.barrier();
}

std::vector<checkpoint::Id> Checkpointer::list(const Group& world) const {
  std::vector<checkpoint::Id> ids;
  if (world.rank() == 0) ids = store_.list();
  auto count = static_cast<std::int64_t>(ids.size());
  world.broadcast({&count, 1}, 0);
  ids.resize(count);
  static_assert(std::has_unique_object_representations_v<checkpoint::Id>);
  world.broadcast(std::as_writable_bytes(std::span(ids)), 0);
  return ids;
}

}  // namespace regroup
