#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "src/checkpoint/part.hpp"
#include "src/checkpoint/storage.hpp"

// The JSON files of a checkpoint. docs/checkpoints.md gives the format.

namespace regroup::checkpoint {

inline constexpr int format_version = 1;

/// Each piece is cut into blocks of this size from its own start, and each block has a checksum.
inline constexpr std::size_t block_bytes = std::size_t{1} << 20;

constexpr std::uint64_t blocks_in(std::uint64_t bytes) noexcept {
  return (bytes + block_bytes - 1) / block_bytes;
}

struct StoredPiece {
  std::size_t array = 0;  ///< An index into Manifest::arrays.
  std::uint64_t offset = 0;
  std::uint64_t count = 0;
  std::vector<std::uint64_t> checksums;
};

/// Describes one part. The part's shard is a safetensors file: the header and then the pieces, in
/// the order of `pieces` and with no gaps. Part describes the other fields.
struct Manifest {
  Id id;
  MemberId writer = MemberId::none;
  std::string mesh;
  int place = 0;
  int places = 1;
  std::vector<Array> arrays;
  std::uint64_t header_bytes = 0;
  std::uint64_t header_checksum = 0;
  std::vector<StoredPiece> pieces;

  std::uint64_t bytes_of(const StoredPiece& piece) const {
    return piece.count * size_of(arrays[piece.array].type);
  }
};

/// The file that finalizing adds to a checkpoint. A reader uses it only to name missing parts.
struct Summary {
  Id id;
  std::string mesh;
  std::vector<std::string> parts;
};

/// Throws UsageError if the manifest contradicts itself or is outside the limits.
void validate(const Manifest& manifest);

/// These throw UsageError if the text would be too long for a reader to accept.
std::string encode(const Manifest& manifest);
std::string encode(const Summary& summary);

/// These validate everything in the file, and throw Damaged if anything is wrong.
Manifest read_manifest(const InputFile& file);
Summary read_summary(const InputFile& file);

// Helpers for other code that writes JSON. They are here because the JSON library is slow to
// compile, and manifest.cpp includes it anyway.

bool is_utf8(std::string_view text);

/// `text` as a JSON string, with its quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

}  // namespace regroup::checkpoint
