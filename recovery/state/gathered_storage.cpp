#include "recovery/state/gathered_storage.hpp"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "src/checkpoint/limits.hpp"
#include "src/checkpoint/memory_storage.hpp"
#include "src/checkpoint/names.hpp"

namespace regroup {
namespace {

/// The most that one round fetches. Reads are of 1 MiB at most, and mostly follow each other.
constexpr std::uint64_t window_bytes = 4 << 20;

}  // namespace

class GatheredStorage::RemoteFile final : public checkpoint::InputFile {
 public:
  RemoteFile(GatheredStorage& storage, const Path& path, const File& file)
      : InputFile(path), storage_(storage), file_(file) {}

  std::uint64_t size() const noexcept override { return file_.bytes; }

  void read(std::uint64_t position, std::span<std::byte> into) const override {
    if (position > size() || into.size() > size() - position) reject("is cut short");
    if (position + into.size() > file_.start.size()) {
      return storage_.read_remote(file_, position, into);
    }
    std::ranges::copy(std::as_bytes(std::span(file_.start)).subspan(position, into.size()),
                      into.begin());
  }

 private:
  GatheredStorage& storage_;
  const File& file_;
};

GatheredStorage::GatheredStorage(Storage& own, const Path& root, Group world)
    : own_(own), world_(std::move(world)) {
  gather_names(root);
  gather_starts();
}

/// Each rank sends a line for each file, with its size and its path below `root`.
void GatheredStorage::gather_names(const Path& root) {
  std::string lines;
  const auto add = [&](const Path& path) {
    const std::optional<Status> found = own_.status(root / path);
    if (!found || found->is_folder || checkpoint::is_temporary_name(path.filename().native()))
      return;
    lines += std::to_string(found->bytes) + ' ' + path.native() + '\n';
  };
  for (const std::string& name : own_.list(root)) {
    if (!checkpoint::parse_folder_name(name)) {
      if (name.find_first_of(" \t\n") == std::string::npos) add(name);
      continue;
    }
    for (const std::string& file : own_.list(root / name)) {
      if (checkpoint::is_checkpoint_file(file)) add(Path(name) / file);
    }
  }
  const std::vector<std::string> all = world_.all_gather_bytes(lines);
  for (Rank rank = 0; rank < std::ssize(all); ++rank) {
    std::istringstream words(all[rank]);
    std::string name;
    for (std::uint64_t bytes = 0; words >> bytes >> name;) {
      // Of two copies with different sizes, the shorter is torn.
      File& file = files_[root / name];
      if (bytes > file.bytes) file = {.bytes = bytes};
      if (bytes == file.bytes) file.holders.push_back(rank);
    }
  }
  for (auto at = files_.begin(); at != files_.end(); ++at) {
    at->second.index = std::ssize(by_index_);
    by_index_.emplace_back(at);
  }
}

/// A file's first holder sends all of a manifest, or a shard's header, after 8 bytes of length.
void GatheredStorage::gather_starts() {
  const auto is_needed = [&](const auto& entry) {
    return std::ssize(entry.second.holders) < world_.size() &&
           checkpoint::is_checkpoint_file(entry.first.filename().native());
  };
  if (std::ranges::none_of(files_, is_needed)) return;
  std::string own;
  for (const auto& entry : files_) {
    const auto& [path, file] = entry;
    if (!is_needed(entry) || file.holders.front() != world_.rank()) continue;
    std::uint64_t bytes = std::min<std::uint64_t>(file.bytes, checkpoint::max_manifest_bytes);
    if (path.extension() == checkpoint::shard_suffix) {
      std::uint64_t header = 0;
      read_own(path, 0, std::as_writable_bytes(std::span(&header, 1)));
      bytes = std::min(bytes, sizeof header + std::min(header, bytes));
    }
    own.append(reinterpret_cast<const char*>(&bytes), sizeof bytes).append(bytes, '\0');
    read_own(path, 0, std::as_writable_bytes(std::span(own).last(bytes)));
  }
  const std::vector<std::string> all = world_.all_gather_bytes(own);
  std::vector<std::string_view> unread(all.begin(), all.end());
  for (auto& entry : files_) {
    if (!is_needed(entry)) continue;
    std::string_view& text = unread[entry.second.holders.front()];
    std::uint64_t bytes = 0;
    text.copy(reinterpret_cast<char*>(&bytes), sizeof bytes);
    entry.second.start = text.substr(sizeof bytes, bytes);
    text.remove_prefix(sizeof bytes + entry.second.start.size());
  }
}

bool GatheredStorage::holds(const File& file) const {
  return std::ranges::binary_search(file.holders, world_.rank());
}

/// What cannot be read is sent as zeros, which the reader's checksums reject.
void GatheredStorage::read_own(const Path& path, std::uint64_t position,
                               std::span<std::byte> into) const {
  try {
    own_.open(path)->read(position, into);
  } catch (const std::runtime_error&) {
    std::ranges::fill(into, std::byte{0});
  }
}

void GatheredStorage::read_remote(const File& file, std::uint64_t position,
                                  std::span<std::byte> into) {
  while (!into.empty()) {
    const auto at = static_cast<std::int64_t>(position);
    if (cached_.file != file.index || at < cached_.position ||
        at >= cached_.position + cached_.bytes) {
      run_round({file.index, at,
                 static_cast<std::int64_t>(std::min(window_bytes, file.bytes - position))});
    }
    const auto rest = std::span(window_).subspan(at - cached_.position);
    const std::size_t bytes = std::min(into.size(), rest.size());
    std::memcpy(into.data(), rest.data(), bytes);
    into = into.subspan(bytes);
    position += bytes;
  }
}

/// Returns whether any rank has asked for something.
bool GatheredStorage::run_round(Request own) {
  constexpr std::size_t fields = sizeof(Request) / sizeof(std::int64_t);
  std::vector<Request> requests(world_.size());
  world_.all_gather(Buffer(&own, fields, DataType::int64),
                    Buffer(requests.data(), fields * requests.size(), DataType::int64));
  const auto source_for = [&](Rank rank) {
    const std::vector<Rank>& holders = by_index_.at(requests[rank].file)->second.holders;
    return holders[rank % holders.size()];
  };
  cached_ = {};
  window_.resize(own.bytes);
  // The receive is posted first, so the blocking sends below cannot wait for each other.
  Work receive = own.file < 0
                     ? Work()
                     : world_.batch().recv(std::span(window_), source_for(world_.rank())).start();
  std::vector<std::byte> reply;
  for (Rank rank = 0; rank < world_.size(); ++rank) {
    const Request& request = requests[rank];
    if (request.file < 0 || source_for(rank) != world_.rank()) continue;
    reply.resize(request.bytes);
    read_own(by_index_[request.file]->first, request.position, reply);
    world_.send(std::span(reply), rank);
  }
  receive.wait();
  cached_ = own;
  return std::ranges::any_of(requests, [](const Request& each) { return each.file >= 0; });
}

void GatheredStorage::serve() {
  while (run_round({})) continue;
}

std::unique_ptr<checkpoint::InputFile> GatheredStorage::open(const Path& path) {
  const auto found = files_.find(path);
  if (found == files_.end()) throw checkpoint::Damaged(path.filename().native() + " is missing");
  if (holds(found->second)) return own_.open(path);
  return std::make_unique<RemoteFile>(*this, path, found->second);
}

std::vector<std::string> GatheredStorage::list(const Path& folder) {
  return checkpoint::names_in(folder, files_);
}

std::optional<checkpoint::Storage::Status> GatheredStorage::status(const Path& path) noexcept {
  const auto found = files_.find(path);
  return found == files_.end() ? Status{.is_folder = true} : Status{.bytes = found->second.bytes};
}

void GatheredStorage::refuse() {
  throw std::system_error(std::make_error_code(std::errc::read_only_file_system));
}

}  // namespace regroup
