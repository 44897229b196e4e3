// A folder of checkpoints: writing, ranking, revoking and pruning, beside other processes.

#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "src/checkpoint/background_writer.hpp"
#include "tests/unit/checkpoint/fixture.hpp"

namespace regroup::checkpoint {
namespace {

using namespace std::chrono_literals;

/// Runs `body` in a process of its own.
pid_t spawn(const std::function<void()>& body) {
  const pid_t pid = ::fork();
  if (pid < 0) throw_errno("fork");
  if (pid == 0) ::_exit(guarded_main(body));
  return pid;
}

int wait_for(pid_t pid) {
  int status = -1;
  ::waitpid(pid, &status, 0);
  return status;
}

void make_old(const fs::path& folder) {
  for (const auto& entry : fs::directory_iterator(folder)) {
    fs::last_write_time(entry, fs::last_write_time(entry) - 2h);
  }
}

class Writing : public Checkpoints {
 protected:
  void die_writing(const Part& part) {
    const int status = wait_for(spawn([&] { store.write(part, [] { ::raise(SIGKILL); }); }));
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  }
};

TEST_F(Writing, AMissingFolderHoldsNothing) {
  EXPECT_THAT(store.list(), IsEmpty());
  EXPECT_EQ(store.last_run(), 0U);
  EXPECT_FALSE(store.begun(at(1)));
  EXPECT_FALSE(store.finalize(at(1), 1));
  EXPECT_FALSE(fs::exists(root));
}

TEST_F(Writing, AFileInTheFoldersPlaceIsAnError) {
  write_file(scratch / "file", "");
  EXPECT_THROW(Store(scratch / "file").list(), std::system_error);
  EXPECT_THROW(Store(scratch / "file").write(first_half(at(1))), std::system_error);
}

TEST_F(Writing, FinalizesOnlyOnceComplete) {
  store.write(first_half(at(40)));
  EXPECT_TRUE(store.begun(at(40)));
  EXPECT_FALSE(store.finalize(at(40), 3));
  EXPECT_FALSE(fs::exists(root / tracker_name));
  store.write(second_half(at(40)));
  EXPECT_EQ(damage_of(at(40)), "");  // It loads even if its writers die before finalizing it.
  EXPECT_TRUE(store.finalize(at(40), 3));
  EXPECT_TRUE(store.finalize(at(40), 3));
  EXPECT_EQ(tracker(), "40\n");
  EXPECT_EQ(read_summary(*store.storage().open(store.folder(at(40)) / summary_name)).parts.size(),
            2U);
  EXPECT_EQ(list_folder(store.folder(at(40))).size(), 5U);
}

TEST_F(Writing, APartNeverChanges) {
  save(at(1));
  Part again = first_half(at(2));
  again.id = at(1);
  store.write(again, [] { FAIL() << "it was written again"; });
  EXPECT_EQ(damage_of(at(1)), "");
}

TEST_F(Writing, RefusesAPartThatContradictsItself) {
  const std::vector<std::function<void(Part&)>> mistakes{
      [](Part& p) { p.id.step = -1; },
      [](Part& p) { p.place = 1; },
      [](Part& p) { p.pieces[0].key = "other"; },
      [](Part& p) { p.pieces[0].offset = 501; },
      [](Part& p) { p.arrays[0].type = DataType::float32; },
      [](Part& p) { p.arrays.push_back(p.arrays[0]); },
      [](Part& p) { p.arrays.push_back({"\xc3"}); },
      [](Part& p) { p.arrays.push_back({std::string(5000, 'k')}); },
      [](Part& p) {
        p.arrays[0].contents.push_back({"w", 999, {2}});
      },
      [](Part& p) {
        p.arrays[0].contents.assign(2, {"w", 0, {2}});
      }};
  for (const auto& mistake : mistakes) {
    Part wrong = first_half(at(1));
    mistake(wrong);
    EXPECT_THROW(store.write(wrong), UsageError);
  }
  EXPECT_FALSE(fs::exists(root));
}

TEST_F(Writing, AWriterKilledMidwayLeavesNoPart) {
  count = 8 * block;
  save(at(1));
  die_writing(second_half(at(2)));
  const std::vector<std::string> left = list_folder(store.folder(at(2)));
  ASSERT_EQ(left.size(), 1U);
  EXPECT_EQ(fs::file_size(store.folder(at(2)) / left[0]) / block_bytes, 2U);
  EXPECT_FALSE(store.begun(at(2)));

  store.write(first_half(at(2)));
  EXPECT_FALSE(store.finalize(at(2), 1));
  EXPECT_THAT(store.list(), ElementsAre(at(2), at(1)));
  EXPECT_THAT(damage_of(at(2)), HasSubstr("it lacks"));
  EXPECT_EQ(damage_of(at(1)), "");
  EXPECT_EQ(tracker(), "1\n");
}

TEST_F(Writing, AFullDiskLeavesNothingBehind) {
  save(at(1));
  const std::vector<std::string> before = list_folder(root);
  // The shard does not fit; then the shard does, but not its manifest.
  for (const Part& each : {first_half(at(2)), part(at(2), 1, {{0, 1}})}) {
    std::string message;
    {
      const FullDisk full(200);
      message = message_of<std::system_error>([&] { store.write(each); });
    }
    EXPECT_THAT(message, HasSubstr(each.pieces[0].values.count() == 1 ? ".json" : ".safetensors"));
    EXPECT_EQ(list_folder(root), before);
  }
  EXPECT_EQ(damage_of(at(1)), "");
  save(at(2));
}

using Ranking = Checkpoints;

TEST_F(Ranking, ALateWriterNeverOutranksALaterGenerationOrRun) {
  save({1, 1, 50});
  save({1, 0, 60});
  EXPECT_EQ(tracker(), "50\n");
  save({2, 0, 9});
  save({2, 0, 10});
  save({1, 10, 70});
  EXPECT_THAT(store.list(),
              ElementsAre(Id{2, 0, 10}, Id{2, 0, 9}, Id{1, 10, 70}, Id{1, 1, 50}, Id{1, 0, 60}));
  EXPECT_EQ(tracker(), "10\n");
  EXPECT_EQ(store.last_run(), 2U);
}

TEST_F(Ranking, TheTrackerIsOnlyAHint) {
  save(at(1));
  write_file(root / tracker_name, "999\n");
  EXPECT_THAT(store.list(), ElementsAre(at(1)));
  save(at(2));
  EXPECT_EQ(tracker(), "2\n");
}

TEST_F(Ranking, AnotherProgramsTrackerIsLeftAlone) {
  for (const char* text : {"1000", "1000\n", "release"}) {
    std::filesystem::remove_all(root);
    std::filesystem::create_directories(root);
    write_file(root / tracker_name, text);
    save(at(1));
    save(at(2));
    EXPECT_EQ(tracker(), text);
  }
}

TEST_F(Ranking, ATrackerThatMegatronHasTakenOverIsLeftAlone) {
  save(at(1));
  std::filesystem::create_directory(root / "iter_0000001");
  save(at(2));
  EXPECT_EQ(tracker(), "1\n");
}

TEST_F(Ranking, ARollBackRevokesWhatItAbandonsEvenIfWrittenLater) {
  for (const Id& id : {at(10), at(20), at(30), Id{1, 1, 40}}) save(id);
  store.revoke(at(20), 1, 2);
  EXPECT_THAT(Store(root).list(), ElementsAre(at(20), at(10)));
  EXPECT_EQ(tracker(), "20\n");

  save_emergency({1, 1, 50}, {1, 3});
  EXPECT_FALSE(store.finalize({1, 1, 50}, 1));
  EXPECT_THAT(store.revoked(), ElementsAre(Id{1, 1, 50}, Id{1, 1, 40}, at(30)));
  EXPECT_EQ(tracker(), "20\n");

  save({1, 2, 30}, 2);
  EXPECT_THAT(store.list(), ElementsAre(Id{1, 2, 30}, at(20)));
}

TEST_F(Ranking, ARevocationNeedsNoRoomAndCountsAsARun) {
  save(at(10));
  save(at(20));
  {
    const FullDisk full(0);
    store.revoke(at(10), 3, 0);
  }
  EXPECT_THAT(store.list(), ElementsAre(at(10)));
  EXPECT_EQ(store.last_run(), 3U);
}

using Pruning = Writing;

TEST_F(Pruning, KeepsTheBestFew) {
  for (int step = 1; step <= 5; ++step) save(at(step), 2);
  EXPECT_THAT(list_folder(root),
              ElementsAre(".regroup", tracker_name, folder_name(at(4)), folder_name(at(5))));
  EXPECT_THROW(store.finalize(at(5), 0), UsageError);
}

TEST_F(Pruning, CountsNeitherIncompleteNorDamagedCheckpoints) {
  for (const int step : {1, 2, 3, 4, 5}) save(at(step));
  flip_bit(shard_of(at(3), 1), -1);
  fs::resize_file(shard_of(at(4), 1), 100);
  flip_bit(manifest_of(at(5), 1), 100);
  store.write(first_half(at(6)));
  store.write(first_half(at(8)));
  save(at(7), 2);
  EXPECT_THAT(store.list(), ElementsAre(at(8), at(7), at(6), at(5), at(4), at(3), at(2)));
  EXPECT_EQ(damage_of(at(2)), "");
}

TEST_F(Pruning, SparesWhatALaunchHasPassedOverUntilItIsAsFarAgain) {
  save(at(8));
  save({2, 0, 2}, 1);
  EXPECT_EQ(damage_of(at(8)), "");
  save({2, 0, 8}, 1);
  EXPECT_THAT(store.list(), ElementsAre(Id{2, 0, 8}));
}

TEST_F(Pruning, SparesACheckpointThatIsBeingWritten) {
  store.write(first_half(at(1)));
  store.write(second_half(at(1)), [&] { save(at(2), 1); });
  EXPECT_THAT(store.list(), ElementsAre(at(2), at(1)));
  EXPECT_EQ(damage_of(at(1)), "");
}

TEST_F(Pruning, ClearsOldLeftoversButNotFreshOnes) {
  save(at(1));
  die_writing(part(at(1), 3, {{0, 10}}));
  for (const int step : {2, 3}) {
    store.write(first_half(at(step)));
    die_writing(second_half(at(step)));
  }
  const fs::path stray = root / temporary_name();
  write_file(stray, "1");
  for (const fs::path& folder : {root, store.folder(at(1)), store.folder(at(2))}) make_old(folder);

  save(at(4), 3);
  EXPECT_THAT(store.list(), ElementsAre(at(4), at(3), at(1)));
  EXPECT_EQ(list_folder(store.folder(at(1))).size(), 5U);
  EXPECT_FALSE(fs::exists(stray));
}

TEST_F(Pruning, TouchesNothingThatIsNotOurs) {
  save(at(1));
  save(at(2));
  fs::rename(store.folder(at(2)), scratch / "archived");
  fs::create_directory_symlink(scratch / "archived", store.folder(at(2)));
  const std::vector<fs::path> foreign{root / "notes.tmp",
                                      root / "iter_0000001" / "manifest.json",
                                      root / "step-1.run-1.gen-0" / "manifest.json",
                                      root / (folder_name(at(1)) + ".bak") / "manifest.json",
                                      store.folder(at(0)),
                                      store.folder(at(1)) / "model.safetensors",
                                      store.folder(at(1)) / "member-1.json"};
  for (const fs::path& path : foreign) {
    fs::create_directories(path.parent_path());
    write_file(path, "mine");
    make_old(path.parent_path());
  }

  save(at(3), 1);
  for (const fs::path& path : foreign) EXPECT_EQ(read_file(path), "mine") << path;
  EXPECT_THAT(store.list(), ElementsAre(at(3), at(2)));
  EXPECT_EQ(damage_of(at(2)), "");
}

TEST_F(Pruning, IsSafeAmongProcessesThatRaceEachOther) {
  constexpr int writers = 4;
  constexpr int steps = 20;
  std::vector<pid_t> children(writers);
  for (std::uint32_t i = 0; i < writers; ++i) {
    children[i] = spawn([&] {
      for (int step = 1; step <= steps; ++step) {
        save_emergency(at(step), {i + 1});
        store.finalize(at(step), 2);
      }
    });
  }
  for (const pid_t child : children) EXPECT_EQ(wait_for(child), 0);
  EXPECT_EQ(tracker(), std::to_string(steps) + "\n");
  for (const int step : {steps, steps - 1}) {
    EXPECT_EQ(damage_of(at(step)), "");
    EXPECT_EQ(Reader(store.folder(at(step))).parts().size(), 4U);
  }
  // The race may have spared a checkpoint for being in use.
  EXPECT_TRUE(store.finalize(at(steps), 2));
  EXPECT_THAT(store.list(), ElementsAre(at(steps), at(steps - 1)));
}

class Background : public Checkpoints {
 protected:
  static constexpr Duration timeout = 60s;

  Part whole(const Id& id) { return part(id, 1, {{0, 3}, {3, 3}, {3, count}}); }

  /// A hook that holds each write until `release` is set.
  std::function<void(const Id&)> hold() {
    return [released = release.get_future().share(), begun = &held](const Id& id) {
      if (id == at(1)) begun->set_value();
      released.wait_for(timeout);
    };
  }

  void wait_until_held() {
    ASSERT_EQ(held.get_future().wait_for(timeout), std::future_status::ready);
  }

  std::promise<void> held;
  std::promise<void> release;
};

TEST_F(Background, SavesTheValuesAsTheyWereAtSubmission) {
  count = 4 * block;
  BackgroundWriter writer(store, 2, hold());
  writer.submit(whole(at(1)), timeout);
  std::ranges::fill(memory.back(), -1);
  wait_until_held();
  release.set_value();
  ASSERT_TRUE(writer.drain(Duration::max()));
  EXPECT_EQ(damage_of(at(1)), "");
  EXPECT_EQ(tracker(), "1\n");
}

TEST_F(Background, FollowsAShareThatGrowsAndShrinks) {
  BackgroundWriter writer(store, 2);
  for (const int step : {1000, 9000, 8000, 10}) {
    count = step;
    const Id id{1, static_cast<Generation>(memory.size()), step};
    writer.submit(whole(id), timeout);
    ASSERT_TRUE(writer.drain(timeout));
    EXPECT_EQ(damage_of(id), "");
  }
  EXPECT_EQ(store.list().size(), 2U);
}

TEST_F(Background, AReservationDisturbsNoWrite) {
  count = 4 * block;
  BackgroundWriter writer(store, 2, hold());
  writer.reserve(whole(at(1)));
  writer.submit(whole(at(1)), 0s);
  wait_until_held();
  writer.reserve(part(at(2), 1, {{0, 1}}));
  release.set_value();
  writer.submit(whole(at(2)), timeout);
  ASSERT_TRUE(writer.drain(timeout));
  EXPECT_EQ(damage_of(at(1)), "");
  EXPECT_EQ(damage_of(at(2)), "");
}

TEST_F(Background, DropsAPartRatherThanWaitForAStuckOne) {
  BackgroundWriter writer(store, 5, hold());
  writer.submit(whole(at(1)), timeout);
  wait_until_held();
  writer.submit(whole(at(2)), 1ms);
  EXPECT_FALSE(writer.drain(0s));
  release.set_value();
  writer.submit(whole(at(3)), timeout);
  ASSERT_TRUE(writer.drain(timeout));
  EXPECT_THAT(store.list(), ElementsAre(at(3), at(1)));
  EXPECT_EQ(damage_of(at(1)), "");
}

TEST_F(Background, IsDestroyedWithoutWaitingForAStuckWrite) {
  // The hook holds the only reference to this promise. The thread destroys the hook when it ends,
  // which makes the future ready.
  auto alive = std::make_shared<std::promise<void>>();
  const std::future<void> thread_ended = alive->get_future();
  std::optional<BackgroundWriter> writer;
  writer.emplace(store, 1, [hook = hold(), alive = std::move(alive)](const Id& id) { hook(id); });
  writer->submit(whole(at(1)), timeout);
  wait_until_held();
  writer.reset();
  EXPECT_FALSE(store.begun(at(1)));
  release.set_value();
  ASSERT_EQ(thread_ended.wait_for(timeout), std::future_status::ready);
  EXPECT_EQ(damage_of(at(1)), "");
}

TEST_F(Background, AFullDiskCostsOnlyThatCheckpoint) {
  save(at(1));
  BackgroundWriter writer(store, 1);
  {
    const FullDisk full(1000);
    writer.submit(whole(at(2)), timeout);
    ASSERT_TRUE(writer.drain(timeout));
  }
  EXPECT_THAT(store.list(), ElementsAre(at(1)));
  EXPECT_EQ(damage_of(at(1)), "");
  writer.submit(whole(at(3)), timeout);
  ASSERT_TRUE(writer.drain(timeout));
  EXPECT_THAT(store.list(), ElementsAre(at(3)));
}

}  // namespace
}  // namespace regroup::checkpoint
