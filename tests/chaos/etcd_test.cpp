// Jobs that meet through a real etcd, which each test starts on loopback.

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <csignal>
#include <fstream>

#include "recovery/control/client.hpp"
#include "recovery/control/etcd_lease_store.hpp"
#include "tests/chaos/scenario.hpp"
#include "tests/support/ports.hpp"

namespace regroup::chaos {
namespace {

using namespace std::chrono_literals;

/// A word of the job's key, which must never appear in a log.
const std::string secret = "secret";

class WithEtcd : public testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(REGROUP_ETCD)) GTEST_SKIP() << "scripts/setup has found no etcd";
    job.config = {.workers = 3,
                  .environment = {{"WORLD_SIZE", "3"}, {"REGROUP_HEARTBEAT_TIMEOUT", "2s"}},
                  .program = worker(0)};
    options.job_key = job.config.environment["REGROUP_JOB_KEY"] = "a " + secret + " of this test";
  }

  void start_etcd(int count, const Words& tls = {}) {
    Words clients;
    Words peers;
    Words cluster;
    for (int i = 0; i < count; ++i) {
      clients.push_back(fmt::format("127.0.0.1:{}", reserve_port()));
      peers.push_back(fmt::format("http://127.0.0.1:{}", reserve_port()));
      cluster.push_back(fmt::format("etcd{}={}", i, peers[i]));
    }
    for (int i = 0; i < count; ++i) {
      const std::string url = (tls.empty() ? "http://" : "https://") + clients[i];
      servers.push_back(
          &job.start(Words{REGROUP_ETCD, "--name", fmt::format("etcd{}", i), "--listen-client-urls",
                           url, "--advertise-client-urls", url, "--listen-peer-urls", peers[i],
                           "--initial-advertise-peer-urls", peers[i], "--initial-cluster",
                           fmt::format("{}", fmt::join(cluster, ",")), "--unsafe-no-fsync",
                           "--heartbeat-interval", "50", "--election-timeout", "500"} +
                     tls));
    }
    options.rendezvous = fmt::format("etcd://{}/job", fmt::join(clients, ","));
    job.config.environment["REGROUP_RENDEZVOUS"] = options.rendezvous;
    await("etcd", [&] { return answers(options); });
  }

  static bool answers(const Options& options) try {
    EtcdLeaseStore(options).leadership();
    return true;
  } catch (const Etcd::Unavailable&) {
    return false;
  }

  /// Rank 0 has won the election by the time that the others start.
  void start_ranks() {
    for (int rank = 0; rank < 3; ++rank) {
      ranks.push_back(&job.start_worker({{"RANK", std::to_string(rank)}}));
      await("a coordinator", [&] { return EtcdLeaseStore(options).leadership().has_value(); });
    }
    job.await_world(3);
  }

  void expect_finish(const std::vector<Process*>& living) {
    job.finish();
    for (Process* process : living) EXPECT_EQ(process->wait(), 0);
    job.expect_sound_history();
    job.expect_reference_result();
  }

  void certify(const std::string& name, const Words& signer) {
    const Words request{"openssl",
                        "req",
                        "-x509",
                        "-newkey",
                        "ec",
                        "-pkeyopt",
                        "ec_paramgen_curve:P-256",
                        "-nodes",
                        "-subj",
                        "/CN=" + name,
                        "-keyout",
                        name + ".key",
                        "-out",
                        name + ".pem",
                        "-addext",
                        "subjectAltName=IP:127.0.0.1"};
    ASSERT_EQ(job.start(request + signer).wait(), 0);
  }

  Scenario job;
  Options options;
  std::vector<Process*> servers;
  std::vector<Process*> ranks;
};

TEST_F(WithEtcd, AJobOutlivesAServerAndItsCoordinator) {
  start_etcd(3);
  start_ranks();
  servers[0]->signal(SIGKILL);
  ranks[0]->signal(SIGKILL);
  const int generation = job.await_world(2);
  Process& newcomer = job.start_worker({});
  job.await_world(3, generation + 1);
  EXPECT_EQ(send_command(options, {.verb = protocol::Command::Verb::proceed}).text,
            "the job is not paused");
  expect_finish({ranks[1], ranks[2], &newcomer});
  EXPECT_FALSE(EtcdLeaseStore(options).record());
}

TEST_F(WithEtcd, ASilentCoordinatorIsReplacedAndChangesNothingWhenItWakes) {
  start_etcd(1);
  job.config.environment["REGROUP_REPLICAS"] = "3";  // Alone, it could go on.
  start_ranks();
  ranks[0]->signal(SIGSTOP);
  job.await_world(2);
  ranks[0]->signal(SIGCONT);
  EXPECT_NE(ranks[0]->wait(), 0);
  expect_finish({ranks[1], ranks[2]});
  EXPECT_EQ(job.worlds(), (std::vector{3, 2}));
}

TEST_F(WithEtcd, TrainingGoesOnWhileEtcdIsDownAndARecoveryWaitsForEtcd) {
  start_etcd(1);
  job.config.environment.insert(with_run_folder.begin(), with_run_folder.end());
  start_ranks();
  servers[0]->signal(SIGSTOP);
  job.await_output("cannot use etcd");
  job.await_step(job.last_step() + 20);
  ranks[2]->signal(SIGKILL);
  job.await_culprit({Cause::died, 2, 3});
  EXPECT_EQ(job.worlds(), std::vector{3});
  servers[0]->signal(SIGCONT);
  job.await_world(2);
  expect_finish({ranks[0], ranks[1]});
}

TEST_F(WithEtcd, ALaterTermFencesAnEarlierOne) {
  start_etcd(1);
  options.heartbeat_timeout = 60s;
  EtcdLeaseStore first(options);
  EtcdLeaseStore second(options);
  ASSERT_TRUE(first.campaign({}, "127.0.0.1:1"));
  EXPECT_FALSE(second.campaign(second.record(), "127.0.0.1:2"));

  second.vacate(second.leadership().value());
  const auto stale = second.record();
  EXPECT_TRUE(first.amend({1, 1, {MemberId{1}}}));
  EXPECT_FALSE(second.campaign(stale, "127.0.0.1:2"));
  EXPECT_EQ(second.campaign(second.record(), "127.0.0.1:2"),
            (protocol::EpochRecord{2, 1, {MemberId{1}}}));
  EXPECT_FALSE(first.amend({1, 2, {MemberId{1}}}));
  EXPECT_FALSE(first.renew());
  first.resign(true);
  EXPECT_TRUE(second.renew());
  EXPECT_EQ(second.leadership().value().lineage, second.record().value().lineage);
}

TEST_F(WithEtcd, ARecordThatHasALeaderIsNotErasedAsAKilledJobs) {
  start_etcd(1);
  options.heartbeat_timeout = 60s;
  EtcdLeaseStore first(options);
  EtcdLeaseStore late(options);
  ASSERT_FALSE(late.leadership());
  ASSERT_TRUE(first.campaign({}, "127.0.0.1:1"));
  late.erase(late.record().value());
  ASSERT_TRUE(late.record());

  late.vacate(late.leadership().value());
  late.erase(late.record().value());
  EXPECT_FALSE(late.record());
}

TEST_F(WithEtcd, TlsChecksBothSides) {
  certify("ca", {});
  certify("untrusted", {});
  for (const char* name : {"server", "client"})
    certify(name, {"-CA", "ca.pem", "-CAkey", "ca.key"});
  options.etcd_ca = job.config.environment["REGROUP_ETCD_CA"] = job.folder() / "ca.pem";
  options.etcd_cert = job.config.environment["REGROUP_ETCD_CERT"] = job.folder() / "client.pem";
  options.etcd_key = job.config.environment["REGROUP_ETCD_KEY"] = job.folder() / "client.key";
  start_etcd(1, {"--cert-file", "server.pem", "--key-file", "server.key", "--client-cert-auth",
                 "--trusted-ca-file", "ca.pem"});

  Options wrong = options;
  wrong.etcd_ca = job.folder() / "untrusted.pem";
  EXPECT_FALSE(answers(wrong));
  wrong = options;
  wrong.etcd_cert = wrong.etcd_key = "";
  EXPECT_FALSE(answers(wrong));
  wrong.etcd_cert = options.etcd_cert;
  wrong.etcd_key = job.folder() / "untrusted.key";
  EXPECT_THROW(answers(wrong), UsageError);

  job.config.environment.erase("REGROUP_JOB_KEY");
  job.config.environment["REGROUP_JOB_KEY_FILE"] = "key";
  std::ofstream(job.folder() / "key") << options.job_key << '\n';
  start_ranks();
  EXPECT_EQ(send_command(options, {.verb = protocol::Command::Verb::drain, .rank = 1}).granted,
            true);
  job.await_world(2);
  expect_finish(ranks);
  EXPECT_EQ(occurrences(job.output(), secret), 0);
}

}  // namespace
}  // namespace regroup::chaos
