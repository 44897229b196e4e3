#include "src/checkpoint/spill.hpp"

#include <fmt/chrono.h>

#include <algorithm>
#include <thread>

#include "src/base/log.hpp"
#include "src/checkpoint/claim.hpp"
#include "src/checkpoint/files.hpp"
#include "src/checkpoint/names.hpp"

namespace regroup::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* spill_folder_file = "/memory/spill-folder";
constexpr const char* fallback_folder_file = "/memory/fallback-folder";
constexpr const char* resuming_file = "/memory/resuming";

/// Copies each part's shard before its manifest, as a writer does. Another holder of the same part
/// may be copying it too.
void copy_parts(const Store& from, const Store& to, const Id& id) {
  for (const std::string& file : from.storage().list(from.folder(id))) {
    const std::optional<std::string> part = part_of(file, manifest_suffix);
    if (!part || to.storage().exists(to.folder(id) / file)) continue;
    for (const std::string& name : {*part + std::string(shard_suffix), file}) {
      copy_file(from.storage(), from.folder(id) / name, to.storage(), to.folder(id) / name);
    }
  }
}

/// The checkpoints that are worth copying, best first.
std::vector<Id> choose(const Store& from, const Store& to, bool has_other_holders) {
  const std::vector<Id> saved = to.list();
  const auto best = std::ranges::find_if(saved, [&](const Id& id) {
    return (has_other_holders && to.is_finalized(id)) || to.is_complete(id);
  });
  std::vector<Id> chosen;
  for (const Id& id : from.list()) {
    if (id.step == 0 || (best != saved.end() && id <= *best)) break;
    const bool is_complete = from.is_complete(id);
    if (is_complete || has_other_holders) chosen.push_back(id);
    if (is_complete) break;
  }
  return chosen;
}

/// Like spill(), for the folder that `note_file` names. Throws if that cannot be written.
std::optional<Spilled> spill_to(const char* note_file, MemoryStorage& memory, int keep,
                                bool has_other_holders, Duration timeout) {
  if (!memory.exists(note_file)) return std::nullopt;
  const std::unique_ptr<InputFile> note = memory.open(note_file);
  const Store from(MemoryStorage::root, memory);
  const Store to(note->read_start(note->size()));
  const std::vector<Id> ids = choose(from, to, has_other_holders);
  for (const Id& id : ids) copy_parts(from, to, id);

  // A checkpoint that other holders are still copying is waited for as long as it grows.
  const auto now = [] { return std::chrono::steady_clock::now(); };
  for (const Id& id : ids) {
    auto deadline = now() + timeout;
    for (std::uint64_t bytes = 0;; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
      if (to.finalize(id, keep)) return Spilled{id, to.root()};
      const std::uint64_t before = std::exchange(bytes, to.bytes_so_far(id));
      if (bytes != before) deadline = now() + timeout;
      if (now() >= deadline) break;
    }
  }
  return std::nullopt;
}

}  // namespace

std::string emergency_folder_name(std::int64_t launch) {
  const std::int64_t milliseconds = launch / 1'000'000;
  return fmt::format("{}{:%Y%m%d-%H%M%S}-{:03}", emergency_folder_prefix,
                     fmt::gmtime(static_cast<std::time_t>(milliseconds / 1000)),
                     milliseconds % 1000);
}

std::optional<Store> find_fallback(const Store& folder, const fs::path& parent,
                                   std::int64_t own_launch) try {
  const std::int64_t launch = Claim::last_job(folder.root());
  if (launch <= 0 || launch == own_launch) return std::nullopt;
  const fs::path fallback = parent / emergency_folder_name(launch);
  if (!is_directory(fallback) || Claim::last_job(fallback) != 0) return std::nullopt;
  return Store(fallback);
} catch (const std::system_error& error) {
  log::debug("cannot look for an emergency folder: {}", error.what());
  return std::nullopt;
}

std::optional<Id> copy_best(const Store& from, const Store& to, int keep) {
  const std::vector<Id> ids = choose(from, to, false);
  if (ids.empty()) return std::nullopt;
  copy_parts(from, to, ids.front());
  return to.finalize(ids.front(), keep) ? std::optional(ids.front()) : std::nullopt;
}

void set_spill_folder(MemoryStorage& memory, const fs::path& folder, const fs::path& fallback) {
  replace_file(memory, spill_folder_file, folder.native());
  if (!fallback.empty()) replace_file(memory, fallback_folder_file, fallback.native());
}

void mark_as_resuming(MemoryStorage& memory) { replace_file(memory, resuming_file, {}); }

bool is_marked_as_resuming(Storage& memory) { return memory.exists(resuming_file); }

std::optional<Spilled> spill(MemoryStorage& memory, int keep, bool has_other_holders,
                             Duration timeout) {
  for (const char* note_file : {spill_folder_file, fallback_folder_file}) {
    try {
      return spill_to(note_file, memory, keep, has_other_holders, timeout);
    } catch (const std::exception& error) {
      log::error("cannot write the checkpoint in memory to disk: {}", error.what());
    }
  }
  return std::nullopt;
}

}  // namespace regroup::checkpoint
