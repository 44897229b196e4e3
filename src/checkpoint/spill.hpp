#pragma once

#include <optional>

#include "src/checkpoint/memory_storage.hpp"
#include "src/checkpoint/store.hpp"

// When a job ends and its best checkpoint lies only in memory, whoever holds that memory writes it
// to disk. If the job's folder refuses it, it goes to an emergency folder, from which the next
// launch fetches it.
namespace regroup::checkpoint {

inline constexpr std::string_view emergency_folder_prefix = "regroup-checkpoints-";

/// The new folder in which a job saves if it has none. Members that have lost the coordinator
/// cannot agree on a name, so each derives it from `launch`, the time of the job's launch in
/// nanoseconds.
std::string emergency_folder_name(std::int64_t launch);

/// The emergency folder in `parent` of the launch that has held `folder` last, unless that is
/// `own_launch`. It exists only if `folder` has refused that launch's last checkpoint. One that a
/// job has since used as its own folder belongs to that job, and is not returned.
std::optional<Store> find_fallback(const Store& folder, const std::filesystem::path& parent,
                                   std::int64_t own_launch);

/// Copies the best complete checkpoint of `from`, unless `to` has one that is as good. Returns it
/// if it is now the best of `to`. Throws std::system_error.
std::optional<Id> copy_best(const Store& from, const Store& to, int keep);

/// Notes in `memory` the folder that it is to be written to, and a `fallback` in case that fails.
void set_spill_folder(MemoryStorage& memory, const std::filesystem::path& folder,
                      const std::filesystem::path& fallback = {});

/// Notes in `memory` that the job has committed steps, so that workers which start again must find
/// a checkpoint, and may not begin from nothing.
void mark_as_resuming(MemoryStorage& memory);
bool is_marked_as_resuming(Storage& memory);

struct Spilled {
  Id id;
  std::filesystem::path folder;  ///< The folder of checkpoints that it now lies in.
};

/// Copies the best checkpoint in `memory` to its spill folder, unless that has a better one. With
/// `has_other_holders`, it also copies the parts of better ones that other hosts may complete, and
/// waits up to `timeout` for them. Returns where the checkpoint lies, if it has copied one that is
/// now complete. A failure is logged.
std::optional<Spilled> spill(MemoryStorage& memory, int keep, bool has_other_holders,
                             Duration timeout);

}  // namespace regroup::checkpoint
