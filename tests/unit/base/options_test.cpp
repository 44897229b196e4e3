#include "src/base/options.hpp"

#include <gmock/gmock.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "regroup/errors.hpp"
#include "src/base/foreign_launchers.hpp"
#include "src/base/units.hpp"
#include "tests/support/thrown.hpp"

namespace regroup {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

TEST(Units, ReadsDurationsAsPeopleTypeThem) {
  const std::map<std::string, Duration> cases{{"250ms", 250ms},
                                              {"5", 5s},
                                              {"0", 0s},
                                              {"0.1", 100ms},
                                              {"5 sec", 5s},
                                              {" 5S\r\n", 5s},
                                              {"1.5h", 90min},
                                              {".5s", 500ms},
                                              {"10 Minutes", 10min},
                                              {"10m", 10min},
                                              {"1m30s", 90s},
                                              {"1 h 30 min", 90min},
                                              {"2 days", 48h},
                                              {"7\u00b5s", 7us},
                                              {"5\u00a0s", 5s},
                                              {"+3s", 3s},
                                              {"1e-3", 1ms},
                                              {"010s", 10s},
                                              {"9223372036854775807ns", Duration::max()}};
  for (const auto& [text, expected] : cases) EXPECT_EQ(parse_duration(text), expected) << text;
}

TEST(Units, RefusesDoubtfulDurationsWithTheCause) {
  const std::map<std::string, std::string> cases{{"1,5s", "comma"},
                                                 {"-5s", "negative"},
                                                 {"\u22125s", "negative"},
                                                 {"", "a number"},
                                                 {"s", "a number"},
                                                 {"inf", "a number"},
                                                 {"nan", "a number"},
                                                 {".", "no digits"},
                                                 {"1m30", "'30' has no unit"},
                                                 {"1 000", "no unit"},
                                                 {"1.2.3s", "no unit"},
                                                 {"1:30", "':' is not a unit"},
                                                 {"0x10", "'x' is not"},
                                                 {"5 weeks", "'weeks'"},
                                                 {"30s1m", "large to small"},
                                                 {"1s1s", "large to small"},
                                                 {"1m-5s", "not a unit"},
                                                 {"1e99999", "out of range"},
                                                 {"1e30", "too large"},
                                                 {"9223372036854775808ns", "too large"}};
  for (const auto& each : cases) {
    EXPECT_THAT(message_of([&] { parse_duration(each.first); }),
                AllOf(HasSubstr(quote(each.first)), HasSubstr(each.second)));
  }
  EXPECT_LT(message_of([] { parse_duration(std::string(100'000, '9')); }).size(), 400U);
}

TEST(Units, ReadsSizesAsPeopleTypeThem) {
  const std::map<std::string, std::uint64_t> cases{{"0", 0},
                                                   {"4096", 4096},
                                                   {"8 bytes", 8},
                                                   {"64M", 64 << 20},
                                                   {"64m", 64 << 20},
                                                   {"1.5 GiB", 3U << 29},
                                                   {"2Gi", 1ULL << 31},
                                                   {"10kB", 10'000},
                                                   {"1MB", 1'000'000},
                                                   {"1.5e3", 1500},
                                                   {" 1 t ", 1ULL << 40},
                                                   {"18446744073709551615", UINT64_MAX}};
  for (const auto& [text, expected] : cases) EXPECT_EQ(parse_size(text), expected) << text;
}

TEST(Units, RefusesDoubtfulSizesWithTheCause) {
  const std::map<std::string, std::string> cases{
      {"1,024", "comma"},          {"1.000", "fraction"},
      {"1e-1", "fraction"},        {"-1", "negative"},
      {"1G512M", "more than one"}, {"3 blocks", "'blocks'"},
      {"16384P", "too large"},     {"18446744073709551616", "too large"}};
  for (const auto& each : cases) {
    EXPECT_THAT(message_of([&] { parse_size(each.first); }), HasSubstr(each.second)) << each.first;
  }
}

TEST(Units, ReadsOnlyPlainIntegersInRange) {
  EXPECT_EQ(parse_integer(" +010\r", 0, 10), 10);
  EXPECT_EQ(parse_integer("-3", -3, 0), -3);
  for (const char* text : {"", "+", "+-1", "1.0", "1,000", "1e3", "0x10", "4 4", "four"}) {
    EXPECT_THAT(message_of([&] { parse_integer(text, -9, 9999); }),
                HasSubstr("not a whole number"));
  }
  for (const char* text : {"-1", "10", "99999999999999999999"}) {
    EXPECT_THAT(message_of([&] { parse_integer(text, 0, 9); }), HasSubstr("between 0 and 9"));
  }
}

TEST(Units, FormatsToAboutThreeDigits) {
  const std::map<Duration, std::string> durations{
      {0s, "0 s"},        {12ns, "12 ns"},     {3200us, "3.2 ms"},
      {999'999us, "1 s"}, {1500ms, "1.5 s"},   {10min, "10 min"},
      {36h, "1.5 d"},     {-250ms, "-250 ms"}, {123'456us, "123 ms"}};
  for (const auto& [duration, text] : durations) EXPECT_EQ(format_duration(duration), text);
  const std::map<std::uint64_t, std::string> sizes{
      {0, "0 B"}, {1023, "1023 B"}, {1024, "1 KiB"}, {3U << 29, "1.5 GiB"}};
  for (const auto& [size, text] : sizes) EXPECT_EQ(format_size(size), text);
}

TEST(Units, ReadsBackWhatItFormats) {
  for (std::int64_t n = 1; n < INT64_MAX / 4; n = n * 3 / 2 + 1) {
    EXPECT_LE(std::abs(parse_duration(format_duration(Duration(n))).count() - n), n / 100) << n;
    EXPECT_LE(std::abs(static_cast<std::int64_t>(parse_size(format_size(n))) - n), n / 100) << n;
  }
}

TEST(Strategies, IgnoreCaseSpacesAndEmptyEntries) {
  EXPECT_EQ(Strategies::parse(""), Strategies{});
  EXPECT_EQ(Strategies::parse(" , ,"), Strategies{});
  EXPECT_EQ(Strategies::parse("dump"), (Strategies{false, false, false}));
  EXPECT_EQ(Strategies::parse(" Retry ,,RECOVER,\r"), (Strategies{true, true, false}));
  EXPECT_EQ(Strategies::parse("Elastic Training"), (Strategies{false, false, true}));
  for (int bits = 0; bits < 8; ++bits) {
    const Strategies each{(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0};
    EXPECT_EQ(Strategies::parse(to_string(each)), each);
  }
}

TEST(Strategies, RefuseAnUnknownWordByName) {
  EXPECT_THAT(message_of([] { Strategies::parse("dump, Recovr"); }), HasSubstr("'Recovr'"));
  EXPECT_THAT(message_of([] { Strategies::parse("dump retry"); }), HasSubstr("commas"));
  EXPECT_THAT(message_of([] { Strategies::parse("-"); }), HasSubstr("'-'"));
}

TEST(Addresses, AreAHostAndAPort) {
  EXPECT_EQ(parse_address(" node-7:80 ").host, "node-7");
  EXPECT_EQ(parse_address("[::1]:65535").host, "::1");
  EXPECT_EQ(to_string(parse_address("[::1]:65535")), "[::1]:65535");
  for (const char* text : {"node", ":80", "node:", "node:0", "node:65536", "::1:80", "a b:80",
                           "tcp://node:80", "[]:80"}) {
    EXPECT_THROW(parse_address(text), UsageError) << text;
  }
}

/// Gives each test an environment of its own.
class Environment : public testing::Test {
 protected:
  void TearDown() override { environ = original_; }

  void use(std::vector<std::string> variables) {
    variables_ = std::move(variables);
    pointers_.clear();
    for (std::string& variable : variables_) pointers_.push_back(variable.data());
    pointers_.push_back(nullptr);
    environ = pointers_.data();
  }

  Options read(std::vector<std::string> variables) {
    use(std::move(variables));
    return Options::from_environment();
  }

  std::string refusal_of(std::vector<std::string> variables) {
    return message_of([&] { validate(read(variables)); });
  }

 private:
  char** original_ = environ;
  std::vector<std::string> variables_;
  std::vector<char*> pointers_;
};

TEST_F(Environment, WithNothingSetTheJobIsThisProcess) {
  const Options options = read({"MASTER_ADDR=elsewhere", "MASTER_PORT=junk", "REGROUP_REPLICAS= "});
  validate(options);
  EXPECT_EQ(options.rank, 0);
  EXPECT_EQ(options.world_size, 1);
  EXPECT_EQ(options.master, "");
  EXPECT_EQ(options.replicas, 2);
}

TEST_F(Environment, SetsEveryOption) {
  const std::vector<std::string> variables{"HIGH_AVAILABILITY=retry",
                                           "REGROUP_COORDINATOR=localhost:7",
                                           "REGROUP_RENDEZVOUS=etcd://localhost:8/job",
                                           "REGROUP_ETCD_CA=ca.pem",
                                           "REGROUP_ETCD_CERT=cert.pem",
                                           "REGROUP_ETCD_KEY=key.pem",
                                           "REGROUP_JOB_KEY_FILE=/proc/sys/kernel/ostype",
                                           "REGROUP_JOB_KEY=0123456789abcdef",
                                           "REGROUP_RUN_DIR=~/run",
                                           "REGROUP_HOST_ID=rack 1",
                                           "REGROUP_DEVICE_ID=gpu0",
                                           "REGROUP_LOCAL_ADDR=10.0.0.2",
                                           "REGROUP_TRANSPORT=UCX",
                                           "REGROUP_INJECT=kill@rank=2",
                                           "REGROUP_REPLICAS=3",
                                           "REGROUP_MIN_WORLD_SIZE=2",
                                           "REGROUP_MAX_WORLD_SIZE=9",
                                           "REGROUP_HEARTBEAT_TIMEOUT=1s",
                                           "REGROUP_OP_TIMEOUT=2s",
                                           "REGROUP_JOIN_TIMEOUT=3s",
                                           "REGROUP_GRACE_PERIOD=4s",
                                           "REGROUP_CHECKPOINT_DIR=~/my runs\r",
                                           "REGROUP_CHECKPOINT_EVERY=20",
                                           "REGROUP_CHECKPOINT_KEEP=5",
                                           "REGROUP_CHECKPOINT_MEMORY=30",
                                           "REGROUP_RESUME_STEP=40",
                                           "REGROUP_VERIFY_STATE=off",
                                           "REGROUP_COMPARE_EVERY=7",
                                           "REGROUP_ORDERED_REDUCTIONS=on",
                                           "REGROUP_ABORT_TIMEOUT=5s",
                                           "REGROUP_REPLACE_STRAGGLERS=on",
                                           "REGROUP_WARM_SPARES=on",
                                           "RANK=3",
                                           "REGROUP_AUDIT_EVERY=0",
                                           "REGROUP_AUDIT_ROLL_BACK=on",
                                           "REGROUP_SPIKE_FACTOR=8",
                                           "REGROUP_MAX_SKIPS=6",
                                           "WORLD_SIZE=4",
                                           "MASTER_ADDR=::1",
                                           "MASTER_PORT=1234",
                                           "HOME=/home/ada"};
  ASSERT_EQ(variables.size(), option_specs().size() + 1);
  const Options options = read(variables);
  validate(options);
  EXPECT_EQ(options.strategies, (Strategies{true, false, false}));
  EXPECT_EQ(options.coordinator, "localhost:7");
  EXPECT_EQ(options.rendezvous, "etcd://localhost:8/job");
  EXPECT_EQ(options.etcd_ca, "ca.pem");
  EXPECT_EQ(options.etcd_cert, "cert.pem");
  EXPECT_EQ(options.etcd_key, "key.pem");
  EXPECT_EQ(options.job_key, "0123456789abcdef");
  EXPECT_EQ(options.run_dir, "/home/ada/run");
  EXPECT_EQ(options.host, "rack 1");
  EXPECT_EQ(options.device, "gpu0");
  EXPECT_EQ(options.local_addr, "10.0.0.2");
  EXPECT_EQ(options.transport, Transport::ucx);
  EXPECT_EQ(options.inject, "kill@rank=2");
  EXPECT_EQ(options.replicas, 3);
  EXPECT_EQ(options.min_world_size, 2);
  EXPECT_EQ(options.max_world_size, 9);
  EXPECT_EQ(options.heartbeat_timeout, 1s);
  EXPECT_EQ(options.op_timeout, 2s);
  EXPECT_EQ(options.join_timeout, 3s);
  EXPECT_EQ(options.grace_period, 4s);
  EXPECT_EQ(options.checkpoint_dir, "/home/ada/my runs");
  EXPECT_EQ(options.checkpoint_every, 20);
  EXPECT_EQ(options.checkpoint_keep, 5);
  EXPECT_EQ(options.checkpoint_memory, 30);
  EXPECT_EQ(options.resume_step, 40);
  EXPECT_FALSE(options.verify_state);
  EXPECT_EQ(options.compare_every, 7);
  EXPECT_EQ(options.audit_every, 0);
  EXPECT_TRUE(options.audit_roll_back);
  EXPECT_EQ(options.spike_factor, 8);
  EXPECT_EQ(options.max_skips, 6);
  EXPECT_TRUE(options.ordered_reductions);
  EXPECT_EQ(options.abort_timeout, 5s);
  EXPECT_TRUE(options.replace_stragglers);
  EXPECT_TRUE(options.warm_spares);
  EXPECT_EQ(options.rank, 3);
  EXPECT_EQ(options.world_size, 4);
  EXPECT_EQ(options.master, "[::1]:1234");
}

TEST_F(Environment, FindsRankZeroAtPyTorchsDefaults) {
  EXPECT_EQ(read({"RANK=1", "WORLD_SIZE=2"}).master, "127.0.0.1:29500");
  EXPECT_EQ(read({"RANK=1", "WORLD_SIZE=2", "MASTER_PORT=80"}).master, "127.0.0.1:80");
}

TEST_F(Environment, LeavesMasterPortToTorchrunsStore) {
  const auto master = [&](const char* local_size) {
    return read({"RANK=1", "WORLD_SIZE=4", "MASTER_ADDR=node", "MASTER_PORT=29500", local_size,
                 "TORCHELASTIC_USE_AGENT_STORE=True"})
        .master;
  };
  EXPECT_EQ(master("LOCAL_WORLD_SIZE=2"), "node:28487");
  EXPECT_EQ(master("LOCAL_WORLD_SIZE=4"), "127.0.0.1:28487");
}

TEST_F(Environment, NamesTheJobAfterALauncherThatHasAllOfItsRanks) {
  const auto name = [&](std::vector<std::string> variables) {
    variables.insert(variables.end(), {"SLURM_JOB_ID=7", "SLURM_STEP_ID=2"});
    use(std::move(variables));
    return foreign_job_name({}, 4);
  };
  EXPECT_EQ(name({"SLURM_STEP_NUM_TASKS=4"}), "Slurm's job '7.2'");
  EXPECT_EQ(name({"SLURM_STEP_NUM_TASKS=1"}), "Slurm's job '7'");
  EXPECT_EQ(name({"SLURM_STEP_NUM_TASKS=4", "MPI_LOCALNRANKS=1"}), "Slurm's job '7'");
  EXPECT_EQ(name({"PMIX_NAMESPACE=a@1", "OMPI_COMM_WORLD_SIZE=4"}), "Open MPI's job 'a@1'");
  EXPECT_EQ(name({"PMIX_NAMESPACE=a@1", "OMPI_COMM_WORLD_SIZE=2"}), "Slurm's job '7'");
  EXPECT_EQ(name({"TORCHELASTIC_RUN_ID=b"}), "torchrun's job 'b'");
  EXPECT_EQ(name({"TORCHELASTIC_RUN_ID=none"}), "Slurm's job '7'");
  EXPECT_EQ(name({"TORCHELASTIC_RUN_ID=b", "REGROUP_LAUNCHER=c"}), "");
}

TEST_F(Environment, TakesRanksFromPmi) {
  const Options options = read({"PMI_RANK=2", "PMI_SIZE=3"});
  EXPECT_EQ(options.rank, 2);
  EXPECT_EQ(options.world_size, 3);
}

TEST_F(Environment, RefusesToTrainAloneAmongSeveralNodes) {
  EXPECT_THROW(read({"PET_NNODES=2"}), UsageError);
}

TEST_F(Environment, OverridesApplyBeforeAForeignLaunchersVariablesAreTranslated) {
  EXPECT_THROW(
      read({"OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_SIZE=4", "OMPI_COMM_WORLD_LOCAL_SIZE=2"}),
      UsageError);
  EXPECT_EQ(read_options({{"MASTER_ADDR", "node"}}).master, "node:29500");
}

TEST_F(Environment, FindsRankZeroOnTheFirstOfSlurmsNodes) {
  const auto of = [&](const std::string& variable, const std::string& nodes = "a") {
    return read({variable, "SLURM_PROCID=3", "SLURM_NTASKS=4", "SLURM_JOB_NODELIST=" + nodes});
  };
  EXPECT_EQ(of("SLURM_NNODES=2").rank, 3);
  EXPECT_EQ(of("SLURM_NNODES=2").world_size, 4);
  EXPECT_EQ(of("SLURM_NNODES=2", "gpu-a,gpu-b").master, "gpu-a:29500");
  EXPECT_EQ(of("SLURM_NNODES=9", "r[2,4]n[07-09,12]-ib,login").master, "r2n07-ib:29500");
  EXPECT_EQ(of("SLURM_STEP_NODELIST=b").master, "b:29500");
  EXPECT_EQ(of("MASTER_ADDR=b").master, "b:29500");
  EXPECT_EQ(of("SLURM_NNODES=1").master, "127.0.0.1:29500");
  EXPECT_NE(of("SLURM_JOB_ID=7").master, of("SLURM_JOB_ID=8").master);
  EXPECT_EQ(of("WORLD_SIZE=1").rank, 0);
  EXPECT_THAT(message_of([&] { of("SLURM_NNODES=2", "gpu[1-"); }), HasSubstr("open bracket"));
  EXPECT_THAT(refusal_of({"SLURM_PROCID=4", "SLURM_NTASKS=4"}), HasSubstr("SLURM_PROCID: "));
}

TEST_F(Environment, PrefersOpenMpiToTheSlurmThatStartedIt) {
  std::vector<std::string> variables{"OMPI_COMM_WORLD_RANK=5", "OMPI_COMM_WORLD_SIZE=8",
                                     "OMPI_COMM_WORLD_LOCAL_SIZE=4", "SLURM_PROCID=1",
                                     "SLURM_NTASKS=2"};
  EXPECT_THAT(refusal_of(variables), HasSubstr("MASTER_ADDR"));
  variables.emplace_back("SLURM_JOB_NODELIST=n[1-2]");
  const Options options = read(variables);
  EXPECT_EQ(options.rank, 5);
  EXPECT_EQ(options.world_size, 8);
  EXPECT_EQ(options.master, "n1:29500");
}

TEST_F(Environment, ACoordinatorAndNoRankMakeASpare) {
  const Options options = read({"REGROUP_COORDINATOR=localhost:7", "REGROUP_MIN_WORLD_SIZE=2"});
  validate(options);
  EXPECT_EQ(options.rank, std::nullopt);
}

TEST_F(Environment, NamesTheVariableThatItCannotRead) {
  for (const std::string variable :
       {"HIGH_AVAILABILITY=yes", "REGROUP_COORDINATOR=localhost", "REGROUP_TRANSPORT=tcp",
        "REGROUP_REPLICAS=0", "REGROUP_REPLICAS=4294967298", "REGROUP_OP_TIMEOUT=0",
        "REGROUP_HEARTBEAT_TIMEOUT=1,5s", "REGROUP_GRACE_PERIOD=400d", "REGROUP_CHECKPOINT_KEEP=0",
        "REGROUP_CHECKPOINT_EVERY=10min", "MASTER_ADDR=localhost:80", "MASTER_PORT=70000"}) {
    EXPECT_THAT(refusal_of({variable, "RANK=0", "WORLD_SIZE=1"}),
                testing::StartsWith(variable.substr(0, variable.find('=')) + ": "));
  }
  EXPECT_THAT(refusal_of({"REGROUP_JOB_KEY=secret" + std::string(300, 'x')}),
              AllOf(HasSubstr("255"), Not(HasSubstr("secret"))));
  EXPECT_THAT(refusal_of({"REGROUP_JOB_KEY=secret"}),
              AllOf(HasSubstr("needs 16 or more"), Not(HasSubstr("secret"))));
}

TEST_F(Environment, ReadsAKeyFileAsEditorsSaveIt) {
  const std::string path = testing::TempDir() + "key-" + std::to_string(::getpid());
  const std::string key = "0123456789abcdef";
  for (const std::string& saved : {key, key + "\n", key + "\r\n", "\xef\xbb\xbf" + key + "\r\n"}) {
    std::ofstream(path) << saved;
    EXPECT_EQ(read({"REGROUP_JOB_KEY_FILE=" + path}).job_key, key);
  }
  std::ofstream(path) << "\xff\xfe" << key;
  EXPECT_THAT(refusal_of({"REGROUP_JOB_KEY_FILE=" + path}), HasSubstr("byte-order mark"));
  std::filesystem::remove(path);
}

TEST_F(Environment, RefusesOptionsThatContradictEachOther) {
  EXPECT_THAT(refusal_of({"WORLD_SIZE=4"}), HasSubstr("RANK is not set"));
  EXPECT_THAT(refusal_of({"RANK=4", "WORLD_SIZE=4"}), HasSubstr("rank 4 is not below"));
  EXPECT_THAT(refusal_of({"REGROUP_CHECKPOINT_EVERY=5"}), HasSubstr("--checkpoint-dir"));
  EXPECT_THAT(refusal_of({"REGROUP_MIN_WORLD_SIZE=2"}), HasSubstr("below its minimum"));
  EXPECT_THAT(refusal_of({"RANK=0", "WORLD_SIZE=4", "REGROUP_MAX_WORLD_SIZE=3"}),
              HasSubstr("above its maximum"));
  EXPECT_THAT(refusal_of({"REGROUP_MIN_WORLD_SIZE=4", "REGROUP_MAX_WORLD_SIZE=3"}),
              HasSubstr("above the maximum"));
}

TEST(Options, AreValidatedWhenSetInCode) {
  EXPECT_THAT(message_of([] { validate({.replicas = 0}); }), HasSubstr("Options::replicas"));
  EXPECT_THAT(message_of([] { validate({.op_timeout = Duration::max()}); }),
              HasSubstr("op_timeout"));
  EXPECT_THAT(message_of([] { validate({.master = "node"}); }), HasSubstr("HOST:PORT"));
  EXPECT_THAT(message_of([] { validate({.rank = -1}); }), HasSubstr("Options::rank"));
  EXPECT_THAT(message_of([] { validate({.world_size = 2}); }), HasSubstr("address"));
  EXPECT_THAT(message_of([] { validate({.rank = std::nullopt}); }), HasSubstr("address"));
}

TEST(Options, HaveFlagsThatMirrorTheirVariables) {
  for (const OptionSpec& spec : option_specs()) {
    if (spec.flag.empty()) continue;
    std::string expected = to_lower(spec.variable);
    std::ranges::replace(expected, '_', '-');
    EXPECT_EQ("regroup" + std::string(spec.flag.substr(1)), expected);
  }
}

TEST_F(Environment, TakesStrategiesFromMindSpeedsFlags) {
  Options options = read({});
  options.apply({});
  EXPECT_EQ(options.strategies, Strategies{});
  options.apply({.distributed_optimizer_no_replica = true});
  EXPECT_EQ(options.strategies, Strategies{});
  EXPECT_EQ(options.replicas, 1);
  const auto strategies_for = [&](MindSpeedFlags flags) {
    flags.enable_high_availability = true;
    options.apply(flags);
    return to_string(options.strategies);
  };
  EXPECT_EQ(strategies_for({}), "dump");
  EXPECT_EQ(strategies_for({.enable_hbmfault_repair = true}), "dump,retry");
  EXPECT_EQ(strategies_for({.enable_worker_reboot = true}), "dump,recover");
  EXPECT_EQ(strategies_for({.enable_elastic_training = true}), "dump,elastic-training");

  options = read({"HIGH_AVAILABILITY=recover"});
  EXPECT_EQ(strategies_for({.enable_elastic_training = true}), "dump,recover");
}

TEST(Options, RefuseMindSpeedsFlagsWithoutTheMainOne) {
  EXPECT_THAT(message_of([] { Options().apply({.enable_hbmfault_repair = true}); }),
              HasSubstr("--enable-hbmfault-repair needs --enable-high-availability"));
  EXPECT_THROW(Options().apply({.enable_worker_reboot = true}), UsageError);
  EXPECT_THROW(Options().apply({.enable_elastic_training = true}), UsageError);
}

TEST_F(Environment, WarnsOnceOfEachMistypedVariable) {
  testing::GTEST_FLAG(death_test_style) =
      "threadsafe";  // A fresh process, which has not warned yet.
  const auto read_twice = [&] {
    for (int i = 0; i < 2; ++i) {
      read({"REGROUP_REPLICA=1", "REGROUP_BIN=x", "regroup_op_timeout=1", "REGROUP_WORLD_SIZE=2",
            "REGROUPED=1", "REGROUP_LOG_LEVEL=info"});
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(read_twice(), testing::ExitedWithCode(0),
              "^[^\n]*REGROUP_REPLICA is unknown[^\n]* REGROUP_REPLICAS\n"
              "[^\n]*regroup_op_timeout is unknown[^\n]* REGROUP_OP_TIMEOUT\n"
              "[^\n]*REGROUP_WORLD_SIZE is unknown[^\n]* WORLD_SIZE\n$");
}

}  // namespace
}  // namespace regroup
