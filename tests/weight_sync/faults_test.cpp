// Weight sync between real processes, which are killed, frozen and damaged.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <csignal>
#include <fstream>
#include <list>

#include "sync/model.hpp"
#include "tests/chaos/hosts.hpp"
#include "tests/support/ports.hpp"

namespace regroup::chaos {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// The model has 22 MiB, far more than can be in flight when a sender dies.
constexpr int hidden = 384;

void await_stop(pid_t pid) {
  await("a process to stop", [&] {
    return occurrences(read_file(fmt::format("/proc/{}/status", pid)), "stopped") != 0;
  });
}

void freeze(pid_t pid) {
  ::kill(pid, SIGSTOP);
  await_stop(pid);
}

class SyncProcesses : public testing::Test {
 protected:
  Process& start(const Words& command) {
    return processes_.emplace_back(command, environment_, folder_);
  }

  Process& launch(int ranks, const std::string& role, const Words& settings,
                  const Words& flags = {}, const Words& where = {}) {
    return start(where + Words{program("regroup"), "run", "-n", std::to_string(ranks)} + flags +
                 Words{"--heartbeat-timeout", "50s", "--", program("sync_worker"), role, address_} +
                 settings);
  }

  /// Starts a trainer, which publishes version 0 and then waits for step().
  void train(int ranks, const Words& settings = {}, const Words& where = {}) {
    ranks_ = ranks;
    trainer_ = &launch(ranks, "train", settings, {"--max-restarts", "0"}, where);
    trainer_->await_output("published 0 as", ranks);
  }

  void step(int number) {
    std::ofstream(folder_ / std::to_string(number)).close();
    trainer_->await_output(fmt::format("published {} as", number), ranks_);
  }

  pid_t pid_of(Rank rank) const {
    const std::string output = trainer_->output();
    const std::string mark = fmt::format("as rank {} of {}, pid ", rank, ranks_);
    return std::stoi(output.substr(output.find(mark) + mark.size()));
  }

  void expect_clean_end(const std::vector<Process*>& processes) {
    std::ofstream(folder_ / "stop").close();
    for (Process* process : processes) EXPECT_EQ(process->wait(), 0);
  }

  Folder folder_;
  std::string address_ = fmt::format("127.0.0.1:{}", reserve_port());
  Environment environment_{{"REGROUP_JOB_KEY", "the key of this test"}};
  std::list<Process> processes_;
  Process* trainer_ = nullptr;
  int ranks_ = 0;
};

class Sync : public SyncProcesses, public testing::WithParamInterface<Transport> {
 protected:
  Sync() {
    if (is_ucx()) environment_["REGROUP_TRANSPORT"] = "ucx";
  }

  static bool is_ucx() { return GetParam() == Transport::ucx; }

  /// Starts `ranks` replicas of a large model, and a receiver in this process that holds version 0.
  void begin(int ranks, const std::string& setting, Duration timeout = 50s) {
    train(ranks, {fmt::format("hidden={}", hidden), setting});
    const auto progress = [this](std::uint64_t done, std::uint64_t total) {
      has_begun_ = true;
      // A sole sender's shared memory is verified in one turn, so no call comes before the end.
      const bool is_midway = done > total / 8 && (done < total || ranks_ == 1);
      if (midway_ && is_midway) std::exchange(midway_, nullptr)();
    };
    receiver_.emplace(model_.weights(), SyncOptions{.address = address_,
                                                    .key = "the key of this test",
                                                    .transport = GetParam(),
                                                    .timeout = timeout,
                                                    .progress = progress});
    expect_switch_to(0);
  }

  /// Returns what the first update that transfers anything returns.
  bool update_once() {
    bool switched = false;
    has_begun_ = false;
    await("a transfer", [&] { return (switched = receiver_->update(0s)) || has_begun_; });
    EXPECT_FALSE(midway_) << "the fault never fired";
    return switched;
  }

  void expect_switch_to(int version) {
    EXPECT_TRUE(receiver_->update(50s));
    expect_whole(version);
  }

  void expect_whole(int version) {
    EXPECT_EQ(receiver_->version(), version);
    EXPECT_TRUE(model_.is(version));
  }

  /// Until the launcher gets SIGCONT, the job cannot recover and publish again.
  void kill_and_wait(pid_t victim) {
    freeze(trainer_->pid());
    ::kill(victim, SIGKILL);
    await("its death", [&] { return std::ranges::count(trainer_->session(), victim) == 0; });
  }

  example::Model model_{{.prefix = "model.", .hidden = hidden}};
  std::optional<WeightReceiver> receiver_;
  std::function<void()> midway_;
  bool has_begun_ = false;
};

INSTANTIATE_TEST_SUITE_P(, Sync, testing::Values(Transport::automatic, Transport::ucx),
                         [](const auto& test) {
                           return test.param == Transport::ucx ? "ucx" : "shared_memory";
                         });

TEST_P(Sync, TheOtherCopyFinishesForASenderThatIsKilledHalfWay) {
  begin(2, "copies=2");
  step(1);
  midway_ = [&] { kill_and_wait(pid_of(0)); };
  EXPECT_TRUE(update_once());
  expect_whole(1);

  // The recovery publishes the same version again, which the receiver does not take for a new one.
  trainer_->signal(SIGCONT);
  trainer_->await_output("published 1 as rank 0 of 1");
  EXPECT_FALSE(receiver_->update(100ms));
  ranks_ = 1;
  step(2);
  expect_switch_to(2);
  expect_clean_end({trainer_});
}

TEST_P(Sync, WithOneCopyTheVersionComesWholeOnceTheJobHasRecovered) {
  begin(2, "copies=1");
  step(1);
  midway_ = [&] { kill_and_wait(pid_of(1)); };
  // A snapshot that is already mapped outlives its sender, so with shared memory the receiver may
  // switch or not.
  const bool switched = update_once();
  EXPECT_FALSE(switched && is_ucx());
  expect_whole(switched ? 1 : 0);
  trainer_->signal(SIGCONT);
  if (!switched) expect_switch_to(1);
  trainer_->await_output("published 1 as rank 0 of 1");
  expect_clean_end({trainer_});
}

TEST_P(Sync, AReceiverOutlivesItsTrainerAndFollowsTheNext) {
  begin(2, "copies=2");
  step(1);
  midway_ = [&] {
    for (const pid_t pid : trainer_->session()) ::kill(pid, SIGKILL);
    trainer_->wait();
    await("its end", [&] { return trainer_->session().empty(); });
  };
  const bool switched = update_once();
  EXPECT_FALSE(switched && is_ucx());
  expect_whole(switched ? 1 : 0);

  std::ofstream(folder_ / "2").close();
  trainer_ = &launch(2, "train", {fmt::format("hidden={}", hidden), "tp=2"});
  trainer_->await_output("published 2 as", 2);
  await("version 2", [&] { return receiver_->update(10ms) && receiver_->version() == 2; });
  expect_whole(2);
  expect_clean_end({trainer_});
}

TEST_P(Sync, AFrozenSenderIsPassedOver) {
  begin(2, "copies=2", 2s);
  step(1);
  const pid_t victim = pid_of(1);
  freeze(victim);
  expect_switch_to(1);
  ::kill(victim, SIGCONT);
  step(2);
  expect_switch_to(2);
  expect_clean_end({trainer_});
}

TEST_P(Sync, ADamagedBucketComesFromTheOtherCopy) {
  begin(2, "damage=1");
  step(1);
  testing::internal::CaptureStderr();
  expect_switch_to(1);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("from training rank 0 is damaged"));
  expect_clean_end({trainer_});
}

TEST_P(Sync, AVersionWithABucketThatHasNoGoodCopyIsPassedOver) {
  begin(1, "damage=1");
  step(1);
  await("the damage to be found", [&] {
    testing::internal::CaptureStderr();
    EXPECT_FALSE(receiver_->update(10ms));
    return occurrences(testing::internal::GetCapturedStderr(), "cannot get version 1") != 0;
  });
  expect_whole(0);
  step(2);
  expect_switch_to(2);
  expect_clean_end({trainer_});
}

TEST_P(Sync, ASlowReceiverFinishesItsVersionWhileTrainingGoesOn) {
  begin(1, "copies=2");
  step(1);
  midway_ = [&] {
    for (int number = 2; number <= 5; ++number) step(number);
  };
  EXPECT_TRUE(update_once());
  expect_whole(1);
  await("version 5", [&] { return receiver_->update(10ms), receiver_->version() == 5; });
  expect_whole(5);
  expect_clean_end({trainer_});
}

TEST_P(Sync, AFetchedVersionStaysWholeUntilTheSwitch) {
  begin(2, "copies=2");
  step(1);
  EXPECT_EQ(receiver_->fetch(50s), 1);
  for (int number = 2; number <= 4; ++number) step(number);
  expect_whole(0);
  expect_clean_end({trainer_});
  EXPECT_TRUE(receiver_->update(0s));
  expect_whole(1);
}

TEST_P(Sync, AReceiverThatIsKilledHalfWayStopsNobodyAndItsReplacementCatchesUp) {
  train(2, {"tp=2"});
  const Words command{program("sync_worker"), "infer", address_};
  Process& victim = start(command + Words{"at=1", fmt::format("signal={}", SIGKILL)});
  victim.await_output("is on version 0");
  step(1);
  EXPECT_EQ(victim.wait(), 128 + SIGKILL);
  step(2);
  step(3);

  // The replacement must find the last version by itself, as no publication follows its start.
  Process& replacement = start(command);
  replacement.await_output("is on version 3");
  expect_clean_end({trainer_, &replacement});
  EXPECT_EQ(occurrences(trainer_->output(), "published"), 2 * 4);
}

TEST_P(Sync, AFrozenReceiverCostsTheTrainerOneSnapshot) {
  train(2, {"tp=2"});
  Process& frozen =
      start({program("sync_worker"), "infer", address_, "at=1", fmt::format("signal={}", SIGSTOP)});
  frozen.await_output("is on version 0");
  step(1);
  await_stop(frozen.pid());
  for (int number = 2; number <= 6; ++number) step(number);
  const std::string output = trainer_->output();
  EXPECT_THAT(output.substr(output.find("published 6")), testing::Not(HasSubstr("with 3")));
  frozen.signal(SIGCONT);
  frozen.await_output("is on version 6");
  expect_clean_end({trainer_, &frozen});
}

TEST_P(Sync, AReplicaGoesOnWithTheReplacementOfARankThatDied) {
  train(2, {"tp=2"});
  Process& replica = launch(3, "infer", {"at=1", fmt::format("signal={}", SIGKILL)});
  replica.await_output("is on version 0", 3);
  step(1);
  replica.await_output("is on version 1", 3);
  EXPECT_THAT(replica.output(), HasSubstr("signalling itself"));
  expect_clean_end({trainer_, &replica});
}

TEST_F(SyncProcesses, TheExampleSyncsThroughAKilledSender) {
  if (!std::filesystem::exists(program("regroup-sync-example"))) {
    GTEST_SKIP() << "the examples are not built";
  }
  environment_["REGROUP_BIN"] = std::filesystem::path(program("regroup")).parent_path();
  environment_["REGROUP_HEARTBEAT_TIMEOUT"] = "50s";  // As in launch().
  Process& example = start({EXAMPLE, address_});
  EXPECT_EQ(example.wait(), 0);
  EXPECT_THAT(example.output(), HasSubstr("injecting kill"));
  for (int version = 0; version <= 5; ++version) {
    EXPECT_EQ(occurrences(example.output(), fmt::format("version {}, every element", version)), 5);
  }
}

TEST_F(SyncProcesses, WeightsOnADeviceGoThroughTheHost) {
  if (!std::filesystem::exists(DOUBLES)) GTEST_SKIP() << "the CUDA doubles are not built";
  for (const char* library : {"CUDA", "NCCL", "NVML"}) {
    environment_[fmt::format("REGROUP_{}_LIBRARY", library)] = DOUBLES;
  }
  const Words settings{"device=1", "hidden=512"};
  train(4, settings + Words{"tp=2", "copies=1"});
  Process& replica = launch(3, "infer", settings);
  replica.await_output("is on version 0", 3);
  expect_clean_end({trainer_, &replica});
  EXPECT_THAT(trainer_->output() + replica.output(), testing::Not(HasSubstr("MISUSE")));
}

TEST_F(SyncProcesses, ReceiversOnOtherHostsFindTheTrainerAtAnyOfItsAddresses) {
  if (const auto obstacle = Hosts::obstacle()) GTEST_SKIP() << *obstacle;
  const Hosts hosts(2);
  address_ = fmt::format("{}:7000, {}:7000", hosts.ip(Hosts::bridge), hosts.ip(0));
  train(2, {"tp=2"}, hosts.on(0));
  const Words command{program("sync_worker"), "infer", address_};
  Process& near = start(hosts.on(0) + command);
  Process& far = start(hosts.on(1) + command);
  step(1);
  near.await_output("is on version 1");
  far.await_output("is on version 1");
  expect_clean_end({trainer_, &near, &far});
}

}  // namespace
}  // namespace regroup::chaos
