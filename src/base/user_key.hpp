#pragma once

#include <filesystem>
#include <string>

namespace regroup {

/// A folder in the system's temporary one that only this user can enter. Throws std::runtime_error.
std::filesystem::path private_temporary_folder();

/// The key of jobs that are given none, so that no other user of the machine can join or stop them.
/// It is made on first use, in ~/.local/state/regroup or else in the private temporary folder.
/// Throws std::runtime_error if neither can hold it.
std::string user_key();

}  // namespace regroup
