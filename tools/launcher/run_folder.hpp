#pragma once

#include <filesystem>
#include <string>

#include "src/base/posix.hpp"

namespace regroup::tools {

/// How to reach a running job.
struct Contact {
  std::string coordinator;  ///< Empty until a coordinator has been elected.
  std::string job_key;
};

/// Keeps the file "contact" in a run folder, by which commands such as `regroup ctl` find the job.
/// Only the job's user can read the file, and a lock on it keeps other jobs out. The destructor
/// removes it. One thread.
class RunFolder {
 public:
  /// Throws UsageError if the folder cannot be written to, or another job is using it.
  RunFolder(const std::filesystem::path& folder, const Contact& contact);
  ~RunFolder();

  /// Replaces the file's contents. Throws std::system_error.
  void write(const Contact& contact);

  /// False once the job's launcher has exited by itself.
  static bool has_contact(const std::filesystem::path& folder);

  /// Throws UsageError if no job is running there.
  static Contact read(const std::filesystem::path& folder);

 private:
  std::filesystem::path file_;
  Fd lock_;
};

}  // namespace regroup::tools
