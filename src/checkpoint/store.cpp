#include "src/checkpoint/store.hpp"

#include <algorithm>
#include <fstream>
#include <optional>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/checkpoint/catalog.hpp"
#include "src/checkpoint/files.hpp"
#include "src/checkpoint/limits.hpp"
#include "src/checkpoint/manifest.hpp"
#include "src/checkpoint/writer.hpp"

namespace regroup::checkpoint {
namespace {

namespace fs = std::filesystem;

/// A folder with no file of ours is no checkpoint. Pruning leaves one around other people's files.
std::vector<Id> find_checkpoints(const fs::path& root, bool revoked) {
  const Catalog catalog(root);
  std::vector<Id> ids;
  for (const Id& id : catalog.folders) {
    if (catalog.is_revoked(id) != revoked) continue;
    if (std::ranges::any_of(list_folder(root / folder_name(id)), is_checkpoint_file)) {
      ids.push_back(id);
    }
  }
  return ids;
}

std::optional<std::int64_t> best_published_step(const fs::path& root) {
  const Catalog catalog(root);
  for (const Id& id : catalog.folders) {
    if (!catalog.is_revoked(id) && fs::exists(root / folder_name(id) / summary_name))
      return id.step;
  }
  return std::nullopt;
}

constexpr const char* tracker_mark = ".regroup/tracker";

/// Megatron keeps a file of the same name. Ours names a step that is saved here, or one that has
/// been removed since we left a mark.
bool has_foreign_tracker(const fs::path& root) {
  if (!fs::exists(root / tracker_name)) return false;
  const auto is_megatrons = [](const std::string& name) {
    return name.starts_with("iter_") || name == "release";
  };
  if (std::ranges::any_of(list_folder(root), is_megatrons)) return true;
  std::string text;
  std::getline(std::ifstream(root / tracker_name), text, '\0');
  const auto is_named = [&](const Id& id) { return text == fmt::format("{}\n", id.step); };
  return !text.empty() && !(text.ends_with('\n') && fs::exists(root / tracker_mark)) &&
         std::ranges::none_of(Catalog(root).folders, is_named);
}

/// With no lock, our rename may overwrite a later publisher's. Whoever renames last therefore looks
/// again, and leaves the right step. The bound is harmless, since the tracker is only a hint.
void update_tracker(const fs::path& root) {
  if (has_foreign_tracker(root)) return;
  make_folder((root / tracker_mark).parent_path());
  std::ofstream(root / tracker_mark).close();
  std::optional<std::int64_t> step = best_published_step(root);
  for (int round = 0; round < 16; ++round) {
    if (step) {
      replace_file(root / tracker_name, fmt::format("{}\n", *step));
    } else {
      remove_file(root / tracker_name);
    }
    if (const auto written = std::exchange(step, best_published_step(root)); written == step)
      return;
  }
}

/// False if the checkpoint is not complete, or was pruned meanwhile.
bool write_summary(const fs::path& folder) {
  try {
    const Reader reader(folder);
    if (!fs::exists(folder / summary_name)) {
      replace_file(folder / summary_name,
                   encode(Summary{reader.id(), reader.mesh(), reader.parts()}));
    }
    return true;
  } catch (const Damaged&) {
    return false;
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::no_such_file_or_directory) throw;
    return false;
  }
}

}  // namespace

Store::Store(fs::path root) : root_(std::move(root)) {
  require(!root_.empty(), "the checkpoint folder has no name");
  root_ = fs::absolute(root_);  // The program may change its working folder later.
}

fs::path Store::folder(const Id& id) const { return root_ / folder_name(id); }

std::vector<Id> Store::list() const { return find_checkpoints(root_, false); }

std::vector<Id> Store::revoked() const { return find_checkpoints(root_, true); }

std::uint32_t Store::last_run() const {
  const Catalog catalog(root_);
  std::uint32_t last = catalog.folders.empty() ? 0 : catalog.folders.front().run;
  for (const Revocation& each : catalog.revocations) {
    last = std::max({last, each.run, each.target.run});
  }
  return last;
}

void Store::write(const Part& part, const std::function<void()>& midway) const {
  write_part(folder(part.id), part, midway);
}

bool Store::begun(const Id& id) const {
  return std::ranges::any_of(list_folder(folder(id)), [](const std::string& file) {
    return part_of(file, manifest_suffix).has_value();
  });
}

std::uint64_t Store::bytes_so_far(const Id& id) const {
  std::uint64_t total = 0;
  for (const std::string& file : list_folder(folder(id))) {
    std::error_code gone;
    if (const auto bytes = fs::file_size(folder(id) / file, gone); !gone) total += bytes;
  }
  return total;
}

bool Store::is_one_checkpoint() const {
  return std::ranges::any_of(list_folder(root_), [](const std::string& file) {
    return part_of(file, manifest_suffix).has_value();
  });
}

bool Store::publish(const Id& id, int keep) const {
  require(keep >= 1, "at least one checkpoint must be kept, not {}", keep);
  if (Catalog(root_).is_revoked(id) || !write_summary(folder(id))) return false;
  update_tracker(root_);
  prune(root_, keep);
  return true;
}

void Store::revoke(const Id& target, std::uint32_t run, Generation generation) const {
  require(target.step >= 0 && target.run <= run && run <= max_run, "run {} cannot go back to {}",
          run, to_string(target));
  make_folder(root_);
  replace_file(root_ / revocation_name({target, run, generation}), {});
  try {
    update_tracker(root_);
  } catch (const std::system_error& error) {
    // A full disk must not stop a roll-back over a hint.
    log::warning("{}", error.what());
  }
}

}  // namespace regroup::checkpoint
