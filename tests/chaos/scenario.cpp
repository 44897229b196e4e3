#include "tests/chaos/scenario.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <numeric>
#include <sstream>

#include "recovery/control/client.hpp"
#include "tests/support/ports.hpp"

namespace regroup::chaos {
namespace {

namespace fs = std::filesystem;

double field(const std::string& line, const char* key) {
  const std::size_t at = line.find(key);
  return at == std::string::npos ? 0 : std::strtod(line.c_str() + at + std::strlen(key), nullptr);
}

Commit parse_commit(const std::string& line) {
  const auto integer = [&](const char* key) { return static_cast<int>(field(line, key)); };
  return {integer("\"step\":"),     integer("\"generation\":"),  integer("\"rank\":"),
          integer("\"world\":"),    integer("\"pid\":"),         field(line, "\"loss\":"),
          field(line, "\"time\":"), integer("\"first_holder\":")};
}

int option(const Words& command, const std::string& name) {
  const auto found = std::find(command.begin(), command.end(), name);
  return found == command.end() ? 1 : std::stoi(found[1]);
}

/// The losses and the result of a run with no fault.
struct Reference {
  std::map<std::int64_t, double> losses;
  std::string result;
};

const Reference& reference_for(const Words& command) {
  static std::map<Words, Reference> known;
  if (const auto found = known.find(command); found != known.end()) return found->second;

  const int ranks = option(command, "--tp") * option(command, "--pp") *
                    std::lcm(option(command, "--cp"), option(command, "--ep"));
  Scenario job({.workers = ranks, .program = command});
  if (job.launch().wait() != 0) throw std::runtime_error("the reference run has failed");
  Reference& reference = known[command];
  for (const Commit& commit : job.commits()) reference.losses[commit.step] = commit.loss;
  reference.result = read_file(job.folder() / "result");
  return reference;
}

}  // namespace

Words worker(int steps, const Words& options) {
  return Words{program("chaos_worker"), "--steps", std::to_string(steps)} + options;
}

Words trainer(int steps, const Words& options) {
  return Words{program("regroup-train"), "--steps", std::to_string(steps), "--exact"} +
         Words{"--data", "text", "--log-dir", "steps", "--save", "result"} + options;
}

Words raw(const Words& arguments) { return Words{program("chaos_raw_worker")} + arguments; }

Scenario::Scenario(Config first) : config(std::move(first)) {
  fs::create_directory(folder_ / "steps");
  std::ofstream text(folder_ / "text");
  for (int i = 1; i <= 500; ++i) text << "The square of " << i << " is " << i * i << ".\n";
}

Process& Scenario::launch() {
  launcher_ = &start(config.prefix +
                     Words{program("regroup"), "run", "-n", std::to_string(config.workers),
                           "--max-restarts", std::to_string(config.restarts), "--run-dir", "run"} +
                     config.flags + Words{"--"} + config.program + config.extra_args);
  return *launcher_;
}

Process& Scenario::launcher() const {
  if (launcher_ == nullptr) throw std::logic_error("the scenario has not been launched");
  return *launcher_;
}

Process& Scenario::start_worker(const Environment& environment, const Words& prefix) {
  return start(prefix + config.program + config.extra_args, environment);
}

std::vector<Process*> Scenario::start_ranks() {
  std::vector<Process*> ranks(config.workers);
  for (int rank = 0; rank < config.workers; ++rank) ranks[rank] = &start_rank(rank);
  return ranks;
}

Process& Scenario::start_rank(int rank) {
  config.environment.emplace("WORLD_SIZE", std::to_string(config.workers));
  config.environment.emplace("MASTER_PORT", std::to_string(reserve_port()));
  return start_worker({{"RANK", std::to_string(rank)}});
}

Process& Scenario::add_worker(const Words& options, Environment environment) {
  std::string contact;
  await_while_running("the contact file", [&] {
    contact = read_file(folder_ / "run/contact");
    return contact.ends_with('\n');
  });
  std::string format;
  std::istringstream(contact) >> format >> environment["REGROUP_COORDINATOR"] >>
      environment["REGROUP_JOB_KEY"];
  environment.emplace("WORLD_SIZE", std::to_string(config.workers));
  for (std::size_t i = 0; i + 1 < config.flags.size(); i += 2) {
    if (config.flags[i] == "--spares") continue;
    std::string name = "REGROUP" + config.flags[i].substr(1);
    for (char& c : name) c = c == '-' ? '_' : static_cast<char>(std::toupper(c));
    environment.emplace(name, config.flags[i + 1]);
  }
  return start(config.program + config.extra_args + options, std::move(environment));
}

Process& Scenario::start(const Words& command, Environment environment) {
  environment.insert(config.environment.begin(), config.environment.end());
  environment.emplace("REGROUP_HEARTBEAT_TIMEOUT", "30s");
  environment.emplace("UCX_NET_DEVICES", "lo");
  if (!config.inject.empty()) environment.emplace("REGROUP_INJECT", config.inject);
  return processes_.emplace_back(command, environment, folder_);
}

int Scenario::ctl(const std::string& verb, const Words& arguments) {
  return start(Words{program("regroup"), "ctl", verb, "run"} + arguments).wait();
}

pid_t Scenario::signal_rank(int rank, int number) {
  const std::vector<Commit> all = commits();
  const auto latest =
      std::find_if(all.rbegin(), all.rend(), [&](const Commit& c) { return c.rank == rank; });
  for (const Process& process : processes_) {
    for (const pid_t pid : process.session()) {
      if (latest != all.rend() && pid == latest->pid && ::kill(pid, number) == 0) return pid;
    }
  }
  throw std::runtime_error("no living process has rank " + std::to_string(rank));
}

void Scenario::finish() { std::ofstream(folder_ / "finish").flush(); }

std::string Scenario::output() const {
  std::string text;
  for (const Process& process : processes_) text += process.output();
  return text;
}

void Scenario::await_while_running(const std::string& what,
                                   const std::function<bool()>& condition) {
  await(what, [&] {
    const bool ended = std::none_of(processes_.begin(), processes_.end(), [](Process& process) {
      return process.running() || !process.session().empty();
    });
    if (condition()) return true;
    if (ended) throw std::runtime_error("the job ended while the test waited for " + what);
    return false;
  });
}

void Scenario::await_output(std::string_view text, int times) {
  await_while_running("'" + std::string(text) + "'",
                      [&] { return occurrences(output(), text) >= times; });
}

void Scenario::await_journals(const std::string& what,
                              const std::function<bool(const Journals&)>& condition) {
  await_while_running(what, [&] {
    const Journals now = journals();
    return now.exist() && condition(now);
  });
}

void Scenario::await_member(int member) {
  await_journals("member " + std::to_string(member),
                 [&](const Journals& now) { return now.members().contains(member); });
}

void Scenario::await_culprit(const Culprit& culprit) {
  await_journals("the fault " + testing::PrintToString(culprit), [&](const Journals& now) {
    return std::ranges::count(now.culprits(), culprit) > 0;
  });
}

void Scenario::await_failover() {
  await_journals("a failover", [](const Journals& now) { return now.failovers() > 0; });
}

/// Asks the coordinator directly. To start `regroup status` at every poll would load the machine.
trace::Status Scenario::status() const {
  std::string format;
  std::string address;
  std::string key;
  std::istringstream(read_file(folder_ / "run/contact")) >> format >> address >> key;
  if (address.empty()) return {};
  return trace::parse_status(
      send_command(parse_address(address), {key, protocol::Command::Verb::status}).text);
}

void Scenario::await_status(const std::string& what,
                            const std::function<bool(const trace::Status&)>& condition) {
  await_while_running(what, [&] { return condition(status()); });
}

void Scenario::await_step(std::int64_t step) {
  await_while_running("step " + std::to_string(step), [&] { return last_step() >= step; });
}

int Scenario::await_world(int world, int generation) {
  int latest = 0;
  await_while_running("a world of " + std::to_string(world), [&] {
    const std::vector<Commit> all = commits();
    if (all.empty() || all.back().world != world || all.back().generation < generation)
      return false;
    latest = all.back().generation;
    const auto committed_recently = [&](int rank) {
      const auto last =
          std::find_if(all.rbegin(), all.rend(), [&](const Commit& c) { return c.rank == rank; });
      return last != all.rend() && last->generation == latest && last->world == world;
    };
    for (int rank = 0; rank < world; ++rank) {
      if (!committed_recently(rank)) return false;
    }
    return true;
  });
  return latest;
}

std::vector<Commit> Scenario::commits() const {
  std::vector<Commit> all;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / "steps")) {
    std::ifstream file(entry.path());
    for (std::string line; std::getline(file, line) && line.ends_with('}');) {
      all.push_back(parse_commit(line));
    }
  }
  std::stable_sort(all.begin(), all.end(),
                   [](const Commit& a, const Commit& b) { return a.time < b.time; });
  return all;
}

std::int64_t Scenario::last_step() const {
  std::int64_t last = 0;
  for (const Commit& commit : commits()) last = std::max(last, commit.step);
  return last;
}

std::vector<int> Scenario::worlds() const {
  std::vector<int> sizes;
  for (const Commit& commit : commits()) {
    if (sizes.empty() || sizes.back() != commit.world) sizes.push_back(commit.world);
  }
  return sizes;
}

std::set<pid_t> Scenario::pids_at(std::int64_t step) const {
  std::set<pid_t> pids;
  for (const Commit& commit : commits()) {
    if (commit.step == step) pids.insert(commit.pid);
  }
  return pids;
}

std::int64_t Scenario::saved_step() const {
  std::int64_t best = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder_.path())) {
    const std::string name = entry.path().filename();
    if (!entry.is_directory() || !name.starts_with("step-")) continue;
    Process verify({program("regroup"), "checkpoint", "verify", entry.path()}, {}, folder_);
    if (verify.wait() == 0) best = std::max<std::int64_t>(best, std::stoll(name.substr(5)));
  }
  return best;
}

void Scenario::expect_exit(int status) {
  EXPECT_EQ(launcher().wait(), status);
  EXPECT_EQ(launcher().session(), std::vector<pid_t>{}) << "processes are left";
  expect_injections_fired();
  expect_sound_history();
}

void Scenario::expect_success() {
  finish();
  expect_exit(0);
  if (launcher().wait() == 0) expect_reference_result();
}

void Scenario::expect_statuses(const std::vector<Process*>& workers,
                               const std::vector<int>& wanted) {
  finish();
  std::vector<int> statuses;
  statuses.reserve(workers.size());
  for (Process* process : workers) statuses.push_back(process->wait());
  EXPECT_EQ(statuses, wanted);
  expect_injections_fired();
  expect_sound_history();
}

void Scenario::expect_injections_fired() const {
  std::map<std::string, int> entries;
  std::istringstream list(config.inject);
  for (std::string entry; std::getline(list, entry, ';');) ++entries[entry];
  const std::string text = output();
  for (const auto& [entry, times] : entries) {
    EXPECT_GE(occurrences(text, phrase::injection + entry + '\n'), times)
        << entry << " never fired";
  }
}

void Scenario::expect_sound_history() const {
  expect_sound_history([this] { return !journals().decisions(strategy::roll_back).empty(); });
}

void Scenario::expect_sound_history(const std::function<bool()>& has_rolled_back) const {
  EXPECT_EQ(occurrences(output(), phrase::wrong_state), 0);
  std::map<pid_t, Commit> latest;
  std::set<std::int64_t> steps;
  for (const Commit& commit : commits()) {
    steps.insert(commit.step);
    const auto [entry, is_first] = latest.emplace(commit.pid, commit);
    const Commit previous = std::exchange(entry->second, commit);
    if (is_first || commit.step == previous.step + 1) continue;
    // A member may skip steps while it stands by as a spare, and repeat steps after a roll-back.
    const bool explained = commit.step > previous.step ? commit.generation > previous.generation + 1
                                                       : has_rolled_back();
    EXPECT_TRUE(explained && commit.generation > previous.generation)
        << "process " << commit.pid << " committed step " << commit.step << " after "
        << previous.step;
  }
  EXPECT_EQ(std::ssize(steps), steps.empty() ? 0 : *steps.rbegin()) << "some step was never logged";
}

void Scenario::expect_reference_result() const {
  Words command = config.program;
  const auto steps = std::find(command.begin(), command.end(), "--steps");
  ASSERT_NE(steps, command.end());
  if (steps[1] == "0") steps[1] = std::to_string(last_step());
  ASSERT_EQ(std::to_string(last_step()), steps[1]);

  const Reference& reference = reference_for(command);
  for (const Commit& commit : commits()) {
    ASSERT_EQ(commit.loss, reference.losses.at(commit.step))
        << "at step " << commit.step << " on rank " << commit.rank;
  }
  ASSERT_FALSE(reference.result.empty());
  EXPECT_TRUE(read_file(folder_ / "result") == reference.result) << "the results differ";
}

}  // namespace regroup::chaos
