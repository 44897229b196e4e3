// Runs our own jobs under `regroup chaos`, and checks that the command finds faults that are
// planted.

#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <sstream>

#include "tests/chaos/chaos_summary.hpp"
#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool is_sanitized = true;
#else
constexpr bool is_sanitized = false;
#endif

/// Leaves out the kinds of fault that take a timeout to detect.
const Words fast_faults{"--every", "2", "--kinds", "kill:6,crash,abort,leave,bitflip,poison"};

Process& start_chaos(Scenario& job, const Words& flags, const Environment& environment = {}) {
  Environment all{{"TMPDIR", job.folder().path()}};
  all.insert(environment.begin(), environment.end());
  return job.start(Words{program("regroup"), "chaos", "-n", std::to_string(job.config.workers)} +
                       flags + Words{"--"} + job.config.program + job.config.extra_args,
                   all);
}

/// The numbers that follow `key` in each line that has it, after `part`.
std::vector<long> numbers(const std::string& text, const std::string& part,
                          const std::string& key) {
  std::vector<long> found;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const std::size_t at = line.find('"' + key + "\":", line.find(part));
    if (at != std::string::npos) found.push_back(std::stol(line.substr(at + key.size() + 3)));
  }
  return found;
}

int kept_folders(const Scenario& job) {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(job.folder().path())) {
    count += entry.path().filename().string().starts_with("regroup-chaos-") ? 1 : 0;
  }
  return count;
}

/// Runs a job under `regroup chaos`, and expects the bits of a run with no fault.
ChaosSummary soak(int workers, const Words& mesh, const Words& flags,
                  const Environment& variables) {
  Scenario job({.workers = workers, .program = worker(40, mesh), .extra_args = {"--step-ms", "1"}});
  Process& command =
      start_chaos(job, fast_faults + flags + Words{"--result", "result", "--json"}, variables);
  EXPECT_EQ(command.wait(), 0);
  EXPECT_EQ(command.session(), std::vector<pid_t>{});
  EXPECT_EQ(kept_folders(job), 0);
  ChaosSummary summary(command);
  job.expect_sound_history([&] { return summary.strategies.contains(strategy::roll_back); });
  job.expect_reference_result();
  EXPECT_EQ(summary.fired, occurrences(command.output(), "regroup info: fault "));
  return summary;
}

TEST(Soaking, BurstsChangeNoBit) {
  const ChaosSummary summary = soak(6, {"--tp", "2"}, {"--seed", "1", "--replicas", "3"}, {});
  EXPECT_FALSE(summary.strategies.contains(strategy::roll_back));
  for (const std::string field :
       {"passed", "findings", "fired", "in_bursts", "points", "kinds", "in_recovery", "missed",
        "withheld", "overwhelming", "causes", "strategies", "launches", "step", "seconds",
        "compared", "seed", "replay", "run_dir"}) {
    EXPECT_THAT(summary.keys, testing::Contains(field));
  }
}

TEST(Soaking, BurstsChangeNoBitOverUcx) {
  soak(4, {"--ep", "2"}, {"--seed", "2", "--spares", "1"},
       {{"REGROUP_TRANSPORT", "ucx"}, {"HIGH_AVAILABILITY", "retry,recover"}});
}

TEST(Soaking, RollBacksChangeNoBit) {
  soak(4, {"--pp", "2"},
       saving + Words{"--seed", "3", "--replicas", "1", "--checkpoint-every", "3"}, {});
}

TEST(Soaking, AJobThatStopsIsResumed) {
  const ChaosSummary summary =
      soak(3, {}, saving + Words{"--seed", "4", "--faults", "4"}, {{"HIGH_AVAILABILITY", "dump"}});
  EXPECT_GT(summary.launches, 1);
}

TEST(Soaking, AJobWithNoFolderIsResumedFromTheOneThatItMakes) {
  Scenario job({.workers = 3, .program = worker(0)});
  Process& command = start_chaos(job, {"--seed", "1", "--kinds", "preempt,wipe,term", "--at",
                                       "random", "--every", "2", "--json"});
  command.await_output("fault 8:");
  job.finish();
  EXPECT_EQ(command.wait(), 0);
  EXPECT_GT(ChaosSummary(command).launches, 1);
  job.expect_reference_result();
}

TEST(Soaking, APauseExplainsTheKillOfALeaverThatItHasStopped) {
  const Words first_exit_lingers{"sh", "-c", R"(trap : TERM; "$@"; mkdir left && sleep 600; :)",
                                 "-"};
  Scenario job({.workers = 2, .program = first_exit_lingers + worker(0)});
  Process& command = start_chaos(
      job, {"--seed", "3", "--kinds", "term,pause", "--at", "random", "--faults", "2", "--burst",
            "1", "--every", "1", "--spares", "1", "--heartbeat-timeout", "3s"});
  job.config.program = worker(0);  // For the reference run.
  command.await_output("fault 1: term");
  command.await_output("fault 2: pause");
  command.await_output("ended by signal 9");
  job.finish();
  EXPECT_EQ(command.wait(), 0);
  job.expect_reference_result();
}

TEST(Soaking, AFailingDiskChangesNoBit) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can mount a disk";
  Scenario job({.workers = 3, .program = worker(0)});
  Process& command =
      start_chaos(job, saving + Words{"--checkpoint-every", "2", "--kinds", "full,readonly",
                                      "--every", "1", "--seed", "1"});
  command.await_output("No space left on device");
  command.await_output("Read-only file system");
  command.await_output("fault 2:");
  job.finish();
  EXPECT_EQ(command.wait(), 0);
  job.expect_reference_result();
  EXPECT_GT(job.saved_step(), 0);
}

TEST(ChaosCommand, FindsStepsThatAreRedoneThoughACopyIsLeft) {
  Scenario job({.workers = 2,
                .program = worker(60),
                .extra_args = {"--precision-at", "30", "--back-to", "10", "--step-ms", "5"}});
  Process& command = start_chaos(job, saving + Words{"--checkpoint-every", "10", "--kinds", "abort",
                                                     "--every", "1", "--burst", "1"});
  EXPECT_EQ(command.wait(), 1);
  EXPECT_THAT(command.output(), testing::HasSubstr("though a copy of all state was left"));
}

/// Expects that 30 recoveries add no descriptors, threads or mappings to a survivor or to the
/// launcher. scripts/campaign makes the same check over a thousand recoveries.
void expect_no_leak(const char* transport) {
  Scenario job({.workers = 3, .program = worker(0), .extra_args = {"--step-ms", "0"}});
  Process& command = start_chaos(job,
                                 {"--seed", "5", "--every", "1", "--burst", "1", "--kinds",
                                  "kill:3,abort,poison", "--survivor", "--run-dir", "run"},
                                 {{"REGROUP_TRANSPORT", transport}});
  command.await_output("fault 31:");
  job.finish();
  ASSERT_EQ(command.wait(), 0);
  const std::string record = read_file(job.folder() / "run/footprints.jsonl");
  for (const char* who : {"survivor", "launcher"}) {
    for (const char* what : {"descriptors", "threads", "mappings"}) {
      const std::vector<long> series = numbers(record, who, what);
      ASSERT_GE(series.size(), 30U);
      // A sanitizer maps more as its own records grow.
      const long slack = is_sanitized && what == std::string_view("mappings") ? series[0] : 0;
      EXPECT_LE(*std::min_element(series.end() - 8, series.end()),
                *std::max_element(series.begin(), series.begin() + 15) + slack)
          << "the " << who << "'s " << what << ": " << testing::PrintToString(series);
    }
  }
}

TEST(NoLeak, RecoveriesLeaveNothingBehind) { expect_no_leak("auto"); }
TEST(NoLeak, RecoveriesOverUcxLeaveNothingBehind) { expect_no_leak("ucx"); }

TEST(NoLeak, AMemberThatStandsByAndReturnsLeavesNoDescriptorsBehind) {
  constexpr int rounds = 10;
  Scenario job({.workers = 4,
                .restarts = rounds,
                .environment = {{"REGROUP_TRANSPORT", "ucx"}},
                .program = worker(0, {"--tp", "2"})});
  job.launch();
  int generation = job.await_world(4);
  const pid_t survivor = job.signal_rank(0, 0);
  std::vector<long> descriptors;
  for (int round = 0; round < rounds; ++round) {
    job.signal_rank(3, SIGKILL);
    generation = job.await_world(4, generation + 1);
    const std::filesystem::directory_iterator open("/proc/" + std::to_string(survivor) + "/fd");
    descriptors.push_back(std::distance(open, {}));
  }
  job.expect_success();
  EXPECT_LT(descriptors.back() - descriptors.front(), rounds / 2)
      << testing::PrintToString(descriptors);
}

TEST(ChaosCommand, FindsADeathThatIsNotItsOwnDoing) {
  Scenario job({.workers = 3, .inject = "crash@rank=1,step=5", .program = worker(0)});
  Process& command = start_chaos(job, {"--kinds", "abort"});
  EXPECT_EQ(command.wait(), 1);
  EXPECT_THAT(
      command.output(),
      testing::ContainsRegex("FAILED +process [0-9]+ \\(rank 1\\) .*, which no fault explains"));
  EXPECT_EQ(command.session(), std::vector<pid_t>{});
  EXPECT_EQ(kept_folders(job), 1);
}

TEST(ChaosCommand, FindsARankThatExitsEarly) {
  Scenario job({.workers = 3, .program = worker(0), .extra_args = {"--exit-at", "5"}});
  Process& command = start_chaos(job, {"--kinds", "abort", "--faults", "1"});
  EXPECT_EQ(command.wait(), 1);
  EXPECT_THAT(command.output(), testing::HasSubstr("(rank 2) exited with 0 before the job's end"));
}

TEST(ChaosCommand, FindsAJobThatStopsThoughItCouldGoOn) {
  // The program's own aborts use up the step's tries.
  Scenario job(
      {.workers = 2, .program = worker(0), .extra_args = {"--abort-at", "5", "--times", "9"}});
  Process& command = start_chaos(
      job, saving + Words{"--seed", "1", "--kinds", "abort", "--at", "vote", "--every", "1"});
  EXPECT_EQ(command.wait(), 1);
  EXPECT_THAT(command.output(), testing::HasSubstr("the job exited with status 75"));
  EXPECT_THAT(command.output(), testing::HasSubstr("started 1 time"));
}

TEST(ChaosCommand, LeavesQuietStepsAfterEachResume) {
  Scenario job({.workers = 2, .program = worker(200), .extra_args = {"--step-ms", "1"}});
  Process& command =
      start_chaos(job, saving + Words{"--seed", "4", "--kinds", "kill", "--every", "50", "--json"},
                  {{"HIGH_AVAILABILITY", "dump"}});
  EXPECT_EQ(command.wait(), 0);
  EXPECT_THAT(ChaosSummary(command).launches, testing::AllOf(testing::Gt(1), testing::Lt(12)));
}

TEST(ChaosCommand, DoesNotGetAHealthyDeviceRefused) {
  const Words on_own_device{"sh", "-c", R"(REGROUP_DEVICE_ID=gpu$LOCAL_RANK exec "$@")", "sh"};
  Scenario job({.workers = 2, .program = on_own_device + worker(0)});
  Process& command = start_chaos(job, {"--kinds", "kill", "--every", "1", "--burst", "1"});
  command.await_output("fault 9:");
  job.finish();
  EXPECT_EQ(command.wait(), 0);
}

TEST(ChaosCommand, RefusesToResumeFromTheRunWithNoFault) {
  Scenario job({.workers = 2, .program = Words{"env", "REGROUP_CHECKPOINT_DIR=own"} + worker()});
  Process& command = start_chaos(job, {"--result", "result"});
  EXPECT_EQ(command.wait(), 2);
  EXPECT_THAT(command.output(), testing::HasSubstr("has chosen the checkpoint folder"));
}

TEST(ChaosCommand, FindsAHang) {
  Scenario job({.workers = 2, .inject = "hang@step=1"});
  Process& command = start_chaos(job, {"--kinds", "abort", "--patience", "300ms"});
  EXPECT_EQ(command.wait(), 1);
  EXPECT_THAT(command.output(),
              testing::HasSubstr("has made no progress for 300 ms, after step 0"));
  EXPECT_EQ(command.session(), std::vector<pid_t>{});
}

TEST(ChaosCommand, FindsAWrongResultAndGivesACommandThatAShellReads) {
  Scenario job({.workers = 2, .program = worker(30), .extra_args = {"--step-ms", "1"}});
  std::ofstream(job.folder() / "it's $wrong") << "bits";
  const Words flags = fast_faults + Words{"--result", "result", "--expect", "it's $wrong"};
  Process& command = start_chaos(job, flags, {{"HIGH_AVAILABILITY", "retry, recover"}});
  EXPECT_EQ(command.wait(), 1);
  const std::string output = command.output();
  EXPECT_THAT(output,
              testing::HasSubstr("'result' differs from the fault-free result, from byte 0"));

  const std::string replay = output.substr(output.rfind('\n', output.size() - 2) + 1);
  EXPECT_THAT(replay, testing::ContainsRegex(
                          "^HIGH_AVAILABILITY='retry, recover' .* chaos --seed [0-9]+ -n 2"));
  Process& again = job.start({"sh", "-c", replay}, {{"TMPDIR", job.folder().path()}});
  EXPECT_EQ(again.wait(), 1);
  EXPECT_THAT(again.output(), testing::EndsWith(replay));
}

TEST(ChaosCommand, WithholdsWhatTheJobCannotSurviveUnlessReckless) {
  Scenario job({.workers = 2, .program = worker(30), .extra_args = {"--step-ms", "1"}});
  const Words kills{"--kinds", "kill", "--at", "vote", "--every", "1", "--replicas", "1"};
  Process& with_snapshots = start_chaos(job, kills + Words{"--faults", "3"});
  EXPECT_EQ(with_snapshots.wait(), 0);
  const Words flags = kills + no_snapshots;
  Process& careful = start_chaos(job, flags);
  EXPECT_EQ(careful.wait(), 1);
  EXPECT_THAT(careful.output(),
              testing::HasSubstr("no fault has fired: the job could survive none"));
  Process& reckless = start_chaos(job, flags + Words{"--reckless", "--burst", "1"});
  EXPECT_EQ(reckless.wait(), 1);
  EXPECT_THAT(reckless.output(), testing::HasSubstr("no copy is left"));
}

TEST(ChaosCommand, FollowsAProgramThatHasNoSteps) {
  Scenario job({.workers = 5, .program = {program("chaos_raw_worker"), "lists", "3"}});
  Process& command = start_chaos(
      job, {"--kinds", "kill", "--at", "collective", "--faults", "2", "--max-restarts", "0"});
  EXPECT_EQ(command.wait(), 0);
  EXPECT_THAT(command.output(), testing::ContainsRegex("\nkill +2 "));
}

TEST(ChaosCommand, DoesNotResumeAJobThatItWasToldToStop) {
  Scenario job({.workers = 3, .program = worker(0)});
  Process& command = start_chaos(job, saving + Words{"--kinds", "abort"});
  command.await_output("fault 1:");
  command.signal(SIGTERM);
  EXPECT_EQ(command.wait(), 1);
  EXPECT_THAT(command.output(), testing::HasSubstr("the command was interrupted"));
}

TEST(ChaosCommand, RefusesWrongUsage) {
  Scenario job({.workers = 2});
  for (const Words& flags : std::vector<Words>{{"--kinds", "maim"},
                                               {"--kinds", "hang", "--at", "random"},
                                               {"--patience", "0"},
                                               {"--expect", "text"},
                                               {"--result", "steps"},
                                               {"--result", "text", "--expect", "./text"},
                                               {"--result", "never written"},
                                               {"--nnodes", "2", "--node-rank", "0"}}) {
    EXPECT_EQ(start_chaos(job, flags).wait(), 2) << flags[0] << ' ' << flags[1];
  }
  EXPECT_EQ(kept_folders(job), 0);
}

}  // namespace
}  // namespace regroup::chaos
