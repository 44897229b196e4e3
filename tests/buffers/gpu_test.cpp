// Jobs whose ranks share one card, and must end on the bits of a run on the host.

#include "tests/buffers/scenarios.hpp"
#include "tests/gpu/fixture.hpp"

namespace regroup::chaos {
namespace {

using GpuBuffers = test::NeedsDevice;

Config on_one_card(int workers, const Words& variant, const std::string& inject) {
  Config config = adopting(workers, variant + Words{"--cuda"}, inject);
  config.program = Words{program("on_one_card")} + config.program;
  return config;
}

TEST_F(GpuBuffers, EveryLayoutSurvivesAKill) {
  for (const char* layout : {"flat", "buckets", "both", "experts"}) {
    SCOPED_TRACE(layout);
    Scenario job(on_one_card(3, {"--layout", layout}, "kill@rank=1,step=5,op=reduce_scatter"));
    expect_success(job, {3, 2});
  }
}

TEST_F(GpuBuffers, SharedStorageSurvivesKills) {
  Scenario job(on_one_card(4, {"--layout", "flat", "--masters-in-parameters", "--exact"},
                           "kill@rank=1,step=3,point=voted;kill@rank=0,step=6,point=publish"));
  expect_success(job, {4, 3, 2});
}

TEST_F(GpuBuffers, SharedStorageIsRepairedInPlace) {
  Scenario job(on_one_card(2, {"--layout", "both", "--masters-in-parameters"},
                           "bitflip@rank=1,step=3,state=optimizer/master;"
                           "bitflip@rank=0,step=5,state=optimizer/parameters;"
                           "poison@rank=1,step=7,state=optimizer/parameters"));
  expect_success(job, {2});
  expect_repaired_in_place(job, 3);
}

TEST_F(GpuBuffers, SharedStorageRollsBackToACheckpoint) {
  Scenario job(
      on_one_card(3, {"--layout", "experts", "--masters-in-parameters"}, "kill@rank=2,step=6"));
  job.config.flags = {"--replicas", "1", "--checkpoint-dir", "saved", "--checkpoint-every", "2"};
  expect_success(job, {3, 2});
  EXPECT_THAT(job.journals().strategies(), testing::Contains(strategy::roll_back));
}

}  // namespace
}  // namespace regroup::chaos
