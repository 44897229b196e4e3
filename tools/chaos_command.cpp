#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iterator>

#include "recovery/control/service.hpp"
#include "src/base/check.hpp"
#include "src/base/foreign_launchers.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/spill.hpp"
#include "tools/chaos/cluster.hpp"
#include "tools/commands.hpp"
#include "tools/report/journals.hpp"

namespace regroup::tools {
namespace {

namespace fs = std::filesystem;

std::string shell_word(std::string_view word) {
  constexpr auto plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789%+,-./:@_";
  if (!word.empty() && word.find_first_not_of(plain) == word.npos) return std::string(word);
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return quoted + "'";
}

/// The command line that repeats this run. It includes the seed and the options that came from the
/// environment, but not the job's key, which is a secret.
std::string replay_command(const ChaosArguments& arguments, std::uint64_t seed) {
  std::string line;
  for (const OptionSpec& spec : option_specs()) {
    const std::string_view value = read_variable(spec.variable);
    if (value.empty() || spec.variable == "REGROUP_JOB_KEY") continue;
    line += fmt::format("{}={} ", spec.variable, shell_word(value));
  }
  std::vector<std::string> words = arguments.typed;
  if (!arguments.seed) words.insert(words.begin() + 2, {"--seed", std::to_string(seed)});
  for (const std::string& word : words) line += shell_word(word) + ' ';
  line.pop_back();
  return line;
}

void check_files(const ChaosArguments& arguments) {
  const fs::path& result = arguments.result;
  require(!exists(result) || is_regular_file(result), "--result {} is not a file",
          quote(result.string()));
  if (arguments.expected.empty()) return;
  require(!result.empty(), "--expect needs a --result to compare with");
  require(is_regular_file(arguments.expected), "--expect {} is not a file",
          quote(arguments.expected.string()));
  require(!exists(result) || !equivalent(result, arguments.expected),
          "--result and --expect are the same file");
}

void choose_kinds(ChaosArguments& arguments) {
  using chaos::Kind;
  const bool has_hosts = arguments.hosts > 1;
  if (has_hosts && !arguments.has_kinds) {
    arguments.settings.mix.kinds = {
        {Kind::drop, 2}, {Kind::reject, 2}, {Kind::flap, 1}, {Kind::lose, 1}};
  }
  for (const auto& [kind, weight] : arguments.settings.mix.kinds) {
    require(has_hosts ? affects_whole_job(kind) && kind != Kind::pause : !affects_hosts(kind),
            "{} is for a job {} --hosts", to_string(kind), has_hosts ? "without" : "with");
    require(kind != Kind::outage || !arguments.settings.etcd.empty(), "outage needs --etcd");
  }
  require(has_hosts || arguments.settings.etcd.empty(), "--etcd is for a job with --hosts");
}

/// The folder is not a ScratchFolder, because later jobs would remove that and a failure's evidence
/// with it.
fs::path make_run_dir() {
  std::string name = fs::absolute(fs::temp_directory_path() / "regroup-chaos-XXXXXX");
  if (::mkdtemp(name.data()) == nullptr) throw_errno("cannot make " + name);
  return name;
}

/// The new folder in which the launch that began at `since` has saved, if it has made one.
std::optional<fs::path> emergency_folder(const fs::path& run_dir, std::int64_t since) {
  if (!is_directory(run_dir / trace::folder_name)) return std::nullopt;
  std::vector<std::string> flaws;
  std::set<std::int64_t, std::greater<>> launches;
  for (const report::JournalFile& journal : report::read_journals(run_dir, flaws)) {
    if (journal.identity.launch >= since) launches.insert(journal.identity.launch);
  }
  for (const std::int64_t launch : launches) {
    fs::path folder = fs::absolute(checkpoint::emergency_folder_name(launch));
    if (is_directory(folder)) return folder;
  }
  return std::nullopt;
}

/// Runs the job to its end, and again whenever a fault has made it stop with a checkpoint.
/// Returns its last exit status.
int run_until_done(RunArguments job, const chaos::Settings& settings, chaos::Summary& summary) {
  std::optional<chaos::Disk> disk;
  if (settings.max_faults > 0 && chaos::needs_disk(settings.mix)) {
    export_variables(job.variables);
    disk.emplace(Options::from_environment().checkpoint_dir);
  }
  while (true) {
    const std::int64_t launch = launch_stamp();
    chaos::ChaosDriver driver(settings, job.max_restarts, job.run_dir, disk ? &*disk : nullptr,
                              summary);
    job.variables[FaultBoard::variable] = driver.board();
    ++summary.launches;
    const int status = run(job, &driver);
    const bool may_stop = driver.finish();
    if (status == 0 || !summary.findings.empty()) return status;
    if ((status == 1 || status == 75) && driver.has_starved_start()) {
      ++summary.starved_starts;
      continue;
    }
    if (status == 1 && driver.has_struck_too_early()) {
      ++summary.failed_starts;
      continue;
    }
    if (status == 1 && driver.has_killed_after_last_call()) return status;
    const std::optional<fs::path> folder = emergency_folder(job.run_dir, launch);
    // A job that has a folder of its own finds the emergency folder by itself.
    if (folder && summary.checkpoint_dir.empty()) {
      job.variables["REGROUP_CHECKPOINT_DIR"] = summary.checkpoint_dir = *folder;
    }
    const std::int64_t saved = std::max(chaos::saved_step(summary.checkpoint_dir),
                                        folder ? chaos::saved_step(*folder) : 0);
    // A job that has lost a last copy, and has nothing newer to write, exits with 1.
    const bool has_fallen_back = status == 1 && (saved > 0 || driver.had_only_first_state()) &&
                                 driver.steps_at_risk() == INT64_MAX;
    if (may_stop && (status == 75 || has_fallen_back)) {
      summary.lags_on_disk = saved < summary.step;
      summary.fall_backs += has_fallen_back ? 1 : 0;
      if (summary.step - saved <= driver.steps_at_risk()) continue;
      summary.findings.push_back(
          {"loss", fmt::format("the job had committed step {}, and has saved step {}", summary.step,
                               saved)});
      return status;
    }
    summary.findings.push_back({"exit", fmt::format("the job exited with status {}", status)});
    return status;
  }
}

/// Runs the job with no fault and its own checkpoint folder, and moves its result to `expected`.
int run_fault_free(const ChaosArguments& arguments, const fs::path& expected,
                   chaos::Summary& summary) {
  RunArguments job = arguments.job;
  job.workers *= arguments.hosts;
  job.run_dir = expected.parent_path();
  constexpr const char* variable = "REGROUP_CHECKPOINT_DIR";
  const std::string inherited(read_variable(variable));
  if (job.variables.contains(variable) || !inherited.empty()) {
    fs::remove_all(job.run_dir / "checkpoints");
    job.variables[variable] = job.run_dir / "checkpoints";
  }
  chaos::Settings settings = arguments.settings;
  settings.max_faults = 0;
  chaos::Summary fault_free;
  log::info("running the job with no fault first");
  const int status = run_until_done(job, settings, fault_free);
  export_variables({{variable, inherited}});
  for (const chaos::Finding& finding : fault_free.findings) {
    summary.findings.push_back({finding.kind, "with no fault, " + finding.text});
  }
  if (!fault_free.findings.empty()) return status;
  require(fault_free.checkpoint_dir.empty() || fault_free.checkpoint_dir.string().starts_with(
                                                   job.run_dir.lexically_normal().string()),
          "the program has chosen the checkpoint folder {} itself, and would now resume from the "
          "run with no fault; empty it, and leave the choice to --checkpoint-dir or give --expect",
          quote(fault_free.checkpoint_dir.string()));
  require(is_regular_file(arguments.result), "the job has not written its --result {}",
          quote(arguments.result.string()));
  fs::copy_file(arguments.result, expected, fs::copy_options::overwrite_existing);
  fs::remove(arguments.result);
  return status;
}

/// Describes the first difference between the files. Returns an empty string if they are equal.
std::string difference_between(const fs::path& result, const fs::path& expected) {
  std::ifstream ours(result, std::ios::binary);
  std::ifstream theirs(expected, std::ios::binary);
  if (!ours || !theirs) return "cannot read " + quote((ours ? expected : result).string());
  using Bytes = std::istreambuf_iterator<char>;
  Bytes a(ours);
  Bytes b(theirs);
  std::uint64_t same = 0;
  for (; a != Bytes() && b != Bytes() && *a == *b; ++a, ++b) ++same;
  if (a == Bytes() && b == Bytes()) return {};
  return fmt::format("{} differs from the fault-free result, from byte {} on",
                     quote(result.string()), same);
}

/// Runs the job under faults, and compares its result with a fault-free one. Returns the job's exit
/// status.
int try_job(const ChaosArguments& arguments, chaos::Summary& summary) {
  fs::path expected = arguments.expected;
  // Or an old result could pass for new.
  if (!arguments.result.empty()) fs::remove(arguments.result);
  if (!arguments.result.empty() && expected.empty()) {
    expected = summary.run_dir / "calm" / "result";
    const int status = run_fault_free(arguments, expected, summary);
    if (!summary.findings.empty()) return status;
  }

  RunArguments job = arguments.job;
  job.run_dir = summary.run_dir;
  const std::int64_t first_launch = launch_stamp();
  const protocol::Time began = control_time();
  const int status = arguments.hosts == 1
                         ? run_until_done(job, arguments.settings, summary)
                         : chaos::run_on_hosts(arguments.hosts, job, arguments.settings, summary);
  summary.duration = control_time() - began;
  summary.read_journals(job.run_dir, first_launch);
  if (!summary.findings.empty()) return status;

  if (summary.failed_starts > 0 && summary.step == 0) {
    summary.findings.push_back({"exit", "a program that has no steps has not survived a fault"});
  }
  summary.compared = !expected.empty();
  const std::string difference =
      summary.compared ? difference_between(arguments.result, expected) : "";
  if (!difference.empty()) summary.findings.push_back({"divergence", difference});
  if (const chaos::Count total = summary.total(); total.fired == 0) {
    const char* why = total.withheld > 0
                          ? "the job could survive none; give it more ranks, copies or checkpoints"
                          : "the job ended too soon, or has no steps";
    summary.findings.push_back({"no fault", fmt::format("no fault has fired: {}", why)});
  }
  return status;
}

}  // namespace

int run(ChaosArguments arguments) {
  choose_kinds(arguments);
  arguments.settings.mix.validate();
  check_files(arguments);
  chaos::Summary summary;
  summary.seed = arguments.seed.value_or(std::stoull(random_key().substr(0, 7), nullptr, 16));
  summary.replay = replay_command(arguments, summary.seed);
  const bool is_temporary = arguments.job.run_dir.empty();
  summary.run_dir = is_temporary ? make_run_dir() : fs::absolute(arguments.job.run_dir);
  const auto discard_folder = [&] {
    std::error_code ignored;
    if (is_temporary) fs::remove_all(std::exchange(summary.run_dir, {}), ignored);
  };

  const Fd output(::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  if (arguments.json) ::dup2(STDERR_FILENO, STDOUT_FILENO);
  try {
    const int status = try_job(arguments, summary);
    require(status != 2 || summary.total().fired > 0, "the program reports wrong usage");
  } catch (const UsageError&) {
    discard_folder();
    throw;
  }
  ::dup2(output.get(), STDOUT_FILENO);

  if (summary.findings.empty()) discard_folder();
  arguments.json ? summary.print_json() : summary.print();
  return summary.findings.empty() ? 0 : 1;
}

}  // namespace regroup::tools
