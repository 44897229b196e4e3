#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <set>

#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/manifest.hpp"
#include "src/checkpoint/names.hpp"
#include "src/checkpoint/store.hpp"

namespace regroup::checkpoint {
namespace {

namespace fs = std::filesystem;

/// Where a piece is stored. `begin` and `end` are byte offsets in the piece's array.
struct PieceLocation {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::size_t part = 0;
  std::uint64_t position = 0;  // The piece's byte offset in the part's shard.
  std::vector<std::uint64_t> checksums;
};

/// The unit that has a checksum. `begin` and `end` are byte offsets in the array.
struct Block {
  const PieceLocation* piece;
  std::uint64_t begin;
  std::uint64_t end;

  /// The block of the piece `of` that holds byte `at` of the array.
  Block(const PieceLocation& of, std::uint64_t at)
      : piece(&of),
        begin(at - (at - of.begin) % block_bytes),
        end(std::min(begin + block_bytes, of.end)) {}

  std::size_t size() const noexcept { return end - begin; }
};

struct StoredArray {
  Array array;
  std::vector<PieceLocation> pieces;  // Sorted by where they begin.
};

/// Reads and verifies blocks. It keeps only one shard open, because a checkpoint may have more
/// shards than a process has descriptors. For one thread.
class BlockReader {
 public:
  BlockReader(Storage& storage, const std::vector<fs::path>& shards)
      : storage_(storage), shards_(shards) {}

  /// Throws Damaged, and then `into` holds garbage.
  void read(const Block& block, std::byte* into) {
    const PieceLocation& piece = *block.piece;
    if (file_ && file_->path() != shards_[piece.part]) file_.reset();
    if (!file_) file_ = storage_.open(shards_[piece.part]);
    const std::uint64_t position = piece.position + (block.begin - piece.begin);
    file_->read(position, {into, block.size()});
    if (checksum(into, block.size()) !=
        piece.checksums[(block.begin - piece.begin) / block_bytes]) {
      file_->reject(fmt::format("was altered: bytes {} to {} fail their checksum", position,
                                position + block.size() - 1));
    }
  }

  /// Reads into the reader's own buffer, which is valid until the next call.
  const std::byte* read(const Block& block) {
    scratch_.resize(std::max(scratch_.size(), block.size()));
    read(block, scratch_.data());
    return scratch_.data();
  }

 private:
  Storage& storage_;
  const std::vector<fs::path>& shards_;
  std::unique_ptr<InputFile> file_;
  std::vector<std::byte> scratch_;
};

/// Checks the shard's size and header against its manifest, but not the values. Returns the size.
std::uint64_t check_shard(const InputFile& file, const Manifest& manifest) {
  std::uint64_t expected = manifest.header_bytes;
  for (const StoredPiece& piece : manifest.pieces) expected += manifest.bytes_of(piece);
  if (file.size() != expected) {
    file.reject(fmt::format("{}: it has {} bytes, not {}",
                            file.size() < expected ? "is torn" : "was altered", file.size(),
                            expected));
  }
  const std::string header = file.read_start(manifest.header_bytes);
  if (checksum(header.data(), header.size()) != manifest.header_checksum) {
    file.reject("was altered: its header fails its checksum");
  }
  return expected;
}

std::string describe(const Array& array, std::uint64_t begin, std::uint64_t end) {
  const std::size_t width = size_of(array.type);
  return fmt::format("elements {} to {} of {}", begin / width, end / width - 1, quote(array.key));
}

}  // namespace

struct Reader::Impl {
  Impl(fs::path path, Storage& file_system);

  void add_part(const std::string& name);
  void add_arrays(const Manifest& manifest, const std::string& name);
  void note_missing_parts(const std::vector<std::string>& files);
  void check_complete() const;
  void read(const StoredArray& entry, std::uint64_t begin, std::uint64_t end, std::byte* into,
            BlockReader& blocks) const;
  [[noreturn]] void reject(const std::string& problem,
                           const std::vector<std::string>& causes = {}) const;

  Storage& storage;
  fs::path folder;
  std::optional<Id> id;
  std::string mesh;
  std::vector<bool> has_place;  // Empty until a manifest has been read.
  std::map<std::string, StoredArray> entries;
  std::vector<Array> arrays;
  std::vector<fs::path> shards;
  std::uint64_t bytes = 0;
  // Describes the files that are bad. Such a file costs only its own part, and the checkpoint is
  // still complete if other parts hold the same ranges.
  std::vector<std::string> flaws;
  std::optional<std::string> later_format;
};

Reader::Impl::Impl(fs::path path, Storage& file_system)
    : storage(file_system), folder(std::move(path)) {
  if (!folder.has_filename()) folder = folder.parent_path();
  id = parse_folder_name(folder.filename().native());
  const std::vector<std::string> files = storage.list(folder);
  for (const std::string& file : files) {
    if (const auto name = part_of(file, manifest_suffix)) add_part(*name);
  }
  note_missing_parts(files);
  for (auto& [key, entry] : entries) {
    std::ranges::sort(entry.pieces, {}, &PieceLocation::begin);
    arrays.push_back(entry.array);
  }
  check_complete();
}

void Reader::Impl::add_part(const std::string& name) {
  const std::string file = name + std::string(manifest_suffix);
  Manifest manifest;
  try {
    manifest = read_manifest(*storage.open(folder / file));
  } catch (const LaterFormat& later) {
    later_format = flaws.emplace_back(later.what());
    return;
  } catch (const Damaged& damage) {
    flaws.emplace_back(damage.what());
    return;
  }
  if (!id) id = manifest.id;
  if (manifest.id != *id) {
    flaws.push_back(fmt::format("{} belongs to {}", file, to_string(manifest.id)));
    return;
  }
  add_arrays(manifest, file);

  fs::path shard = folder / (name + std::string(shard_suffix));
  try {
    bytes += check_shard(*storage.open(shard), manifest);
  } catch (const Damaged& damage) {
    flaws.emplace_back(damage.what());
    return;
  }
  std::uint64_t position = manifest.header_bytes;
  for (StoredPiece& piece : manifest.pieces) {
    const Array& array = manifest.arrays[piece.array];
    const std::uint64_t begin = piece.offset * size_of(array.type);
    const std::uint64_t size = manifest.bytes_of(piece);
    entries.at(array.key).pieces.push_back(
        {begin, begin + size, shards.size(), position, std::move(piece.checksums)});
    position += size;
  }
  shards.push_back(std::move(shard));
}

/// If two manifests pass their checksums but disagree, nothing tells which is right. So the whole
/// checkpoint is rejected.
void Reader::Impl::add_arrays(const Manifest& manifest, const std::string& name) {
  if (has_place.empty()) {
    mesh = manifest.mesh;
    has_place.resize(manifest.places);
  }
  if (manifest.mesh != mesh || std::cmp_not_equal(manifest.places, has_place.size())) {
    reject(fmt::format("{} has the mesh {} with {} places, but another part has {} with {}", name,
                       quote(manifest.mesh), manifest.places, quote(mesh), has_place.size()));
  }
  has_place[manifest.place] = true;
  for (const Array& array : manifest.arrays) {
    const auto [entry, is_new] = entries.try_emplace(array.key);
    if (is_new) {
      entry->second.array = array;
    } else if (entry->second.array != array) {
      reject(fmt::format("{} and another part disagree on what {} is", name, quote(array.key)));
    }
  }
}

void Reader::Impl::note_missing_parts(const std::vector<std::string>& files) {
  const auto exists = [&](std::string_view file) {
    return std::ranges::binary_search(files, file);
  };
  std::set<std::string> expected;
  for (const std::string& file : files) {
    if (const auto name = part_of(file, shard_suffix)) expected.insert(*name);
  }
  if (exists(summary_name)) {
    try {
      const Summary summary = read_summary(*storage.open(folder / summary_name));
      expected.insert(summary.parts.begin(), summary.parts.end());
    } catch (const Damaged& damage) {
      flaws.emplace_back(damage.what());
    }
  }
  for (const std::string& name : expected) {
    const std::string file = name + std::string(manifest_suffix);
    if (!exists(file)) flaws.push_back(file + " is missing");
  }
}

void Reader::Impl::check_complete() const {
  // One release writes all parts of a checkpoint. So a later version number means a later release
  // only if no part has this release's version, and is damage otherwise.
  if (has_place.empty() && later_format) throw LaterFormat(*later_format);
  if (has_place.empty()) reject("it has no part that can be read", flaws);
  for (std::size_t place = 0; place < has_place.size(); ++place) {
    if (has_place[place]) continue;
    reject(fmt::format("it has no part from place {} of {}", place, has_place.size()), flaws);
  }
  for (const auto& [key, entry] : entries) {
    std::uint64_t covered = 0;
    std::uint64_t next = entry.array.count * size_of(entry.array.type);
    for (const PieceLocation& piece : entry.pieces) {
      if (piece.begin > covered) {
        next = piece.begin;
        break;
      }
      covered = std::max(covered, piece.end);
    }
    if (covered < next) reject("it lacks " + describe(entry.array, covered, next), flaws);
  }
}

void Reader::Impl::read(const StoredArray& entry, std::uint64_t begin, std::uint64_t end,
                        std::byte* into, BlockReader& blocks) const {
  // Reads one block's worth from the first copy that is good, and returns the offset that it has
  // reached. Copies may be cut into blocks differently, so each copy is asked only for the block
  // that holds the first missing byte.
  const auto read_from = [&](std::uint64_t at) {
    std::vector<std::string> failures;
    std::uint64_t lost_until = end;
    auto piece = std::ranges::upper_bound(entry.pieces, at, {}, &PieceLocation::begin);
    while (piece != entry.pieces.begin()) {
      if ((--piece)->end <= at) continue;
      const Block block(*piece, at);
      const std::uint64_t until = std::min(block.end, end);
      try {
        if (block.begin == at && block.end == until) {
          blocks.read(block, into + (at - begin));
        } else {
          std::memcpy(into + (at - begin), blocks.read(block) + (at - block.begin), until - at);
        }
        return until;
      } catch (const Damaged& damage) {
        failures.emplace_back(damage.what());
        lost_until = std::min(lost_until, until);
      }
    }
    reject("it has no good copy of " + describe(entry.array, at, lost_until), failures);
  };
  for (std::uint64_t at = begin; at < end;) at = read_from(at);
}

void Reader::Impl::reject(const std::string& problem,
                          const std::vector<std::string>& causes) const {
  constexpr std::size_t most_shown = 3;
  std::string message = fmt::format("checkpoint {} is not whole: {}", folder.native(), problem);
  for (std::size_t i = 0; i < std::min(causes.size(), most_shown); ++i) message += "; " + causes[i];
  if (causes.size() > most_shown)
    message += fmt::format("; and {} more", causes.size() - most_shown);
  throw Damaged(message);
}

Reader::Reader(const fs::path& folder, Storage& storage)
    : impl_(std::make_unique<Impl>(folder, storage)) {}

Reader::~Reader() = default;

const Id& Reader::id() const noexcept { return *impl_->id; }

const std::string& Reader::mesh() const noexcept { return impl_->mesh; }

const std::vector<Array>& Reader::arrays() const noexcept { return impl_->arrays; }

std::vector<std::string> Reader::parts() const {
  std::vector<std::string> names;
  for (const fs::path& shard : impl_->shards) names.push_back(shard.stem());
  return names;
}

std::uint64_t Reader::bytes() const noexcept { return impl_->bytes; }

void Reader::read(const std::string& key, std::uint64_t offset, Buffer values) const {
  const auto found = impl_->entries.find(key);
  require(found != impl_->entries.end(), "the checkpoint of {} has no array {}", to_string(id()),
          quote(key));
  const Array& array = found->second.array;
  require(values.type() == array.type, "{} was saved as {}, not {}", quote(key),
          to_string(array.type), to_string(values.type()));
  require(offset <= array.count && values.count() <= array.count - offset,
          "{} was saved with {} elements, too few to read {} from {} on", quote(key), array.count,
          values.count(), offset);
  BlockReader blocks(impl_->storage, impl_->shards);
  const std::uint64_t begin = offset * size_of(array.type);
  impl_->read(found->second, begin, begin + values.bytes(), static_cast<std::byte*>(values.data()),
              blocks);
}

std::vector<std::string> Reader::verify() const {
  std::vector<std::string> flaws = impl_->flaws;
  BlockReader blocks(impl_->storage, impl_->shards);
  for (const auto& [key, entry] : impl_->entries) {
    for (const PieceLocation& piece : entry.pieces) {
      for (std::uint64_t at = piece.begin; at < piece.end; at += block_bytes) {
        const Block block(piece, at);
        try {
          blocks.read(block);
        } catch (const Damaged& damage) {
          flaws.emplace_back(damage.what());
          std::vector<std::byte> from_others(block.size());
          impl_->read(entry, block.begin, block.end, from_others.data(), blocks);
        }
      }
    }
  }
  return flaws;
}

}  // namespace regroup::checkpoint
