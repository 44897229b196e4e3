#pragma once

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <numeric>
#include <sstream>

#include "regroup/errors.hpp"
#include "src/base/posix.hpp"
#include "src/checkpoint/files.hpp"
#include "src/checkpoint/manifest.hpp"
#include "src/checkpoint/names.hpp"
#include "src/checkpoint/store.hpp"
#include "tests/support/thrown.hpp"

namespace regroup::checkpoint {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

inline void PrintTo(const Id& id, std::ostream* out) { *out << to_string(id); }

/// A step of the first generation of the first run.
inline Id at(std::int64_t step) { return {1, 0, step}; }

inline std::string read_file(const fs::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path).rdbuf();
  return contents.str();
}

inline void write_file(const fs::path& path, const std::string& contents) {
  std::ofstream(path) << contents;
}

/// A negative position counts from the end.
inline void flip_bit(const fs::path& path, std::int64_t position) {
  std::fstream file(path);
  file.seekg(position, position < 0 ? std::ios::end : std::ios::beg);
  const auto byte = static_cast<char>(file.peek() ^ 1);
  ASSERT_TRUE(file.seekp(file.tellg()).put(byte)) << path;
}

/// While it lives, writing past `bytes` in a file fails, as on a full disk.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes) {
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    EXPECT_EQ(::setrlimit(RLIMIT_FSIZE, &limit), 0);
  }
  ~FullDisk() {
    ::setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  rlimit before_{};
  sighandler_t handler_ = std::signal(SIGXFSZ, SIG_IGN);
};

/// A store in a scratch folder, and a job whose state is one array that depends on the step.
class Checkpoints : public testing::Test {
 protected:
  struct Range {
    std::size_t begin;
    std::size_t end;
  };

  static constexpr const char* key = "optimizer/master@tp1.pp0";
  static constexpr std::size_t block = block_bytes / sizeof(std::int32_t);  ///< In elements.

  ~Checkpoints() override { fs::remove_all(scratch); }

  std::vector<std::int32_t> state_at(const Id& id) const {
    std::vector<std::int32_t> values(count);
    std::iota(values.begin(), values.end(), static_cast<std::int32_t>(id.step * 7));
    return values;
  }

  Part part(const Id& id, std::uint32_t writer, const std::vector<Range>& ranges) {
    const ConstBuffer values = memory.emplace_back(state_at(id));
    Part result{id, MemberId{writer}, "dp only", 0, 1, {{key, DataType::int32, count}}};
    for (const auto& [begin, end] : ranges) {
      result.pieces.push_back({key, begin, values.slice(begin, end - begin)});
    }
    return result;
  }

  Part first_half(const Id& id) { return part(id, 1, {{0, count / 2}}); }
  Part second_half(const Id& id) { return part(id, 2, {{count / 2, count}}); }

  /// A periodic checkpoint by members 1 and 2.
  void save(const Id& id, int keep = 100) {
    store.write(first_half(id));
    store.write(second_half(id));
    ASSERT_TRUE(store.finalize(id, keep));
  }

  /// An emergency checkpoint of a job with members 1 to 4, each of which holds its own quarter of
  /// the state and the next. Only `survivors` write their parts.
  void save_emergency(const Id& id, const std::vector<std::uint32_t>& survivors) {
    const auto quarter = [&](std::size_t i) { return Range{i * count / 4, (i + 1) * count / 4}; };
    for (const std::uint32_t writer : survivors) {
      store.write(part(id, writer, {quarter(writer - 1), quarter(writer % 4)}));
    }
  }

  fs::path file_of(const Id& id, int writer, std::string_view suffix) const {
    for (const std::string& name : list_folder(store.folder(id))) {
      if (name.starts_with("member-" + std::to_string(writer) + ".") && name.ends_with(suffix)) {
        return store.folder(id) / name;
      }
    }
    throw std::runtime_error("the member wrote no such file");
  }

  fs::path shard_of(const Id& id, int writer) const { return file_of(id, writer, shard_suffix); }
  fs::path manifest_of(const Id& id, int writer) const {
    return file_of(id, writer, manifest_suffix);
  }

  /// Why the checkpoint cannot be loaded; empty if it loads. Wrong values fail the test.
  std::string damage_of(const Id& id) const {
    try {
      std::vector<std::int32_t> values(count);
      Reader(store.folder(id)).read(key, 0, values);
      EXPECT_TRUE(values == state_at(id)) << to_string(id) << " gave wrong values";
      return "";
    } catch (const Damaged& damage) {
      return damage.what();
    }
  }

  std::string tracker() const { return read_file(root / tracker_name); }

  static fs::path make_scratch() {
    std::string name = fs::temp_directory_path() / "regroup test XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) throw_errno("mkdtemp");
    return name;
  }

  const fs::path scratch = make_scratch();
  const fs::path root = scratch / "my runs" / "d\u00e9j\u00e0 vu";
  const Store store{root};
  std::size_t count = 1000;
  std::deque<std::vector<std::int32_t>> memory;
};

}  // namespace regroup::checkpoint
