#include "regroup/mesh.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <climits>
#include <functional>
#include <set>

#include "regroup/errors.hpp"
#include "src/mesh/group_rule.hpp"
#include "tests/support/thrown.hpp"

namespace regroup {
namespace {

using Ranks = std::vector<Rank>;
using Groups = std::vector<Ranks>;

using regroup::refused;

testing::AssertionResult refused(int world, const MeshShape& shape, std::string_view reason) {
  return refused([&] { const Mesh mesh(world, shape); }, reason);
}

bool valid(int world, const MeshShape& shape) { return !refused(world, shape, ""); }

TEST(Mesh, FirstAxisVariesFastest) {
  const Mesh mesh(12, {.tp = 2, .pp = 3});
  EXPECT_EQ(mesh.dp(), 2);
  EXPECT_EQ(mesh.groups("tp"), (Groups{{0, 1}, {2, 3}, {4, 5}, {6, 7}, {8, 9}, {10, 11}}));
  EXPECT_EQ(mesh.groups("dp"), (Groups{{0, 2}, {1, 3}, {4, 6}, {5, 7}, {8, 10}, {9, 11}}));
  EXPECT_EQ(mesh.groups("pp"), (Groups{{0, 4, 8}, {1, 5, 9}, {2, 6, 10}, {3, 7, 11}}));
  EXPECT_EQ(mesh.groups("tp-pp"), (Groups{{0, 1, 4, 5, 8, 9}, {2, 3, 6, 7, 10, 11}}));
  EXPECT_EQ(mesh.coordinates(7),
            (Coordinates{.tp = 1, .dp = 1, .pp = 1, .expert_tp = 1, .expert_dp = 1}));
  EXPECT_EQ(mesh.last_rank(), 11);

  const Mesh reversed(12, {.tp = 2, .pp = 3, .order = "pp-dp-tp"});
  EXPECT_EQ(reversed.group_of("pp", 7), (Ranks{6, 7, 8}));
  EXPECT_EQ(reversed.group_of("tp-dp", 7), (Ranks{1, 4, 7, 10}));
}

TEST(Mesh, ExpertsHaveAGridOfTheirOwn) {
  const Mesh mesh(6, {.cp = 3, .ep = 2});
  EXPECT_EQ(mesh.dp(), 2);
  EXPECT_EQ(mesh.expert_dp(), 3);
  EXPECT_EQ(mesh.groups("cp"), (Groups{{0, 1, 2}, {3, 4, 5}}));
  EXPECT_EQ(mesh.groups("ep"), (Groups{{0, 1}, {2, 3}, {4, 5}}));
  EXPECT_EQ(mesh.groups("expert_dp"), (Groups{{0, 2, 4}, {1, 3, 5}}));

  // With dp before tp, a rank's two tensor places differ.
  const Mesh apart(8, {.tp = 2, .ep = 2, .order = "dp-tp-ep"});
  EXPECT_EQ(apart.group_of("tp", 2), (Ranks{2, 6}));
  EXPECT_EQ(apart.group_of("expert_tp", 2), (Ranks{0, 2}));
}

TEST(Mesh, EmbeddingGroupsHoldTheEndsAndTheSplit) {
  const Mesh mesh(8, {.pp = 4});
  EXPECT_EQ(mesh.groups("embedding"), (Groups{{0, 6}, {1, 7}}));
  EXPECT_EQ(mesh.groups("position_embedding"), (Groups{{0}, {1}}));
  EXPECT_EQ(mesh.group_of("embedding", 4), Ranks{});
  EXPECT_EQ(Mesh(2).groups("embedding"), (Groups{{0}, {1}}));

  const auto split_at = [](int stage) { return Mesh(4, {.pp = 4, .split_rank = stage}); };
  EXPECT_EQ(split_at(2).groups("embedding"), (Groups{{0, 2, 3}}));
  EXPECT_EQ(split_at(2).groups("position_embedding"), (Groups{{0, 2}}));
  EXPECT_EQ(split_at(3).groups("embedding"), (Groups{{0, 3}}));
  EXPECT_EQ(split_at(3).groups("position_embedding"), (Groups{{0, 3}}));
  EXPECT_EQ(split_at(0).groups("position_embedding"), (Groups{{0}}));
}

TEST(Mesh, StagesWrapAroundAndKnowTheirChunks) {
  const Mesh mesh(6, {.pp = 3, .virtual_stages = 2});
  EXPECT_EQ(mesh.next_stage(1), 3);
  EXPECT_EQ(mesh.next_stage(5), 1);
  EXPECT_EQ(mesh.previous_stage(3), 1);
  EXPECT_EQ(mesh.previous_stage(1), 5);
  EXPECT_EQ(Mesh(3).next_stage(2), 2);
  EXPECT_TRUE(mesh.is_first_stage(1));
  EXPECT_TRUE(mesh.is_first_stage(1, 0));
  EXPECT_FALSE(mesh.is_first_stage(1, 1));
  EXPECT_FALSE(mesh.is_last_stage(3));
  EXPECT_FALSE(mesh.is_last_stage(4, 0));
  EXPECT_TRUE(mesh.is_last_stage(4, 1));
  EXPECT_TRUE(refused([&] { mesh.is_last_stage(0, 2); }, "no chunk 2"));
}

TEST(Mesh, SeedsFollowMegatron) {
  const Mesh mesh(8, {.tp = 2, .ep = 2, .pp = 2});
  const Seeds seeds = mesh.seeds(1000, 7);
  EXPECT_EQ(seeds.base, 1100);
  EXPECT_EQ(seeds.tensor, 1100 + 2718 + 1);
  EXPECT_EQ(seeds.expert, 1100 + 1024 + 100 + 1);
  EXPECT_EQ(mesh.seeds(1000, 7, true).base, 1110);
  EXPECT_TRUE(refused([&] { mesh.seeds(0, 0); }, "not 0"));
  EXPECT_TRUE(refused([&] { mesh.seeds(INT64_MAX, 0); }, "2^62"));
}

TEST(Mesh, RefusesSizesWithTheArithmetic) {
  EXPECT_TRUE(
      refused(10, {.tp = 2, .pp = 2}, "10 is not divisible by tp * cp * pp = 2 * 1 * 2 = 4"));
  EXPECT_TRUE(refused(8, {.tp = 2, .ep = 3}, "tp * ep * pp = 2 * 3 * 1 = 6: 2 left over"));
  EXPECT_TRUE(refused(8, {.tp = 65536, .cp = 65536, .pp = 65536}, "= 281474976710656"));
  EXPECT_TRUE(refused(8, {.tp = INT_MAX}, "tp must be from 1 to 65536"));
  EXPECT_TRUE(refused(8, {.ep = 0}, "ep must be"));
  EXPECT_TRUE(refused(0, {}, "world size"));
  EXPECT_TRUE(refused(max_ranks + 1, {}, "world size"));
  EXPECT_TRUE(refused(4, {.virtual_stages = 2}, "need pp > 1"));
  EXPECT_TRUE(refused(4, {.pp = 2, .split_rank = 2}, "split rank 2"));
  EXPECT_TRUE(refused([] { Mesh(4).coordinates(4); }, "no rank 4 in a world of 4"));
  EXPECT_TRUE(refused([] { Mesh(4).group_of("world", -1); }, "no rank -1"));
}

TEST(Mesh, ReadsOrdersAsPeopleTypeThem) {
  EXPECT_EQ(Mesh(8, {.tp = 2, .order = " DP - tp,\tPp-"}).shape().order, "dp-tp-pp");
  EXPECT_TRUE(valid(1, {.order = ""}));
  EXPECT_TRUE(refused(4, {.order = "tp-xp\x1b-dp"}, "unknown axis 'xp"));
  EXPECT_TRUE(refused(4, {.order = "dp-tp-DP"}, "names dp twice"));
  EXPECT_TRUE(refused(4, {.tp = 2, .order = "dp"}, "leaves out tp, whose size is 2"));
  EXPECT_TRUE(refused(4, {.cp = 4, .order = "cp"}, "leaves out dp, whose size is 4"));
  EXPECT_TRUE(refused(4, {.order = std::string(100000, 'x')}, "xxx...'"));
  EXPECT_TRUE(refused(8, {.ep = 2, .pp = 2, .order = "ep-pp-dp"}, "put pp last"));
}

/// Checks a rule's groups against their definition: the ranks that agree on the other axes.
void expect_groups_follow_coordinates(const Mesh& mesh, const std::string& name,
                                      const std::vector<int Coordinates::*>& fixed) {
  std::vector<Coordinates> at(mesh.world());
  for (Rank rank = 0; rank < mesh.world(); ++rank) at[rank] = mesh.coordinates(rank);
  int placed = 0;
  for (const Ranks& group : mesh.groups(name)) {
    Ranks expected;
    for (Rank rank = 0; rank < mesh.world(); ++rank) {
      const auto same = [&](auto axis) { return at[rank].*axis == at[group[0]].*axis; };
      if (std::all_of(fixed.begin(), fixed.end(), same)) expected.push_back(rank);
    }
    ASSERT_EQ(group, expected) << name << " of " << to_string(mesh.shape());
    ASSERT_EQ(mesh.group_of(name, group.back()), group);
    placed += static_cast<int>(group.size());
  }
  EXPECT_EQ(placed, mesh.world());
}

TEST(Mesh, GroupsFollowCoordinatesInEveryOrder) {
  using C = Coordinates;
  std::array<std::string, 5> axes = {"cp", "dp", "ep", "pp", "tp"};
  int accepted = 0;
  do {
    const std::string order =
        axes[0] + " " + axes[1] + " " + axes[2] + " " + axes[3] + " " + axes[4];
    const MeshShape shape{.tp = 2, .cp = 3, .ep = 2, .pp = 2, .order = order};
    if (!valid(24, shape)) continue;
    ++accepted;
    const Mesh mesh(24, shape);
    expect_groups_follow_coordinates(mesh, "dp-cp", {&C::tp, &C::pp});
    expect_groups_follow_coordinates(mesh, "tp-pp", {&C::cp, &C::dp});
    expect_groups_follow_coordinates(mesh, "tp-dp-cp", {&C::pp});
    expect_groups_follow_coordinates(mesh, "expert_dp", {&C::expert_tp, &C::ep, &C::pp});
    expect_groups_follow_coordinates(mesh, "expert_tp-ep-pp", {&C::expert_dp});
    expect_groups_follow_coordinates(mesh, "pp", {&C::expert_tp, &C::ep, &C::expert_dp});
    for (int world = 0; world <= 48; ++world) ASSERT_EQ(fits(shape, world), valid(world, shape));
  } while (std::next_permutation(axes.begin(), axes.end()));
  // pp must come before all of cp, dp and ep, or after all of them.
  EXPECT_EQ(accepted, 60);
}

TEST(Mesh, FitsKnowsOfAMissingDataAxis) {
  const MeshShape shape{.tp = 2, .order = "tp"};
  EXPECT_TRUE(fits(shape, 2));
  EXPECT_FALSE(fits(shape, 4));
  EXPECT_FALSE(fits({}, max_ranks + 1));
}

TEST(Mesh, PrintsOnlyWhatIsUnusual) {
  EXPECT_EQ(to_string(MeshShape{}), "dp only");
  EXPECT_EQ(to_string(MeshShape{.tp = 2, .pp = 2}), "tp=2 pp=2");
  EXPECT_EQ(to_string(MeshShape{.pp = 2, .order = "PP dp", .virtual_stages = 3, .split_rank = 0}),
            "pp=2 order=pp-dp virtual_stages=3 split_rank=0");
}

TEST(GroupRule, HasOneIndexAndOneNameWhateverItsSpelling) {
  std::set<int> indices = {GroupRule().index()};
  for (const std::string& name : Mesh::group_names()) {
    const GroupRule rule = GroupRule::parse(name);
    EXPECT_EQ(rule.name(), name);
    EXPECT_LT(rule.index(), GroupRule::index_limit);
    EXPECT_TRUE(indices.insert(rule.index()).second) << name;
  }
  EXPECT_EQ(GroupRule::parse(" CP-dp").name(), "dp-cp");
  EXPECT_EQ(GroupRule::parse("pp-ep").name(), "ep-pp");
  for (const char* name : {"World", "tp-cp-dp-pp", "expert_tp-ep-expert_dp-pp"}) {
    EXPECT_EQ(GroupRule::parse(name).index(), 0) << name;
  }
  for (const char* name : {"", "data", "tp-tp", "tp-ep", "world-tp", "embedding-pp"}) {
    EXPECT_TRUE(refused([&] { GroupRule::parse(name); }, "expert_tp-ep-expert_dp-pp")) << name;
  }
}

TEST(GroupRule, SpansTheAxesOfItsOwnGrid) {
  EXPECT_TRUE(GroupRule().spans(Axis::expert_dp));
  EXPECT_TRUE(GroupRule::parse("dp-cp").spans(Axis::cp));
  EXPECT_FALSE(GroupRule::parse("dp-cp").spans(Axis::expert_dp));
  EXPECT_FALSE(GroupRule::parse("expert_tp").spans(Axis::tp));
  EXPECT_TRUE(GroupRule::parse("ep-pp").spans(Axis::pp));
  EXPECT_FALSE(GroupRule::parse("position_embedding").spans(Axis::tp));
}

}  // namespace
}  // namespace regroup
