// Cuts the power after every file operation of a save, a pruning and a roll-back, and checks which
// checkpoint a new job would then load.

#include "tests/unit/checkpoint/fixture.hpp"
#include "tests/unit/checkpoint/lossy_storage.hpp"

namespace regroup::checkpoint {
namespace {

class PowerCut : public Checkpoints {
 protected:
  static constexpr std::int64_t nothing = -1;
  using Steps = std::set<std::int64_t>;

  PowerCut() { count = 8; }

  void write(std::int64_t step) {
    lossy.write(first_half(at(step)));
    lossy.write(second_half(at(step)));
  }

  void save(std::int64_t step, int keep) {
    write(step);
    ASSERT_TRUE(lossy.finalize(at(step), keep));
  }

  /// The step of the best checkpoint that loads. Wrong values fail the test.
  std::int64_t step_loaded_from(LossyStorage rebooted) const {
    const Store found(lossy.root(), rebooted);
    for (const Id& id : found.list()) {
      std::vector<std::int32_t> values(count);
      try {
        Reader(found.folder(id), rebooted).read(key, 0, values);
      } catch (const Damaged&) {
        continue;
      }
      EXPECT_EQ(values, state_at(id));
      return id.step;
    }
    return nothing;
  }

  /// The steps that a job might load after a power cut now. Of the unsynced names, the disk has
  /// stored none, all, any one alone, or all but any one.
  Steps outcomes() const {
    const std::set<fs::path> all = disk.unsynced_names();
    std::set<std::set<fs::path>> choices{{}, all};
    for (const fs::path& path : all) {
      std::set<fs::path> others = all;
      others.erase(path);
      choices.insert(others);
      choices.insert(std::set{path});
    }
    Steps steps;
    for (const auto& stored : choices) steps.insert(step_loaded_from(disk.after_power_cut(stored)));
    return steps;
  }

  /// The outcomes of a power cut after each operation of `work`, together.
  Steps outcomes_during(const std::function<void()>& work) {
    Steps steps;
    disk.on_change = [&] { steps.merge(outcomes()); };
    work();
    disk.on_change = [] {};
    return steps;
  }

  LossyStorage disk;
  const Store lossy{"/runs/saved", disk};
};

TEST_F(PowerCut, TheFakeLosesNamesAndContentsThatWereNotSynced) {
  PendingFile file(disk, "/file");
  file.append("text");
  file.rename();
  EXPECT_FALSE(disk.after_power_cut({}).exists("/file"));
  disk.sync_name("/file");
  EXPECT_EQ(disk.after_power_cut({}).open("/file")->size(), 0U);
  file.close();
  EXPECT_EQ(disk.after_power_cut({}).open("/file")->read_start(4), "text");
}

TEST_F(PowerCut, AFirstSaveIsDurableOnceItsPartsAreWritten) {
  EXPECT_THAT(outcomes_during([&] { write(1); }), ElementsAre(nothing, 1));
  EXPECT_THAT(outcomes(), ElementsAre(1));
}

TEST_F(PowerCut, ASaveLeavesTheOldCheckpointOrTheNew) {
  save(1, 1);
  EXPECT_THAT(outcomes_during([&] { save(2, 1); }), ElementsAre(1, 2));
  EXPECT_THAT(outcomes(), ElementsAre(2));
}

TEST_F(PowerCut, PruningNeverCostsTheBestCheckpoint) {
  for (const int step : {1, 2}) save(step, 2);
  write(3);
  EXPECT_THAT(outcomes_during([&] { lossy.finalize(at(3), 1); }), ElementsAre(3));
  EXPECT_THAT(lossy.list(), ElementsAre(at(3)));
}

TEST_F(PowerCut, ARollBackIsDurableOnceItIsRecorded) {
  for (const int step : {1, 2}) save(step, 2);
  EXPECT_THAT(outcomes_during([&] { lossy.revoke(at(1), 1, 1); }), ElementsAre(1, 2));
  EXPECT_THAT(outcomes(), ElementsAre(1));
}

}  // namespace
}  // namespace regroup::checkpoint
