#include "src/checkpoint/manifest.hpp"

#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/limits.hpp"
#include "src/checkpoint/names.hpp"
#include "src/checkpoint/store.hpp"

namespace regroup::checkpoint {
namespace {

using Json = nlohmann::json;

constexpr std::string_view part_format = "regroup-part";
constexpr std::string_view summary_format = "regroup-checkpoint";
constexpr std::size_t hex_digits = 16;

std::string to_hex(std::uint64_t value) { return fmt::format("{:016x}", value); }

/// The start of a file whose other bytes are `rest`. The file is a JSON object, and its first
/// member is the checksum of all the bytes after that member.
std::string checksum_prefix(std::string_view rest) {
  return fmt::format(R"({{"checksum":"{}",)", to_hex(checksum(rest.data(), rest.size())));
}

/// Adds the members that every file has, and puts the checksum in front.
std::string to_file_text(Json json, std::string_view format, const Id& id) {
  json["format"] = format;
  json["version"] = format_version;
  json["run"] = id.run;
  json["generation"] = id.generation;
  json["step"] = id.step;
  if (id.stage != 0) json["stage"] = id.stage;
  const std::string rest = json.dump().substr(1) + '\n';
  std::string text = checksum_prefix(rest) + rest;
  require(text.size() <= max_manifest_bytes, "a manifest would take {}, and the limit is {}",
          format_size(text.size()), format_size(max_manifest_bytes));
  return text;
}

Json to_json(const Array& array) {
  Json contents = Json::array();
  for (const TensorInfo& tensor : array.contents) {
    contents.push_back({{"name", tensor.name}, {"offset", tensor.offset}, {"shape", tensor.shape}});
  }
  return {{"key", array.key},
          {"type", to_string(array.type)},
          {"count", array.count},
          {"contents", std::move(contents)}};
}

Json to_json(const StoredPiece& piece) {
  std::string checksums;
  for (const std::uint64_t value : piece.checksums) checksums += to_hex(value);
  return {{"array", piece.array},
          {"offset", piece.offset},
          {"count", piece.count},
          {"checksums", std::move(checksums)}};
}

// Reading. These functions throw UsageError, as validate() does. read_checked() turns it into
// Damaged.

const Json& member(const Json& object, const char* name) {
  require(object.is_object() && object.contains(name), "it lacks \"{}\"", name);
  return object[name];
}

template <class Integer>
Integer to_number(const Json& value, const char* name) {
  constexpr auto max = static_cast<std::uint64_t>(std::numeric_limits<Integer>::max());
  require(value.is_number_unsigned() && value.get<std::uint64_t>() <= max,
          "\"{}\" is not a whole number from 0 to {}", name, max);
  return static_cast<Integer>(value.get<std::uint64_t>());
}

template <class Integer = std::uint64_t>
Integer number(const Json& object, const char* name) {
  return to_number<Integer>(member(object, name), name);
}

const std::string& to_text(const Json& value, const char* name) {
  require(value.is_string(), "\"{}\" is not a string", name);
  return value.get_ref<const std::string&>();
}

const std::string& text(const Json& object, const char* name) {
  return to_text(member(object, name), name);
}

const Json& list(const Json& object, const char* name) {
  const Json& value = member(object, name);
  require(value.is_array(), "\"{}\" is not a list", name);
  return value;
}

std::uint64_t parse_hex(std::string_view digits) {
  std::uint64_t value = 0;
  const char* const last = digits.data() + digits.size();
  require(
      digits.size() == hex_digits && std::from_chars(digits.data(), last, value, 16).ptr == last,
      "a checksum is not {} hexadecimal digits", hex_digits);
  return value;
}

DataType parse_type(std::string_view name) {
  for (auto type = DataType{}; size_of(type) != 0;
       type = static_cast<DataType>(static_cast<int>(type) + 1)) {
    if (to_string(type) == name) return type;
  }
  throw UsageError(quote(name) + " is not a type");
}

Id parse_id(const Json& json) {
  return {number<std::uint32_t>(json, "run"), number<Generation>(json, "generation"),
          number<std::int64_t>(json, "step"),
          json.contains("stage") ? number<std::int64_t>(json, "stage") : 0};
}

Array parse_array(const Json& json) {
  Array array{text(json, "key"), parse_type(text(json, "type")), number(json, "count")};
  for (const Json& entry : list(json, "contents")) {
    TensorInfo& tensor = array.contents.emplace_back();
    tensor.name = text(entry, "name");
    tensor.offset = number<std::size_t>(entry, "offset");
    for (const Json& dimension : list(entry, "shape")) {
      tensor.shape.push_back(to_number<std::size_t>(dimension, "shape"));
    }
  }
  return array;
}

StoredPiece parse_piece(const Json& json) {
  StoredPiece piece{number<std::size_t>(json, "array"), number(json, "offset"),
                    number(json, "count")};
  const std::string_view digits = text(json, "checksums");
  for (std::size_t at = 0; at < digits.size(); at += hex_digits) {
    piece.checksums.push_back(parse_hex(digits.substr(at, hex_digits)));
  }
  return piece;
}

Manifest parse_manifest(const Json& json) {
  Manifest manifest{.id = parse_id(json),
                    .writer = MemberId{number<std::uint32_t>(json, "writer")},
                    .mesh = text(json, "mesh"),
                    .place = number<int>(json, "place"),
                    .places = number<int>(json, "places"),
                    .header_bytes = number(json, "header_bytes"),
                    .header_checksum = parse_hex(text(json, "header_checksum"))};
  for (const Json& array : list(json, "arrays")) manifest.arrays.push_back(parse_array(array));
  for (const Json& piece : list(json, "pieces")) manifest.pieces.push_back(parse_piece(piece));
  validate(manifest);
  return manifest;
}

Summary parse_summary(const Json& json) {
  Summary summary{parse_id(json), text(json, "mesh")};
  for (const Json& part : list(json, "parts")) {
    const std::string& name = to_text(part, "parts");
    require(is_part_name(name), "{} is not the name of a part", quote(name));
    summary.parts.push_back(name);
  }
  return summary;
}

/// Runs before the JSON parser, which has no limit on depth and allocates memory for every level.
bool nests_too_deeply(std::string_view json) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      if (++depth > max_manifest_depth) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

template <class Result>
Result read_checked(const InputFile& file, std::string_view format, Result (*parse)(const Json&)) {
  if (file.size() > max_manifest_bytes) {
    file.reject(fmt::format("has {}, and the limit for a manifest is {}", format_size(file.size()),
                            format_size(max_manifest_bytes)));
  }
  const std::string contents = file.read_start(file.size());
  if (nests_too_deeply(contents)) file.reject("nests too deeply to be a manifest");
  const Json json = Json::parse(contents, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) file.reject("is torn: it is not JSON");
  try {
    // The version is checked first, because a later version may compute its checksum in another
    // way.
    const int version = number<int>(json, "version");
    if (version > format_version) {
      throw LaterFormat(
          fmt::format("{} has format version {}, and this release of Regroup reads version {}",
                      file.path().native(), version, format_version));
    }
    require(version == format_version, "there is no format version {}", version);
    const std::size_t start = std::min(checksum_prefix({}).size(), contents.size());
    if (!contents.starts_with(checksum_prefix(std::string_view(contents).substr(start)))) {
      file.reject("was altered: it fails its checksum");
    }
    require(text(json, "format") == format, "its format is not \"{}\"", format);
    return parse(json);
  } catch (const UsageError& error) {
    file.reject(fmt::format("is not a valid manifest: {}", error.what()));
  }
}

}  // namespace

void validate(const Manifest& manifest) {
  require(manifest.id.run <= max_run && manifest.id.step >= 0, "there can be no {}",
          to_string(manifest.id));
  if (!manifest.mesh.empty()) check_name("the mesh", manifest.mesh);
  require(manifest.place >= 0 && manifest.place < manifest.places && manifest.places <= max_ranks,
          "there can be no place {} of {}", manifest.place, manifest.places);
  require(manifest.header_bytes <= max_header_bytes, "a header of {} bytes is over the limit, {}",
          manifest.header_bytes, max_header_bytes);
  std::set<std::string_view> keys;
  for (const Array& array : manifest.arrays) {
    validate(array);
    require(keys.insert(array.key).second, "two arrays have the key {}", quote(array.key));
  }
  for (const StoredPiece& piece : manifest.pieces) {
    require(piece.array < manifest.arrays.size(), "a piece is of array {}, but there are {}",
            piece.array, manifest.arrays.size());
    const Array& array = manifest.arrays[piece.array];
    require(piece.offset <= array.count && piece.count <= array.count - piece.offset,
            "a piece of {} elements from {} on does not lie within the {} of {}", piece.count,
            piece.offset, array.count, quote(array.key));
    // Every block needs a checksum, so the manifest's limited size also limits the shard's.
    const std::uint64_t blocks = blocks_in(manifest.bytes_of(piece));
    require(piece.checksums.size() == blocks, "a piece of {} has {} blocks but {} checksums",
            quote(array.key), blocks, piece.checksums.size());
  }
}

std::string encode(const Manifest& manifest) {
  Json json{{"writer", static_cast<std::uint32_t>(manifest.writer)},
            {"mesh", manifest.mesh},
            {"place", manifest.place},
            {"places", manifest.places},
            {"header_bytes", manifest.header_bytes},
            {"header_checksum", to_hex(manifest.header_checksum)},
            {"arrays", Json::array()},
            {"pieces", Json::array()}};
  for (const Array& array : manifest.arrays) json["arrays"].push_back(to_json(array));
  for (const StoredPiece& piece : manifest.pieces) json["pieces"].push_back(to_json(piece));
  return to_file_text(std::move(json), part_format, manifest.id);
}

std::string encode(const Summary& summary) {
  return to_file_text({{"mesh", summary.mesh}, {"parts", summary.parts}}, summary_format,
                      summary.id);
}

Manifest read_manifest(const InputFile& file) {
  return read_checked(file, part_format, parse_manifest);
}

Summary read_summary(const InputFile& file) {
  return read_checked(file, summary_format, parse_summary);
}

bool is_utf8(std::string_view text) {
  try {
    return !Json(text).dump().empty();
  } catch (const Json::type_error&) {
    return false;
  }
}

std::string json_string(std::string_view text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace regroup::checkpoint
