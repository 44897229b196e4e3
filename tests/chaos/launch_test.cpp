// Jobs of several nodes on loopback, and workers that another launcher has started.

#include <gmock/gmock.h>

#include "tests/chaos/nodes.hpp"
#include "tests/support/ports.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;

Config on_loopback(Config config) {
  config.flags =
      config.flags + Words{"--master_addr", "localhost", "--master_port", reserve_master_port()};
  return config;
}

const Words endless = worker(0, {"--step-ms", "2"});

TEST(Launch, SetsTorchrunsVariables) {
  const std::string port = reserve_master_port();
  Nodes job("2:3",
            {.workers = 2,
             .flags = {"--master-port", port},
             .environment = {{"SLURM_PROCID", "1"}, {"SLURM_NTASKS", "2"}},
             .program = {"sh", "-c",
                         "echo rank ${RANK-none} $LOCAL_RANK of $WORLD_SIZE $LOCAL_WORLD_SIZE "
                         "on $GROUP_RANK at $MASTER_ADDR:$MASTER_PORT"}});
  for (const int node : {0, 1, 2}) job.launch_node(node);
  job.expect_exits({0, 1, 2}, 0);
  EXPECT_THAT(job[0].output(), HasSubstr("[0] rank 0 0 of 4 2 on 0 at 127.0.0.1:" + port));
  EXPECT_THAT(job[1].output(), HasSubstr("[3] rank 3 1 of 4 2 on 1 at 127.0.0.1:" + port));
  EXPECT_THAT(job[2].output(), HasSubstr("[spare] rank 5 1 of 4 2 on 2"));
}

TEST(Launch, RefusesNodesThatMakeNoSense) {
  Scenario job;
  const auto refusal = [&](const Words& flags) {
    Process& run =
        job.start(Words{program("regroup"), "run", "-n", "2"} + flags + Words{"--", "true"});
    EXPECT_EQ(run.wait(), 2);
    return run.output();
  };
  EXPECT_THAT(refusal({"--nnodes", "3:2"}), HasSubstr("--nnodes"));
  EXPECT_THAT(refusal({"--nnodes", "2"}), HasSubstr("--node-rank"));
  EXPECT_THAT(refusal({"--nnodes", "2", "--node-rank", "2"}), HasSubstr("not below"));
  EXPECT_THAT(refusal({"--master-addr", "localhost:80"}), HasSubstr("not a host name"));
}

TEST(Launch, ALateNodeGrowsTheJobAndASignalledOneLeavesIt) {
  Nodes job("2:3", on_loopback({.workers = 2, .program = endless}));
  for (const int node : {1, 0}) job.launch_node(node);
  job.await_world(4);
  job.launch_node(2);
  const int grown = job.await_world(6);
  job[1].signal(SIGTERM);
  job.expect_exits({1}, 1);  // A scheduler would take 0 to mean that the work is done.
  job.await_world(4, grown);
  job.expect_success_on({0, 2});
  EXPECT_THAT(job.journals().faults(Cause::died), testing::IsEmpty());
}

TEST(Launch, ASignalToEveryNodeSavesAndStops) {
  Nodes job(
      "2", on_loopback({.workers = 2, .flags = {"--checkpoint-dir", "saved"}, .program = endless}));
  for (const int node : {0, 1}) job.launch_node(node);
  job.await_world(4);
  for (const int node : {0, 1}) job[node].signal(SIGTERM);
  // The first node may have left, with status 1, before the second gets its signal.
  EXPECT_EQ(std::max(job[0].wait(), job[1].wait()), 75);
  EXPECT_THAT((std::vector{job[0].wait(), job[1].wait()}), testing::Each(testing::AnyOf(1, 75)));

  const std::int64_t saved = job.last_step();
  for (const int node : {0, 1}) job.launch_node(node);
  job.await_step(saved + 1);
  job.expect_success_on({0, 1});
}

TEST(Launch, TheRestartBudgetIsTheWholeJobs) {
  Nodes job("2", on_loopback({.workers = 2, .restarts = 1, .program = endless}));
  for (const int node : {0, 1}) job.launch_node(node);
  job.await_world(4);
  job.signal_rank(3, SIGKILL);
  const int whole_again = job.await_world(4, 1);
  job.signal_rank(0, SIGKILL);
  job[0].await_output("ended by signal 9");
  job.await_world(3, whole_again + 1);
  job.expect_success_on({0, 1});
  EXPECT_EQ(occurrences(job[1].output(), phrase::restart), 1);
  EXPECT_EQ(occurrences(job[0].output(), phrase::restart), 0);
}

TEST(Launch, NodeZeroOutlastsItsWorkersAndAnotherNodeReportsItsOwnLoss) {
  Nodes job("3", on_loopback({.workers = 1, .inject = "kill@rank=0,step=3;kill@rank=1,step=6"}));
  for (const int node : {0, 1, 2}) job.launch_node(node);
  job.expect_success_on({0, 1});
  job.expect_exits({2}, 1);
}

TEST(Launch, WrongUsageOnALateNodeEndsOnlyThatNode) {
  Nodes job("1:2", on_loopback({.workers = 1, .program = endless}));
  job.launch_node(0);
  job.await_step(1);
  job.config.extra_args = {"--no-such-option"};
  job.launch_node(1);
  job.expect_exits({1}, 2);
  job.expect_success_on({0});
}

TEST(Launch, WrongUsageOnAnInitialNodeEndsTheJob) {
  Nodes job("2", on_loopback({.workers = 1, .program = endless}));
  job.launch_node(0);
  job.config.extra_args = {"--no-such-option"};
  job.launch_node(1);
  job.expect_exits({1}, 2);
  job.expect_exits({0}, 1);
  EXPECT_THAT(job[0].output(), HasSubstr("wrong usage"));
}

TEST(Launch, ACoordinatorRunsAlone) {
  const std::string address = "localhost:" + std::to_string(reserve_port());
  Nodes job("2", {.workers = 2, .flags = {"--coordinator", address}, .program = endless});
  Process& coordinator = job.start({program("regroup"), "coordinator", "--listen", address});
  coordinator.await_output("listens on");
  for (const int node : {0, 1}) job.launch_node(node);
  job.await_world(4);
  const Words drain{program("regroup"), "ctl", "drain", "--rank", "0", "--coordinator", address};
  EXPECT_EQ(job.start(drain).wait(), 0);
  job.await_world(3);
  job.expect_success_on({0, 1});
  EXPECT_EQ(coordinator.wait(), 0);
}

TEST(Launch, AJobThatFinishesWithNoCoordinatorExitsWithZeroDespiteAnEarlierDeath) {
  const std::string address = "localhost:" + std::to_string(reserve_port());
  Nodes job("2", {.workers = 2,
                  .inject = "kill@rank=3,step=3",
                  .flags = {"--coordinator", address, "--heartbeat-timeout", "2s"},
                  .program = endless});
  Process& coordinator = job.start({program("regroup"), "coordinator", "--listen", address});
  coordinator.await_output("listens on");
  for (const int node : {0, 1}) job.launch_node(node);
  job.await_world(3);
  coordinator.signal(SIGSTOP);
  job.await_step(job.last_step() + 20);
  job.expect_success_on({0, 1});
}

TEST(Launch, SixtyFourProcessesSurviveAKill) {
  Scenario job({.workers = 64, .inject = "kill@rank=37,step=3", .program = worker(6)});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{64, 63}));
}

/// Starts three workers with these variables and no launcher, and expects them to survive the death
/// of one.
void run_bare(const std::function<Environment(const std::string& rank)>& variables) {
  Scenario job({.inject = "kill@rank=1,step=4"});
  std::vector<Process*> workers;
  for (const char* rank : {"0", "1", "2"}) workers.push_back(&job.start_worker(variables(rank)));
  EXPECT_EQ(workers[0]->wait(), 0);
  EXPECT_EQ(workers[1]->wait(), 128 + SIGKILL);
  EXPECT_EQ(workers[2]->wait(), 0);
  EXPECT_EQ(job.worlds(), (std::vector{3, 2}));
  job.expect_reference_result();
}

TEST(BareWorkers, StartFromTorchrunsVariables) {
  const std::string port = reserve_master_port();
  run_bare([&](const std::string& rank) -> Environment {
    return {{"RANK", rank},
            {"WORLD_SIZE", "3"},
            {"LOCAL_WORLD_SIZE", "3"},
            {"MASTER_PORT", port},
            {"MASTER_ADDR", "localhost"},
            {"TORCHELASTIC_USE_AGENT_STORE", "True"}};
  });
}

TEST(BareWorkers, StartFromSlurmsVariables) {
  const std::string port = std::to_string(reserve_port());
  run_bare([&](const std::string& rank) -> Environment {
    return {{"SLURM_PROCID", rank},
            {"SLURM_NTASKS", "3"},
            {"SLURM_JOB_NODELIST", "127.0.0.[1-3]"},
            {"MASTER_PORT", port}};
  });
}

TEST(BareWorkers, StartFromOpenMpisVariables) {
  const std::string port = std::to_string(reserve_port());
  run_bare([&](const std::string& rank) -> Environment {
    return {{"OMPI_COMM_WORLD_RANK", rank},
            {"OMPI_COMM_WORLD_SIZE", "3"},
            {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
            {"MASTER_PORT", port}};
  });
}

TEST(BareWorkers, OfTwoJobsOnOnePortDoNotMix) {
  Scenario job({.workers = 2, .program = endless});
  const std::string port = std::to_string(reserve_port());
  const auto start = [&](const char* name, const char* rank) -> Process& {
    return job.start_worker({{"PMIX_NAMESPACE", name},
                             {"OMPI_COMM_WORLD_RANK", rank},
                             {"OMPI_COMM_WORLD_SIZE", "2"},
                             {"MASTER_PORT", port}});
  };
  Process& first = start("ours", "0");
  Process& stranger = start("theirs", "1");
  ASSERT_EQ(stranger.wait(), 1);
  EXPECT_THAT(stranger.output(),
              HasSubstr("belongs to Open MPI's job 'theirs', but the coordinator "
                        "at its address serves Open MPI's job 'ours'"));
  Process& second = start("ours", "1");
  job.await_world(2);

  // Rank 0 is free, and its successor listens at the same port.
  first.signal(SIGKILL);
  job.await_world(1);
  EXPECT_EQ(start("theirs", "1").wait(), 1);
  EXPECT_EQ(occurrences(job.output(), "belongs to Open MPI's job 'theirs'"), 2);
  job.finish();
  EXPECT_EQ(second.wait(), 0);
  job.expect_reference_result();
}

}  // namespace
}  // namespace regroup::chaos
