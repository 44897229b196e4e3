// Jobs on three hosts that are network namespaces: shared memory within each, and UCX between.

#include <gmock/gmock.h>

#include <thread>

#include "tests/chaos/chaos_summary.hpp"
#include "tests/chaos/hosts.hpp"
#include "tests/chaos/nodes.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;

constexpr const char* host_loss_warning = "the loss of one host";

/// The etcd program that scripts/setup has unpacked, or else the system's.
std::string etcd() { return std::filesystem::exists(UNPACKED_ETCD) ? UNPACKED_ETCD : "etcd"; }

class Cluster : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto obstacle = Hosts::obstacle()) GTEST_SKIP() << *obstacle;
  }

  /// Starts every node, and waits until all of its workers train.
  void launch(int workers_a_host, const Words& flags = {}) {
    job_.config.workers = workers_a_host;
    job_.config.flags = Words{"--master-addr", hosts().ip(0)} + flags;
    for (int host = 0; host < 3; ++host) launch_node(host);
    job_.await_world(3 * workers_a_host);
  }

  void launch_node(int host) { job_.launch_node(host, hosts().on(host)); }

  /// Loses a host as in a power cut, so that no peer sees its connections close.
  void lose(int host) {
    hosts().isolate(host);
    job_.crash(host);
  }

  /// Starts etcd outside the job's hosts, and returns the flags that make a job use it.
  Words start_etcd() {
    const std::string address = hosts().ip(Hosts::bridge) + ":2379";
    job_.start(hosts().on(Hosts::bridge) + Words{etcd(), "--data-dir", "etcd", "--unsafe-no-fsync",
                                                 "--heartbeat-interval", "20", "--election-timeout",
                                                 "200", "--listen-client-urls", "http://" + address,
                                                 "--advertise-client-urls", "http://" + address})
        .await_output("ready to serve client requests");
    return {"--rendezvous", "etcd://" + address + "/job"};
  }

  bool has_etcd() { return job_.start({etcd(), "--version"}).wait() == 0; }

  int coordinator_host() {
    const std::string contact = read_file(job_.folder() / "run/contact");
    for (int host = 0; host < 3; ++host) {
      if (occurrences(contact, hosts().ip(host) + ':') == 1) return host;
    }
    throw std::runtime_error("the run folder names no host");
  }

  /// Expects that no step was committed in two generations.
  void expect_one_history() const {
    std::map<std::int64_t, int> generations;
    for (const Commit& commit : job_.commits()) {
      EXPECT_EQ(generations.emplace(commit.step, commit.generation).first->second,
                commit.generation)
          << "step " << commit.step;
    }
  }

  const Hosts& hosts() { return hosts_ ? *hosts_ : hosts_.emplace(3); }

  std::optional<Hosts> hosts_;
  // The model is large enough for the hierarchical collectives between hosts.
  Nodes job_{"3",
             {.environment = {{"REGROUP_JOB_KEY", "the key of this test"},
                              {"REGROUP_HEARTBEAT_TIMEOUT", "1500ms"},
                              {"REGROUP_GRACE_PERIOD", "4s"}},
              .program = worker(0, {"--elements", "30000"}),
              .extra_args = {"--step-ms", "10"}}};
};

TEST_F(Cluster, TakesItsKeyFromTheCheckpointFolder) {
  job_.config.environment.erase("REGROUP_JOB_KEY");
  launch(1, saving);
  job_.expect_success_on({0, 1, 2});
  const std::filesystem::path key = job_.folder() / "saved/.regroup/key";
  EXPECT_EQ(status(key).permissions(), std::filesystem::perms(0600));

  permissions(key, std::filesystem::perms(0644));
  launch_node(0);
  job_.expect_exits({0}, 2);
  EXPECT_THAT(job_[0].output(), HasSubstr("only this user can read"));
}

TEST_F(Cluster, WithNoFolderNeedsAKey) {
  job_.config.environment.erase("REGROUP_JOB_KEY");
  job_.config.flags = {"--master-addr", hosts().ip(0)};
  for (const int host : {0, 1}) {
    launch_node(host);
    job_.expect_exits({host}, 2);
    EXPECT_THAT(job_[host].output(), HasSubstr("REGROUP_JOB_KEY"));
  }
}

TEST_F(Cluster, SurvivesTheLossOfAHostAndTakesItBack) {
  launch(2);
  lose(1);
  const int shrunk = job_.await_world(4);
  hosts().heal();
  launch_node(1);
  job_.await_world(6, shrunk);
  job_.expect_success_on({0, 1, 2});
  expect_one_history();
  EXPECT_EQ(occurrences(job_.output(), host_loss_warning), 0);
}

TEST_F(Cluster, BareWorkersExitThoughTheirSocketsToAPeerAreFull) {
  std::vector<Process*> workers;
  workers.reserve(3);
  for (int host = 0; host < 3; ++host) {
    workers.push_back(&job_.start_worker(
        {{"RANK", std::to_string(host)}, {"WORLD_SIZE", "3"}, {"MASTER_ADDR", hosts().ip(0)}},
        hosts().on(host)));
  }
  job_.await_world(3);
  hosts().block(1, 2);
  job_.await_world(2);
  job_.finish();
  EXPECT_EQ(workers[0]->wait(), 0);
  EXPECT_THAT((std::vector{workers[1]->wait(), workers[2]->wait()}),
              testing::UnorderedElementsAre(0, 1));
}

TEST_F(Cluster, RunsOverIpv6) {
  hosts_.emplace(3, true);
  launch(2);
  job_.crash(2);
  job_.await_world(4);
  job_.expect_success_on({0, 1});
}

TEST_F(Cluster, WarnsOnceIfAllCopiesShareAHost) {
  job_.config.program = worker(3, {"--pp", "3"});
  job_.config.flags = {"--master-addr", hosts().ip(0)};
  job_.config.workers = 2;
  for (int host = 0; host < 3; ++host) launch_node(host);
  job_.expect_success_on({0, 1, 2});
  EXPECT_EQ(occurrences(job_.output(), host_loss_warning), 1);
  EXPECT_THAT(job_[0].output(), HasSubstr("lies on host 'host0'"));
}

TEST_F(Cluster, TheCoordinatorMovesWhenItsHostsProcessesDieAndLaunchersFollow) {
  job_.config.restarts = 1;
  launch(2, saving);
  job_.crash(0);
  const int moved = job_.await_world(4);
  job_.signal_rank(3, SIGKILL);
  job_.await_world(4, moved + 1);
  EXPECT_GE(job_.journals().failovers(), 1);
  EXPECT_THAT(job_[2].output(), HasSubstr("the coordinator has moved to "));
  job_.expect_success_on({1, 2});
  expect_one_history();
}

TEST_F(Cluster, WithNoLeaseStoreTheCoordinatorMovesWithinItsHost) {
  launch(2);
  job_[0].signal(SIGKILL);
  job_.await_failover();
  job_.signal_rank(4, SIGKILL);
  job_.await_world(5);
  job_.expect_success_on({1, 2});
}

TEST_F(Cluster, WithNoLeaseStoreTheLossOfTheCoordinatorsHostMeansAnEmergencyCheckpoint) {
  launch(2, {"--join-timeout", "4s"});
  lose(0);
  job_.expect_exits({1, 2}, 75);
  EXPECT_EQ(job_.saved_step(), job_.last_step());
}

TEST_F(Cluster, NodeZeroIsLostAndComesBackInOneGrowth) {
  launch(2, saving);
  lose(0);
  const int shrunk = job_.await_world(4);
  hosts().heal();
  launch_node(0);
  job_.await_world(6, shrunk);
  job_.expect_success_on({0, 1, 2});
  expect_one_history();
  EXPECT_EQ(job_.worlds(), (std::vector{6, 4, 6}));
}

TEST_F(Cluster, ASecondJobOnTheFolderIsNotTakenForAReturningNode) {
  launch(1, saving);
  Process& second = job_.start(
      hosts().on(1) + Words{program("regroup"), "run", "-n", "1", "--master-addr", hosts().ip(1)} +
      saving + Words{"--"} + job_.config.program);
  EXPECT_EQ(second.wait(), 1);
  EXPECT_THAT(second.output(), HasSubstr("another job is using the checkpoint folder"));
  job_.expect_success_on({0, 1, 2});
  EXPECT_EQ(job_.worlds(), std::vector{3});
}

/// The parameters say whether packets are rejected and not dropped, and whether the job has a
/// checkpoint folder, which serves as its lease store.
class Outage : public Cluster, public testing::WithParamInterface<std::tuple<bool, bool>> {
 protected:
  static const char* verdict() { return std::get<0>(GetParam()) ? Hosts::reject : Hosts::drop; }
  static Words folder() { return std::get<1>(GetParam()) ? saving : Words{}; }
};

TEST_P(Outage, OfTheWholeNetworkIsWaitedOut) {
  launch(2, folder());
  hosts().black_out(verdict());
  job_.await_output(phrase::waiting_for_silent);
  if (!folder().empty()) job_.await_output("another member has been elected");
  hosts().heal();
  job_.await_step(job_.last_step() + 20);
  job_.expect_success_on({0, 1, 2});
  expect_one_history();
  EXPECT_EQ(job_.worlds(), std::vector{6});
}

TEST_P(Outage, OfOneNodeLeavesItBehindUntilItComesBackByItself) {
  const int host = folder().empty() ? 2 : 0;  // A lease store lets even the coordinator's host go.
  job_.config.restarts = 1;
  launch(2, folder());
  hosts().isolate(host, verdict());
  const int shrunk = job_.await_world(4);
  hosts().heal();
  job_.await_world(6, shrunk);
  job_.expect_success_on({0, 1, 2});
  expect_one_history();
  EXPECT_EQ(job_.worlds(), (std::vector{6, 4, 6}));
}

TEST_P(Outage, ShorterThanTheTimeoutCostsNoMemberHoweverOftenItComes) {
  job_.config.environment["REGROUP_HEARTBEAT_TIMEOUT"] = "30s";
  launch(2, folder());
  for (int flaps = 0; flaps < 5; ++flaps) {
    hosts().isolate(1 + flaps % 2, verdict());
    std::this_thread::sleep_for(std::chrono::milliseconds(100 + 200 * flaps));
    hosts().heal();
  }
  job_.await_step(job_.last_step() + 20);
  job_.expect_success_on({0, 1, 2});
  EXPECT_EQ(job_.worlds(), std::vector{6});
}

INSTANTIATE_TEST_SUITE_P(RejectsHasFolder, Outage,
                         testing::Combine(testing::Bool(), testing::Bool()));

TEST_F(Cluster, WithEtcdASilentCoordinatorHostCostsNoStep) {
  if (!has_etcd()) GTEST_SKIP() << "etcd is not installed";
  launch(2, start_etcd());
  const int coordinator = coordinator_host();
  lose(coordinator);
  job_.await_world(4);
  job_.expect_success_on({(coordinator + 1) % 3, (coordinator + 2) % 3});
  expect_one_history();
}

TEST_F(Cluster, OnlyOneSideOfAPartitionGoesOn) {
  launch(2, {"--checkpoint-dir", "saved"});
  hosts().isolate(2);
  const int shrunk = job_.await_world(4);
  hosts().heal();
  EXPECT_NE(job_[2].wait(), 0);
  launch_node(2);
  job_.await_world(6, shrunk);
  job_.expect_success_on({0, 1, 2});
  expect_one_history();
}

TEST_F(Cluster, WithEtcdAnIsolatedCoordinatorStepsDownThoughItsHostHoldsAllState) {
  if (!has_etcd()) GTEST_SKIP() << "etcd is not installed";
  launch(1, start_etcd() + Words{"--replicas", "3"});
  const int former = coordinator_host();
  hosts().isolate(former);
  const int shrunk = job_.await_world(2);
  hosts().heal();
  job_.expect_exits({former}, 1);
  launch_node(former);
  job_.await_world(3, shrunk);
  job_.expect_success_on({0, 1, 2});
  EXPECT_EQ(job_.worlds(), (std::vector{3, 2, 3}));
  expect_one_history();
}

TEST_F(Cluster, ALinkBrokenOneWayBetweenTwoWorkersEvictsOne) {
  launch(1);
  hosts().block(1, 2);
  job_.await_world(2);
  job_.finish();
  const int survivor = job_[1].wait() == 0 ? 1 : 2;
  job_.expect_success_on({0, survivor});
  job_.expect_exits({3 - survivor}, 1);
  EXPECT_EQ(job_.worlds(), (std::vector{3, 2}));
}

TEST_F(Cluster, ChaosOnHostsAndLinksChangesNoBit) {
  Scenario job({.program = worker(400), .extra_args = {"--short-step-ms", "40", "--step-ms", "5"}});
  Process& command = job.start(
      Words{
          program("regroup"),      "chaos", "--seed",   "1",        "--hosts", "3",       "--kinds",
          "drop,reject,flap,lose", "-n",    "1",        "--faults", "5",       "--every", "2",
          "--heartbeat-timeout",   "1s",    "--result", "result",   "--json",  "--"} +
          job.config.program + job.config.extra_args,
      {{"TMPDIR", job.folder().path()}});
  EXPECT_EQ(command.wait(), 0);
  EXPECT_EQ(ChaosSummary(command).fired, 5);
  job.expect_reference_result();
}

}  // namespace
}  // namespace regroup::chaos
