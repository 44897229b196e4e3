#pragma once

#include <filesystem>
#include <string>

#include "regroup/options.hpp"

namespace regroup {

/// A folder in the system's temporary folder that only this user can enter. Throws
/// std::runtime_error.
std::filesystem::path private_temporary_folder();

/// The default key for this user's jobs, which keeps other users of the machine from joining or
/// stopping them. It is created on first use, in ~/.local/state/regroup or else in the private
/// temporary folder. Throws std::runtime_error if neither can hold it.
std::string user_key();

/// Whether a job with no key should use folder_key(): it has a checkpoint folder, and its address
/// is not loopback.
bool needs_folder_key(const Options& options);

/// The default key for jobs that keep their checkpoints in that folder, created on first use. Every
/// node can read it from there. Throws UsageError unless the key's file belongs to this user and is
/// closed to all others.
std::string folder_key(const std::filesystem::path& checkpoint_dir);

}  // namespace regroup
