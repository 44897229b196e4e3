#pragma once

#include <filesystem>
#include <string>

#include "src/base/posix.hpp"

namespace regroup::tools {

/// How to reach a running job.
struct Contact {
  std::string coordinator;  ///< Empty until one has been elected.
  std::string job_key;
};

/// Keeps a job's contact in its run folder, readable by its user alone, while it lives.
class RunFolder {
 public:
  /// Throws UsageError if the folder cannot be written to, or another job is using it.
  RunFolder(const std::filesystem::path& folder, const Contact& contact);
  ~RunFolder();

  /// Throws std::system_error.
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
