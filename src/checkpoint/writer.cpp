#include "src/checkpoint/writer.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/files.hpp"
#include "src/checkpoint/manifest.hpp"
#include "src/checkpoint/names.hpp"
#include "src/checkpoint/safetensors.hpp"

namespace regroup::checkpoint {
namespace {

namespace fs = std::filesystem;

/// A part as it will be stored. The checksums of its blocks are computed later, while writing.
struct PartPlan {
  Manifest manifest;
  std::string header;
  std::vector<ConstBuffer> values;  // One for each of the manifest's pieces.
};

PartPlan make_plan(const Part& part) {
  std::map<std::string_view, std::size_t> index_of;
  for (const Array& array : part.arrays) index_of.emplace(array.key, &array - part.arrays.data());

  std::vector<const Piece*> pieces;
  std::vector<TensorSpec> tensors;
  std::set<std::string> names;
  for (const Piece& piece : part.pieces) {
    const auto found = index_of.find(piece.key);
    require(found != index_of.end(), "a piece is of {}, which is not among the part's arrays",
            quote(piece.key));
    const DataType type = part.arrays[found->second].type;
    require(piece.values.type() == type, "a piece of {} is {}, not {}", quote(piece.key),
            to_string(piece.values.type()), to_string(type));
    const std::size_t count = piece.values.count();
    std::string name = fmt::format("{}[{}:{}]", piece.key, piece.offset, piece.offset + count);
    if (count == 0 || !names.insert(name).second) continue;
    pieces.push_back(&piece);
    tensors.push_back({std::move(name), type, {count}});
  }

  SafetensorsLayout layout = lay_out(tensors);
  PartPlan plan{{part.id, part.writer, part.mesh, part.place, part.places, part.arrays,
                 layout.header.size(), checksum(layout.header.data(), layout.header.size())},
                std::move(layout.header)};
  for (const std::size_t index : layout.order) {
    const Piece& piece = *pieces[index];
    plan.manifest.pieces.push_back({index_of.at(piece.key), piece.offset, piece.values.count(),
                                    std::vector<std::uint64_t>(blocks_in(piece.values.bytes()))});
    plan.values.push_back(piece.values);
  }
  validate(plan.manifest);
  return plan;
}

/// Computes each block's checksum just before writing the block, so that the values are fetched
/// from memory only once.
void write_shard(PartPlan& plan, PendingFile& file, std::function<void()> midway) {
  std::uint64_t total = 0;
  for (const ConstBuffer& values : plan.values) total += values.bytes();
  std::uint64_t written = 0;
  const auto note_progress = [&] {
    if (midway && 2 * written >= total) std::exchange(midway, nullptr)();
  };

  file.append(plan.header);
  note_progress();
  for (std::size_t i = 0; i < plan.values.size(); ++i) {
    std::span rest(static_cast<const std::byte*>(plan.values[i].data()), plan.values[i].bytes());
    for (std::uint64_t& sum : plan.manifest.pieces[i].checksums) {
      const auto block = rest.first(std::min(rest.size(), block_bytes));
      sum = checksum(block.data(), block.size());
      file.append(block.data(), block.size());
      rest = rest.subspan(block.size());
      written += block.size();
      note_progress();
    }
  }
  file.close();
}

/// Retries, because another member may remove the folder as a leftover while it is still empty.
PendingFile create_first_file(Storage& storage, const fs::path& path) {
  for (int attempts_left = 8;; --attempts_left) {
    try {
      make_folder(storage, path.parent_path());
      return PendingFile(storage, path);
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::no_such_file_or_directory || attempts_left == 0) throw;
    }
  }
}

}  // namespace

void write_part(Storage& storage, const fs::path& folder, const Part& part,
                const std::function<void()>& midway) {
  PartPlan plan = make_plan(part);
  const auto layout = static_cast<std::uint32_t>(plan.manifest.header_checksum);
  const std::string name = part_name(part.writer, layout);
  const fs::path shard_path = folder / (name + std::string(shard_suffix));
  const fs::path manifest_path = folder / (name + std::string(manifest_suffix));
  if (storage.exists(manifest_path)) return;

  bool is_renaming = false;
  try {
    // Both files are written before either is renamed, so that a full disk leaves neither behind.
    // Renaming the manifest commits the part.
    PendingFile shard = create_first_file(storage, shard_path);
    write_shard(plan, shard, midway);
    PendingFile manifest(storage, manifest_path);
    manifest.append(encode(plan.manifest));
    manifest.close();
    // The member that created the folder may have died before it made the folder's name durable.
    storage.sync_name(folder);
    is_renaming = true;
    shard.commit();
    manifest.commit();
  } catch (...) {
    try {
      if (is_renaming && !storage.exists(manifest_path)) storage.remove_file(shard_path);
    } catch (const std::system_error&) {
      // The part may be committed after all, so its shard stays. The first error is reported.
    }
    storage.remove_empty_folder(folder);
    throw;
  }
}

}  // namespace regroup::checkpoint
