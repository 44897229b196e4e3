#pragma once

#include <map>

#include "regroup/group.hpp"
#include "src/checkpoint/storage.hpp"

namespace regroup {

/// A read-only view of a checkpoint folder of which each rank holds a part. A file is read from
/// this rank's own storage if that has it, and otherwise from a rank that does.
///
/// Remote reads go in *rounds*, which are collectives of the world: each rank asks for one window
/// of one file, or for nothing, and answers the requests for its own files. So a rank that has read
/// all it needs must call serve() before its next collective. For the job's thread.
class GatheredStorage final : public checkpoint::Storage {
 public:
  /// A collective. It gathers the names of all files under `root`, and the manifests and headers,
  /// so that opening a checkpoint takes no round. `own` must outlive the object.
  GatheredStorage(Storage& own, const Path& root, Group world);

  /// Takes part in rounds until no rank asks for anything.
  void serve();

  std::unique_ptr<checkpoint::InputFile> open(const Path& path) override;
  std::vector<std::string> list(const Path& folder) override;
  std::optional<Status> status(const Path& path) noexcept override;
  bool exists(const Path& path) override { return files_.contains(path); }

  std::unique_ptr<checkpoint::OutputFile> create(const Path& /*path*/,
                                                 const Path& /*destination*/) override {
    refuse();
  }
  void rename(const Path& /*from*/, const Path& /*to*/) override { refuse(); }
  void remove_file(const Path& /*path*/) override { refuse(); }
  void create_folder(const Path& /*folder*/) override { refuse(); }
  void remove_empty_folder(const Path& /*folder*/) noexcept override {}
  std::error_code prepare_root(const Path& /*folder*/) override { refuse(); }
  void sync_name(const Path& /*path*/) override { refuse(); }

 private:
  class RemoteFile;
  struct File {
    std::int64_t index = 0;  ///< In `by_index_`.
    std::uint64_t bytes = 0;
    std::vector<Rank> holders = {};
    std::string start = {};  ///< The first bytes, if some rank lacks the file.
  };
  using Files = std::map<Path, File>;
  struct Request {
    std::int64_t file = -1;  ///< -1 for no request.
    std::int64_t position = 0;
    std::int64_t bytes = 0;
  };

  [[noreturn]] static void refuse();
  void gather_names(const Path& root);
  void gather_starts();
  bool holds(const File& file) const;
  void read_own(const Path& path, std::uint64_t position, std::span<std::byte> into) const;
  void read_remote(const File& file, std::uint64_t position, std::span<std::byte> into);
  bool run_round(Request own);

  Storage& own_;
  const Group world_;
  Files files_;
  std::vector<Files::const_iterator> by_index_;
  Request cached_;  ///< What `window_` holds.
  std::vector<std::byte> window_;
};

}  // namespace regroup
