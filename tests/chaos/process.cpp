#include "tests/chaos/process.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>

#include "src/base/posix.hpp"

namespace regroup::chaos {
namespace {

namespace fs = std::filesystem;

constexpr auto await_timeout = std::chrono::minutes(1);
constexpr int poll_ms = 5;
constexpr std::size_t most_printed_bytes = 12'000;

Words environment_with(Environment environment) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const std::string name = text.substr(0, text.find('='));
    const bool ours = name.starts_with("REGROUP_") || name.starts_with("MASTER_") ||
                      name == "RANK" || name == "WORLD_SIZE" || name == "HIGH_AVAILABILITY";
    if (!ours || name == "REGROUP_UCX_LIBRARY")
      environment.emplace(name, std::getenv(name.c_str()));
  }
  Words entries;
  for (const auto& [name, value] : environment) entries.emplace_back(name + '=').append(value);
  return entries;
}

std::vector<char*> pointers_to(const Words& words) {
  std::vector<char*> pointers;
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

/// An exception in flight counts too, because GoogleTest has not yet recorded it as a failure.
bool test_has_failed() { return testing::Test::HasFailure() || std::uncaught_exceptions() > 0; }

}  // namespace

Words operator+(Words front, const Words& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

std::string program(std::string_view name) {
  const fs::path beside_tests = fs::read_symlink("/proc/self/exe").parent_path();
  return fs::exists(beside_tests / name) ? beside_tests / name
                                         : beside_tests.parent_path().parent_path() / "bin" / name;
}

std::string read_file(const fs::path& file) {
  std::ostringstream text;
  text << std::ifstream(file, std::ios::binary).rdbuf();
  return text.str();
}

int occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

void await(std::string_view what, const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + await_timeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error("gave up waiting for " + std::string(what));
    }
    ::poll(nullptr, 0, poll_ms);
  }
}

Folder::Folder() {
  std::string name = fs::temp_directory_path() / "regroup chaos XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) throw_errno("cannot make " + name);
  path_ = name;
}

Folder::~Folder() {
  std::error_code ignored;
  if (!test_has_failed()) fs::remove_all(path_, ignored);
}

Process::Process(const Words& command, const Environment& environment, const Folder& folder) {
  for (const auto& [name, value] : environment) title_.append(name + "='").append(value + "' ");
  for (const std::string& word : command) title_ += word + ' ';
  title_ += "in " + folder.path().string();

  std::string name = folder / "output-XXXXXX";
  const Fd output(::mkostemp(name.data(), O_APPEND | O_CLOEXEC));
  if (!output) throw_errno("cannot make " + name);
  output_ = name;

  const Words variables = environment_with(environment);
  const std::vector<char*> argv = pointers_to(command);
  const std::vector<char*> envp = pointers_to(variables);
  pid_ = ::fork();
  if (pid_ < 0) throw_errno("cannot fork");
  if (pid_ > 0) return;

  // If the test is killed, the command gets SIGINT. A launcher then ends its workers too.
  ::setsid();
  std::signal(SIGINT, SIG_DFL);
  ::prctl(PR_SET_PDEATHSIG, SIGINT);
  ::dup2(output.get(), STDOUT_FILENO);
  ::dup2(output.get(), STDERR_FILENO);
  if (::chdir(folder.path().c_str()) == 0) ::execvpe(argv[0], argv.data(), envp.data());
  ::_exit(127);
}

Process::~Process() {
  signal(SIGKILL);
  for (const pid_t left : session()) ::kill(left, SIGKILL);
  if (!status_) ::waitpid(pid_, nullptr, 0);
  if (!test_has_failed()) return;
  const std::string text = output();
  std::cout << "--- " << title_ << '\n'
            << text.substr(text.size() - std::min(text.size(), most_printed_bytes)) << std::flush;
}

void Process::signal(int number) {
  if (running()) ::kill(pid_, number);
}

bool Process::running() {
  int status = 0;
  if (!status_ && ::waitpid(pid_, &status, WNOHANG) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return !status_;
}

int Process::wait() {
  await("the command to end", [&] { return !running(); });
  return status_.value_or(-1);
}

void Process::await_output(std::string_view text, int times) {
  const std::string what = "'" + std::string(text) + "' in the output";
  await(what, [&] {
    const bool ended = !running();
    if (occurrences(output(), text) >= times) return true;
    if (ended) throw std::runtime_error("the command ended with no " + what);
    return false;
  });
}

std::vector<pid_t> Process::session() const {
  std::vector<pid_t> pids;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    const auto pid = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    if (pid <= 0 || ::getsid(pid) != pid_) continue;
    const std::string stat = read_file(entry.path() / "stat");
    if (!stat.empty() && stat.find(") Z ") == std::string::npos) pids.push_back(pid);
  }
  return pids;
}

}  // namespace regroup::chaos
