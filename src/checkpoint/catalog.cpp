#include "src/checkpoint/catalog.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "src/checkpoint/store.hpp"

namespace regroup::checkpoint {
namespace {

namespace fs = std::filesystem;

/// A host cannot tell whether a writer on another host is alive, so a file's age decides. An hour
/// allows for a slow fsync, and for clocks that differ between hosts.
constexpr auto abandoned_after = std::chrono::hours(1);

bool is_abandoned(Storage& storage, const fs::path& path) {
  const auto status = storage.status(path);
  return status && status->written < std::chrono::system_clock::now() - abandoned_after;
}

/// Removes the temporary files of dead writers, and returns the names of the other files.
std::vector<std::string> sweep(Storage& storage, const fs::path& folder) {
  std::vector<std::string> files;
  for (std::string& file : storage.list(folder)) {
    if (is_temporary_name(file) && is_abandoned(storage, folder / file)) {
      storage.remove_file(folder / file);
    } else {
      files.push_back(std::move(file));
    }
  }
  return files;
}

/// A writer finishes a shard before it begins the manifest. So a shard that is not older than its
/// manifest may have been modified afterwards.
bool was_touched(Storage& storage, const fs::path& folder, const std::string& part) {
  const auto shard = storage.status(folder / (part + std::string(shard_suffix)));
  const auto manifest = storage.status(folder / (part + std::string(manifest_suffix)));
  return !shard || !manifest || shard->written >= manifest->written;
}

/// Whether the checkpoint can be loaded. Reading every kept checkpoint after each new one would
/// cost several times the writing, so the values are read only if a shard may have been modified.
bool is_sound(Storage& storage, const fs::path& folder) try {
  const Reader reader(folder, storage);
  const auto touched = [&](const std::string& part) { return was_touched(storage, folder, part); };
  if (std::ranges::any_of(reader.parts(), touched)) reader.verify();
  return true;
} catch (const Damaged&) {
  return false;
}

bool is_readable(Storage& storage, const fs::path& path) try {
  const auto file = storage.open(path);
  file->read_start(std::min<std::size_t>(file->size(), 4096));
  return true;
} catch (const Damaged&) {
  return false;
}

/// Whether the writers of an incomplete checkpoint gave up on it long ago. A checkpoint that was
/// finalized and then damaged is not a leftover, and stays for people to inspect.
bool is_leftover(Storage& storage, const fs::path& folder, const std::vector<std::string>& files) {
  return std::ranges::all_of(files, [&](const std::string& file) {
    if (!is_checkpoint_file(file)) return true;
    const fs::path path = folder / file;
    return file != summary_name && is_abandoned(storage, path) && is_readable(storage, path);
  });
}

}  // namespace

Catalog::Catalog(Storage& storage, const fs::path& root) {
  for (const std::string& name : storage.list(root)) {
    if (const auto id = parse_folder_name(name)) {
      if (storage.status(root / name).value_or(Storage::Status{}).is_folder) folders.push_back(*id);
    } else if (const auto revocation = parse_revocation_name(name)) {
      revocations.push_back(*revocation);
    }
  }
  std::ranges::sort(folders, std::greater());
}

bool Catalog::is_revoked(const Id& id) const {
  return std::ranges::any_of(revocations, [&](const Revocation& each) { return each.revokes(id); });
}

void prune(Storage& storage, const fs::path& root, int keep, bool is_partial) {
  sweep(storage, root);
  const Catalog catalog(storage, root);
  // While there is room for all checkpoints, a finalized one counts as sound without being read.
  const bool is_crowded = std::cmp_greater(catalog.folders.size(), keep);
  int kept = 0;
  Id best;
  for (const Id& id : catalog.folders) {
    const fs::path folder = root / folder_name(id);
    const auto is_finalized = [&] { return storage.exists(folder / summary_name); };
    const bool is_trusted = (is_partial || !is_crowded) && is_finalized();
    const bool is_surplus = kept == keep;
    const bool is_kept =
        !is_surplus && !catalog.is_revoked(id) && (is_trusted || is_sound(storage, folder));
    if (is_kept && ++kept == 1) best = id;

    // The target of a symbolic link belongs to whoever made the link.
    if (storage.status(folder).value_or(Storage::Status{}).is_link) continue;
    const std::vector<std::string> files = sweep(storage, folder);
    const bool is_being_written = std::ranges::any_of(files, is_temporary_name);
    if (is_kept || is_being_written) continue;
    if (!is_surplus && !(kept > 0 && is_leftover(storage, folder, files))) continue;
    // A later launch skipped this checkpoint, perhaps for a passing read error. It stays until that
    // launch has trained as far.
    const bool is_ahead = id.run < best.run && id.step > best.step;
    if (is_ahead && !catalog.is_revoked(id) && is_finalized()) continue;
    // A roll-back since the listing may have revoked the better checkpoints, and loaded this one.
    if (Catalog(storage, root).revocations != catalog.revocations) return;

    // The names are sorted, so each manifest is removed before the files that it describes.
    for (const std::string& file : files) {
      if (is_checkpoint_file(file)) storage.remove_file(folder / file);
    }
    storage.remove_empty_folder(folder);
  }
}

}  // namespace regroup::checkpoint
