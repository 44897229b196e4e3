#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "src/checkpoint/part.hpp"

// The names of the files in a checkpoint folder. They are made from numbers alone, never from a
// user's text. A file counts as Regroup's only if its name is spelled exactly as these functions
// would spell it.

namespace regroup::checkpoint {

inline constexpr std::string_view tracker_name = "latest_checkpointed_iteration.txt";
inline constexpr std::string_view summary_name = "manifest.json";

/// A part is two files, the shard and the manifest. Their names are the part's name with these
/// suffixes.
inline constexpr std::string_view shard_suffix = ".safetensors";
inline constexpr std::string_view manifest_suffix = ".json";

/// As in "step-00000040.run-1.gen-0". A suffix such as ".stage-3" follows unless the stage is 0.
std::string folder_name(const Id& id);
std::optional<Id> parse_folder_name(std::string_view name);

/// "member-3.0591237340". `layout` tells apart the parts that one member writes for one checkpoint.
std::string part_name(MemberId writer, std::uint32_t layout);
bool is_part_name(std::string_view name);

/// The name of a part, if `file` is that name followed by `suffix`.
std::optional<std::string> part_of(std::string_view file, std::string_view suffix);

/// Records that the job rolled back to `target` in (`run`, `generation`). The record is the name of
/// an empty file, so that it cannot be torn and needs no room on a full disk.
struct Revocation {
  Id target;
  std::uint32_t run = 0;
  Generation generation = 0;

  bool revokes(const Id& id) const noexcept { return target < id && id < Id{run, generation, 0}; }
  auto operator<=>(const Revocation&) const = default;
};

/// "run-1.gen-3.went-back-to.step-00000040.run-1.gen-0"
std::string revocation_name(const Revocation& revocation);
std::optional<Revocation> parse_revocation_name(std::string_view name);

/// A fresh random name, for a file that is being written.
std::string temporary_name();
bool is_temporary_name(std::string_view name);

/// Whether Regroup could have put a file of this name in one checkpoint's folder.
bool is_checkpoint_file(std::string_view name);

}  // namespace regroup::checkpoint
