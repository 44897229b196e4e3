// One checkpoint: what makes it complete, and what damage does to it.

#include <sys/stat.h>

#include <fmt/core.h>

#include "regroup/safetensors.hpp"
#include "src/base/checksum.hpp"
#include "src/checkpoint/export.hpp"
#include "src/checkpoint/limits.hpp"
#include "tests/unit/checkpoint/fixture.hpp"

namespace regroup::checkpoint {
namespace {

class Reading : public Checkpoints {
 protected:
  /// Edits a manifest and computes its checksum again, as a writer with a bug might have left it.
  static void rewrite(const fs::path& path, const std::string& from, const std::string& to) {
    std::string rest = read_file(path);
    rest.erase(0, rest.find(',') + 1);
    ASSERT_THAT(rest, HasSubstr(from));
    rest.replace(rest.find(from), from.size(), to);
    write_file(path, fmt::format(R"({{"checksum":"{:016x}",{})", checksum(rest.data(), rest.size()),
                                 rest));
  }
};

TEST_F(Reading, GivesAnyRangeWhateverTheWritersLayout) {
  count = 5 * block + 3;
  save(at(1));
  const Reader reader(store.folder(at(1)) / "");
  EXPECT_EQ(reader.id(), at(1));
  EXPECT_EQ(reader.mesh(), "dp only");
  EXPECT_THAT(reader.verify(), IsEmpty());
  const std::vector<std::int32_t> state = state_at(at(1));
  const std::vector<std::size_t> edges{0,         1,         block - 1,     block,
                                       block + 1, count / 2, count / 2 + 1, count};
  for (const std::size_t begin : edges) {
    for (const std::size_t end : edges) {
      if (end < begin) continue;
      std::vector<std::int32_t> values(end - begin);
      reader.read(key, begin, values);
      EXPECT_TRUE(std::equal(values.begin(), values.end(), state.begin() + begin)) << begin;
    }
  }
}

TEST_F(Reading, KeysAreAnyTextAndNeverPaths) {
  const std::vector<std::uint8_t> values{1, 2, 3};
  Part part{at(1), MemberId{1}};
  for (const std::string& name : {std::string("../up"), std::string("__metadata__"),
                                  std::string("a\0\"\\\n[[[[[[[[[", 14), std::string("\u6a21")}) {
    part.arrays.push_back({name, DataType::uint8, 3, {{name, 1, {2, 1}}}});
    part.pieces.insert(part.pieces.end(), 2, {name, 0, values});
  }
  part.arrays.push_back({"empty", DataType::float64, 0});
  store.write(part);

  EXPECT_THAT(list_folder(root), ElementsAre("step-00000001.run-1.gen-0"));
  const Reader reader(store.folder(at(1)));
  EXPECT_THAT(reader.arrays(), testing::UnorderedElementsAreArray(part.arrays));
  for (const Piece& piece : part.pieces) {
    std::vector<std::uint8_t> read(3);
    reader.read(piece.key, 0, read);
    EXPECT_EQ(read, values);
  }
}

TEST_F(Reading, RefusesWhatTheCheckpointDoesNotHold) {
  save(at(1));
  const Reader reader(store.folder(at(1)));
  std::vector<std::int32_t> two(2);
  std::vector<float> floats(2);
  EXPECT_THROW(reader.read("other", 0, two), UsageError);
  EXPECT_THROW(reader.read(key, 0, floats), UsageError);
  EXPECT_THROW(reader.read(key, count - 1, two), UsageError);
  EXPECT_THROW(reader.read(key, UINT64_MAX, two), UsageError);
}

TEST_F(Reading, NamesTheRangeThatIsMissing) {
  EXPECT_THAT(damage_of(at(1)), HasSubstr("no part"));
  store.write(part(at(1), 1, {{0, 400}, {100, 200}, {401, 999}}));
  EXPECT_THAT(damage_of(at(1)), AllOf(HasSubstr("elements 400 to 400"), HasSubstr(key)));
  store.write(part(at(1), 2, {{400, 401}}));
  EXPECT_THAT(damage_of(at(1)), HasSubstr("elements 999 to 999"));
  store.write(part(at(1), 3, {{900, 1000}}));
  EXPECT_EQ(damage_of(at(1)), "");
}

TEST_F(Reading, NeedsAPartFromEveryPlace) {
  Part stage = part(at(1), 1, {{0, count}});
  stage.places = 2;
  store.write(stage);
  EXPECT_THAT(damage_of(at(1)), HasSubstr("no part from place 1 of 2"));
  store.write({at(1), MemberId{2}, stage.mesh, 1, 2});
  EXPECT_EQ(damage_of(at(1)), "");
}

TEST_F(Reading, AnEmergencyCheckpointCountsIfItsPartsCoverTheState) {
  for (int alive = 0; alive < 16; ++alive) {
    std::vector<std::uint32_t> survivors;
    for (std::uint32_t i = 0; i < 4; ++i) {
      if ((alive >> i & 1) != 0) survivors.push_back(i + 1);
    }
    save_emergency(at(alive), survivors);
    const bool covered = (alive & 0b0101) == 0b0101 || (alive & 0b1010) == 0b1010;
    EXPECT_EQ(damage_of(at(alive)).empty(), covered) << alive;
  }
}

TEST_F(Reading, AnEmergencyPartCompletesAPeriodicCheckpointOfTheSameStep) {
  store.write(first_half(at(1)));
  store.write(part(at(1), 1, {{0, count / 2}, {count / 2, count}}));
  EXPECT_EQ(damage_of(at(1)), "");
}

TEST_F(Reading, OtherCopiesMakeUpForDamagedParts) {
  save_emergency(at(1), {1, 2, 3, 4});
  fs::resize_file(manifest_of(at(1), 1), 50);
  flip_bit(shard_of(at(1), 3), -1);
  EXPECT_EQ(damage_of(at(1)), "");
  EXPECT_THAT(Reader(store.folder(at(1))).verify(),
              ElementsAre(HasSubstr("member-1"), HasSubstr("member-3")));
  flip_bit(shard_of(at(1), 2), -1);
  flip_bit(shard_of(at(1), 4), -1);
  EXPECT_THAT(damage_of(at(1)), HasSubstr("no good copy of elements 750 to 999"));
  EXPECT_THROW(Reader(store.folder(at(1))).verify(), Damaged);
}

TEST_F(Reading, CombinesGoodBlocksOfCopiesThatAreCutDifferently) {
  count = 3 * block;
  store.write(part(at(1), 1, {{0, count}}));
  store.write(part(at(1), 2, {{block / 2, count}}));
  flip_bit(shard_of(at(1), 1), -3 * std::int64_t{block_bytes} / 2);
  flip_bit(shard_of(at(1), 2), -1);
  EXPECT_EQ(damage_of(at(1)), "");
  EXPECT_EQ(Reader(store.folder(at(1))).verify().size(), 2U);
}

TEST_F(Reading, VerifiesOnlyTheBlocksThatItUses) {
  count = 2 * block;
  store.write(part(at(1), 1, {{0, count}}));
  flip_bit(shard_of(at(1), 1), -1);
  const Reader reader(store.folder(at(1)));
  std::vector<std::int32_t> values(block);
  EXPECT_NO_THROW(reader.read(key, 0, values));
  EXPECT_THROW(reader.read(key, 1, values), Damaged);
}

TEST_F(Reading, NoticesAnyByteAlteredOrCutAndNamesTheFile) {
  count = 8;
  save(at(1));
  for (const fs::path& path : {shard_of(at(1), 2), manifest_of(at(1), 2)}) {
    const std::string whole = read_file(path);
    const auto names_it = HasSubstr(path.filename());
    for (auto i = static_cast<std::int64_t>(whole.size()) - 1; i >= 0; --i) {
      flip_bit(path, i);
      ASSERT_THAT(damage_of(at(1)), names_it) << "altered at " << i;
      flip_bit(path, i);
    }
    for (std::size_t size = whole.size(); size-- > 0;) {
      fs::resize_file(path, size);
      ASSERT_THAT(damage_of(at(1)), names_it) << "cut at " << size;
    }
    write_file(path, whole + " ");
    EXPECT_THAT(damage_of(at(1)), names_it);
    fs::remove(path);
    EXPECT_THAT(damage_of(at(1)), AllOf(names_it, HasSubstr("is missing")));
    ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
    EXPECT_THAT(damage_of(at(1)), AllOf(names_it, HasSubstr("not a regular file")));
    fs::remove(path);
    write_file(path, whole);
    EXPECT_EQ(damage_of(at(1)), "");
  }
}

TEST_F(Reading, NoticesAShardThatGoesAfterOpening) {
  save(at(1));
  const Reader reader(store.folder(at(1)));
  fs::resize_file(shard_of(at(1), 1), 10);
  fs::remove(shard_of(at(1), 2));
  std::vector<std::int32_t> one(1);
  EXPECT_THROW(reader.read(key, 0, one), Damaged);
  EXPECT_THROW(reader.read(key, count - 1, one), Damaged);
}

TEST_F(Reading, DoesNotDependOnTheSummary) {
  save(at(1));
  flip_bit(store.folder(at(1)) / summary_name, 20);
  EXPECT_EQ(damage_of(at(1)), "");
  EXPECT_THAT(Reader(store.folder(at(1))).verify(), ElementsAre(HasSubstr("manifest.json")));
}

TEST_F(Reading, ACopyMayHaveAnyNameButAnotherCheckpoints) {
  save(at(1));
  fs::copy(store.folder(at(1)), scratch / "best");
  EXPECT_EQ(Reader(scratch / "best").id(), at(1));
  fs::copy(store.folder(at(1)), store.folder(at(2)));
  EXPECT_THAT(damage_of(at(2)), HasSubstr("belongs to step 1"));
}

TEST_F(Reading, RefusesALaterFormatByName) {
  save(at(1));
  rewrite(manifest_of(at(1), 1), R"("version":1)", R"("version":2)");
  EXPECT_THAT(damage_of(at(1)), HasSubstr("has format version 2"));
}

TEST_F(Reading, TrustsNothingInAManifestWithAGoodChecksum) {
  save(at(1));
  const fs::path path = manifest_of(at(1), 2);
  const std::string whole = read_file(path);
  const std::vector<std::array<std::string, 3>> edits{
      {R"("offset":500)", R"("offset":18446744073709551615)", "does not lie within"},
      {R"("offset":500)", R"("offset":-1)", "not a whole number"},
      {R"("offset":500)", R"("offset":5e2)", "not a whole number"},
      {R"("count":1000)", R"("count":4611686018427387904)", "the limit"},
      {R"("count":1000)", R"("count":1001)", "disagree"},
      {R"("array":0)", R"("array":1)", "array 1"},
      {R"("checksums":")", R"("checksums":"0123456789abcdef)", "1 blocks but 2 checksums"},
      {R"("checksums":")", R"("checksums":"z)", "hexadecimal"},
      {R"("place":0)", R"("place":1)", "no place 1 of 1"},
      {R"("places":1)", R"("places":2000000000)", "no place"},
      {R"("places":1)", R"("places":2)", "2 places"},
      {R"("header_bytes":)", R"("header_bytes":9999999)", "over the limit"},
      {R"("int32")", R"("complex64")", "'complex64' is not a type"},
      {R"("mesh":"dp only")", R"("mesh":7)", "not a string"},
      {R"("mesh":"dp only")", R"("mesh":"tp=2")", "'tp=2'"},
      {R"("pieces")", R"("peaces")", "lacks \"pieces\""},
      {R"("contents":[])", R"("contents":[3])", "lacks \"name\""},
      {R"("contents":[])",
       R"("contents":[{"name":"w","offset":0,"shape":[4294967296,4294967296]}])",
       "does not lie within"},
      {"[]", std::string(1'000'000, '[') + std::string(1'000'000, ']'), "nests too deeply"}};
  for (const auto& [from, to, complaint] : edits) {
    rewrite(path, from, to);
    EXPECT_THAT(damage_of(at(1)), HasSubstr(complaint));
    write_file(path, whole);
  }
  fs::resize_file(path, max_manifest_bytes + 1);
  EXPECT_THAT(damage_of(at(1)), HasSubstr("the limit for a manifest is 32 MiB"));

  write_file(path, whole);
  rewrite(store.folder(at(1)) / summary_name, "member-1", "../member-1");
  EXPECT_THAT(Reader(store.folder(at(1))).verify(),
              ElementsAre(HasSubstr("not the name of a part")));
}

using Safetensors = Checkpoints;

TEST_F(Safetensors, TheSameTensorsGiveTheSameAlignedBytes) {
  const std::vector<std::uint8_t> bytes{'x', 'y', 'z'};
  const std::vector<std::int32_t> words{0x64636261, 0x68676665};
  std::vector<NamedTensor> tensors{{"a", bytes}, {"b", words, {2, 1}}};
  const std::string header = R"({"b":{"dtype":"I32","shape":[2,1],"data_offsets":[0,8]},)"
                             R"("a":{"dtype":"U8","shape":[3],"data_offsets":[8,11]}}   )";
  for (int order = 0; order < 2; ++order) {
    save_safetensors(scratch / "file", tensors);
    EXPECT_EQ(read_file(scratch / "file"),
              char{112} + std::string(7, '\0') + header + "abcdefghxyz");
    std::swap(tensors[0], tensors[1]);
  }
}

TEST_F(Safetensors, RefusesWhatTheFormatCannotHold) {
  const std::vector<float> values(6);
  for (const std::vector<NamedTensor>& tensors : {std::vector<NamedTensor>{{"a", values, {4, 2}}},
                                                  {{"a", values, {(1ULL << 63) + 3, 2}}},
                                                  {{"a", values}, {"a", values}},
                                                  {{"__metadata__", values}},
                                                  {{"a", ConstBuffer(values).on({})}},
                                                  {{"\xff", values}}}) {
    EXPECT_THROW(save_safetensors(scratch / "file", tensors), UsageError);
  }
  EXPECT_THAT(list_folder(scratch), IsEmpty());
}

TEST_F(Safetensors, AFailureLeavesTheOldFile) {
  const std::vector<float> values(10'000);
  const std::vector<NamedTensor> tensors{{"a", values}};
  write_file(scratch / "file", "old");
  {
    const FullDisk full(20'000);
    EXPECT_THROW(save_safetensors(scratch / "file", tensors), std::system_error);
  }
  EXPECT_THROW(save_safetensors(scratch / "missing" / "file", tensors), std::system_error);
  EXPECT_EQ(read_file(scratch / "file"), "old");
  EXPECT_THAT(list_folder(scratch), ElementsAre("file"));
}

TEST_F(Safetensors, ReplacesNothingButARegularFile) {
  ASSERT_EQ(::mkfifo((scratch / "fifo").c_str(), 0600), 0);
  EXPECT_THROW(save_safetensors(scratch / "fifo", {}), std::system_error);
  EXPECT_THROW(save_safetensors(scratch, {}), std::system_error);
  write_file(scratch / "file", "old");
  fs::create_symlink("file", scratch / "link");
  save_safetensors(scratch / "link", {});
  EXPECT_TRUE(fs::is_symlink(scratch / "link"));
  EXPECT_THAT(read_file(scratch / "file"), HasSubstr("{}"));
}

TEST_F(Safetensors, AnExportEqualsSavingTheNamedTensors) {
  count = 17 * block;  // More than an export holds at once.
  Part whole = part(at(1), 1, {{0, 77}, {77, count}});
  whole.arrays[0].contents = {{"bias", 1, {2, 3}}, {"weight", 8, {count - 8}}};
  store.write(whole);
  const ConstBuffer values = memory.back();
  save_safetensors(
      scratch / "saved",
      std::vector<NamedTensor>{{key + std::string("/bias"), values.slice(1, 6), {2, 3}},
                               {key + std::string("/weight"), values.slice(8, count - 8)}});
  EXPECT_EQ(export_safetensors(Reader(store.folder(at(1))), scratch / "exported"), 2U);
  EXPECT_TRUE(read_file(scratch / "exported") == read_file(scratch / "saved"));
}

}  // namespace
}  // namespace regroup::checkpoint
