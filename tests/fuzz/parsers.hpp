#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/errors.hpp"

namespace regroup::test {

struct Parser {
  std::string_view name;
  /// Any exception that escapes is a finding.
  void (*parse)(std::string_view input);
  /// Gives valid inputs, and prepares the files that `parse` needs.
  std::vector<std::string> (*samples)();
};

/// Of what people type and launchers set.
std::vector<Parser> text_parsers();
/// Of what lies in files and in etcd.
std::vector<Parser> stored_parsers();
/// Of what the kernel, programs' files and other processes of the machine say.
std::vector<Parser> system_parsers();

/// Runs `work`, which may refuse its input with a `Refusal`.
template <class Refusal = UsageError>
void may_refuse(const auto& work) {
  try {
    work();
  } catch (const Refusal&) {
    return;
  }
}

/// Removes the text up to the first `separator` from `rest`, and returns it.
inline std::string_view take(std::string_view& rest, char separator) {
  const std::string_view first = rest.substr(0, rest.find(separator));
  rest.remove_prefix(std::min(first.size() + 1, rest.size()));
  return first;
}

inline void write_file(const std::filesystem::path& path, std::string_view contents) {
  std::filesystem::create_directories(path.parent_path());
  std::filesystem::remove(path);  // Some file systems flush a file that is truncated.
  std::ofstream(path, std::ios::binary) << contents;
}

}  // namespace regroup::test
