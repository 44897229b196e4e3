#include "src/base/codec.hpp"

#include <gmock/gmock.h>

#include <map>
#include <vector>

#include "tests/support/thrown.hpp"

namespace regroup::codec {
namespace {

enum class Color : std::uint8_t { red, green, blue };

struct Empty {
  bool operator==(const Empty&) const = default;
};

struct Scalars {
  std::int8_t small = 0;
  bool flag = false;
  Color color = Color::red;
  MemberId member = MemberId::none;
  Duration time{};

  bool operator==(const Scalars&) const = default;
};

struct Containers {
  std::string secret;
  std::string text;
  std::optional<Scalars> scalars = Scalars{};
  std::vector<Empty> list = {{}};
  std::map<std::string, int> map;
  std::array<int, 2> pair{};

  bool operator==(const Containers&) const = default;
};

struct Tree {
  std::vector<Tree> children;
};

using Sample = std::variant<Scalars, Containers, Tree>;

struct TestFormat {
  static constexpr int version = 7;
  static constexpr const char* other_version = "another version";
  static constexpr std::size_t max_bytes = 100;

  static const void* local_field(const Containers& message) { return &message.secret; }
  static void check(const Scalars& message) {
    if (message.small == 13) throw UsageError("unlucky");
  }
};

static_assert(reflect::count_fields<Empty>() == 0 && reflect::count_fields<Containers>() == 6);
static_assert(reflect::count_enumerators<Color>() == 3);

TEST(Codec, WritesFieldsInOrderAndReadsThemBack) {
  const Scalars scalars{-128, true, Color::blue, MemberId{9}, Duration(5)};
  const Containers full{"", std::string("[\"\\\n\xff\0", 6), scalars, {{}, {}}, {{"a", 1}}, {2, 3}};
  const Containers empty{.scalars = std::nullopt, .list = {}};
  EXPECT_EQ(encode<TestFormat>(Sample(scalars)), "[7,0,[-128,1,2,9,5]]");
  EXPECT_EQ(encode<TestFormat>(Sample(empty)), R"([7,1,["",[],[],[],[0,0]]])");
  for (const Containers& message : {full, empty}) {
    const std::string text = encode<TestFormat>(message);
    EXPECT_EQ(text.find('\n'), std::string::npos);
    EXPECT_EQ((decode<TestFormat, Containers>(text)), message);
  }
}

TEST(Codec, LeavesALocalFieldOut) {
  EXPECT_EQ(encode<TestFormat>(Containers{.secret = "key"}), encode<TestFormat>(Containers{}));
}

TEST(Codec, NamesWhatIsWrong) {
  const std::map<std::string, std::string> cases{
      {"[6,whatever", "another version"},
      {"[7,3,[]]", "type is unknown"},
      {"[7,0,[128,0,0,0,0]]", "out of range"},
      {"[7,0,[0,2,0,0,0]]", "flag"},
      {"[7,0,[0,0,3,0,0]]", "enumerator"},
      {"[7,0,[0,0,0,-1,0]]", "out of range"},
      {"[7,0,[0,0,0,0,-1]]", "time"},
      {"[7,0,[0,0,0,0]]", "shape"},
      {"[7,0,[0,0,0,0,0,0]]", "shape"},
      {"[7,0,[0,0,0,0,0]] ", "follows"},
      {R"([7,1,["",[[13,0,0,0,0]],[],[],[0,0]]])", "unlucky"},
      {R"([7,1,["\t)", "escape"},
      {R"([7,1,["\)", "no end"},
      {"[7,2," + std::string(50, '['), "too deeply"},
      {std::string(101, '['), "too long"}};
  for (const auto& each : cases) {
    EXPECT_THAT(message_of<Malformed>([&] { decode<TestFormat, Sample>(each.first); }),
                testing::HasSubstr(each.second))
        << each.first;
  }
}

}  // namespace
}  // namespace regroup::codec
