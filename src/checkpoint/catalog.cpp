#include "src/checkpoint/catalog.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "src/checkpoint/files.hpp"
#include "src/checkpoint/store.hpp"

namespace regroup::checkpoint {
namespace {

namespace fs = std::filesystem;

/// Nothing tells one host whether a writer on another lives, so age decides. This is long enough
/// for a slow fsync, and for clocks that differ.
constexpr auto abandoned_after = std::chrono::hours(1);

bool is_abandoned(const fs::path& path) {
  std::error_code gone;
  const auto written = fs::last_write_time(path, gone);
  return !gone && written < fs::file_time_type::clock::now() - abandoned_after;
}

/// Removes the temporary files of dead writers, and returns the names of the other files.
std::vector<std::string> sweep(const fs::path& folder) {
  std::vector<std::string> files;
  for (std::string& file : list_folder(folder)) {
    if (is_temporary_name(file) && is_abandoned(folder / file)) {
      remove_file(folder / file);
    } else {
      files.push_back(std::move(file));
    }
  }
  return files;
}

/// A shard is finished before its manifest is begun, so one that is no older was touched since.
bool was_touched(const fs::path& folder, const std::string& part) {
  std::error_code shard_error;
  std::error_code manifest_error;
  const auto shard = fs::last_write_time(folder / (part + std::string(shard_suffix)), shard_error);
  const auto manifest =
      fs::last_write_time(folder / (part + std::string(manifest_suffix)), manifest_error);
  return shard_error || manifest_error || shard >= manifest;
}

/// Reading every kept checkpoint after each new one would cost several times the writing, so values
/// are read only where there is a sign of change.
bool is_sound(const fs::path& folder) {
  try {
    const Reader reader(folder);
    const auto touched = [&](const std::string& part) { return was_touched(folder, part); };
    if (std::ranges::any_of(reader.parts(), touched)) reader.verify();
    return true;
  } catch (const Damaged&) {
    return false;
  }
}

bool is_readable(const fs::path& file) {
  try {
    const InputFile input(file);
    input.read_start(std::min<std::size_t>(input.size(), 4096));
    return true;
  } catch (const Damaged&) {
    return false;
  }
}

/// Whether its writers gave up on it. One that was once published is left for people to look at.
bool is_leftover(const fs::path& folder, const std::vector<std::string>& files) {
  return std::ranges::none_of(files, [&](const std::string& file) {
    return file == summary_name || (is_checkpoint_file(file) &&
                                    !(is_abandoned(folder / file) && is_readable(folder / file)));
  });
}

void remove_checkpoint(const fs::path& folder, const std::vector<std::string>& files) {
  // In sorted order each manifest goes before what it describes.
  for (const std::string& file : files) {
    if (is_checkpoint_file(file)) remove_file(folder / file);
  }
  remove_empty_folder(folder);
}

}  // namespace

Catalog::Catalog(const fs::path& root) {
  for (const std::string& name : list_folder(root)) {
    std::error_code gone;
    if (const auto id = parse_folder_name(name); id && fs::is_directory(root / name, gone)) {
      folders.push_back(*id);
    } else if (const auto revocation = parse_revocation_name(name)) {
      revocations.push_back(*revocation);
    }
  }
  std::ranges::sort(folders, std::greater());
}

bool Catalog::is_revoked(const Id& id) const {
  return std::ranges::any_of(revocations, [&](const Revocation& each) { return each.revokes(id); });
}

void prune(const fs::path& root, int keep) {
  sweep(root);
  const Catalog catalog(root);
  // Until one has to make way, a published checkpoint can be taken at its word.
  const bool is_crowded = std::cmp_greater(catalog.folders.size(), keep);
  int kept = 0;
  Id best;
  for (const Id& id : catalog.folders) {
    const fs::path folder = root / folder_name(id);
    const bool is_trusted = !is_crowded && fs::exists(folder / summary_name);
    const bool is_surplus = kept == keep;
    const bool is_kept = !is_surplus && !catalog.is_revoked(id) && (is_trusted || is_sound(folder));
    if (is_kept && ++kept == 1) best = id;

    if (fs::is_symlink(folder)) continue;  // What it leads to is someone else's.
    const std::vector<std::string> files = sweep(folder);
    const bool is_being_written = std::ranges::any_of(files, is_temporary_name);
    if (is_kept || is_being_written) continue;
    if (!is_surplus && !(kept > 0 && is_leftover(folder, files))) continue;
    // A launch has passed it over, perhaps for a moment's error, and is not yet as far again.
    const bool is_ahead = id.run < best.run && id.step > best.step;
    if (is_ahead && !catalog.is_revoked(id) && fs::exists(folder / summary_name)) continue;
    // A roll-back since the listing may have revoked the better ones, and gone back to this one.
    if (Catalog(root).revocations != catalog.revocations) return;
    remove_checkpoint(folder, files);
  }
}

}  // namespace regroup::checkpoint
