#pragma once

#include <filesystem>
#include <string>

#include "regroup/options.hpp"

namespace regroup {

/// A folder in the system's temporary one that only this user can enter. Throws std::runtime_error.
std::filesystem::path private_temporary_folder();

/// The key of jobs that are given none, so that no other user of the machine can join or stop them.
/// It is made on first use, in ~/.local/state/regroup or else in the private temporary folder.
/// Throws std::runtime_error if neither can hold it.
std::string user_key();

/// Whether the job has a checkpoint folder, and meets at an address that needs a key.
bool needs_folder_key(const Options& options);

/// The key of the jobs that keep their checkpoints in that folder, made on first use. Throws
/// UsageError unless it is this user's, and closed to all others.
std::string folder_key(const std::filesystem::path& checkpoint_dir);

}  // namespace regroup
