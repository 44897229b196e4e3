#include "src/checkpoint/record_log.hpp"

#include <fmt/core.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <utility>

#include "src/base/posix.hpp"
#include "src/checkpoint/files.hpp"
#include "src/checkpoint/names.hpp"

namespace regroup::checkpoint {
namespace {

constexpr std::uint64_t records_kept = 8;

}  // namespace

RecordLog::RecordLog(const std::filesystem::path& root, std::string_view name)
    : folder_(folder_in(root)), prefix_(std::string(name) + '-') {}

std::filesystem::path RecordLog::path_of(std::uint64_t number) const {
  return folder_ / fmt::format("{}{:019}", prefix_, number);
}

/// The numbers of the records, in ascending order. Listing the folder also makes an NFS client
/// revalidate its cache of the folder.
std::vector<std::uint64_t> RecordLog::numbers() const {
  std::vector<std::uint64_t> all;
  for (const std::string& name : list_folder(folder_)) {
    if (!name.starts_with(prefix_)) continue;
    const std::uint64_t number = std::strtoull(name.c_str() + prefix_.size(), nullptr, 10);
    if (number != 0 && path_of(number).filename() == name) all.push_back(number);
  }
  return all;
}

RecordLog::Record RecordLog::latest() const {
  for (std::uint64_t missed = 0;;) {
    const std::vector<std::uint64_t> all = numbers();
    if (all.empty()) return {};
    Record record{all.back()};
    std::ifstream file(path_of(record.number));
    // A writer may have pruned the record since the listing, so list again, once for each number.
    if (!file && std::exchange(missed, record.number) != record.number) continue;
    if (!file) throw_errno("cannot read " + path_of(record.number).string());
    std::array<char, 4096> chunk{};
    while (record.text.size() < max_bytes && file.read(chunk.data(), chunk.size()).gcount() > 0) {
      record.text.append(chunk.data(), file.gcount());
    }
    return record;
  }
}

bool RecordLog::append(std::uint64_t last, std::string_view text) const {
  const std::uint64_t number = last + 1;
  const std::filesystem::path draft = folder_ / temporary_name();
  const std::filesystem::path path = path_of(number);
  std::ofstream file(draft);
  file << text;
  file.close();
  std::error_code error(file ? 0 : errno, std::generic_category());
  if (file) std::filesystem::create_hard_link(draft, path, error);
  // NFS may report a failure for a link that it has made. So the result comes from comparing the
  // two files, and not from the error.
  std::error_code unknown;
  const bool is_linked = std::filesystem::equivalent(draft, path, unknown);
  Storage::posix().remove_file(draft);
  if (!is_linked && error && error != std::errc::file_exists) {
    throw std::system_error(error, "cannot write " + path.string());
  }
  if (!is_linked) return false;

  // Removing an old record frees its number, so a writer that is far behind can link that number
  // again. Such a record is never the latest, so its append counts as failed.
  const std::vector<std::uint64_t> all = numbers();
  if (all.empty()) return false;
  for (const std::uint64_t old : all) {
    if (old + records_kept <= all.back()) Storage::posix().remove_file(path_of(old));
  }
  return number + records_kept > all.back();
}

}  // namespace regroup::checkpoint
