#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "regroup/types.hpp"

namespace regroup {

/// Why a generation ended. Later releases may add causes.
enum class Cause : std::uint8_t {
  died,         ///< A process was killed, crashed, or left without finishing.
  frozen,       ///< A process missed its heartbeats.
  timeout,      ///< An operation outlasted its deadline.
  hung,         ///< A process lives, but its training thread is stuck.
  link,         ///< A connection broke, or carried damaged bytes.
  memory,       ///< Memory is damaged, or copies of the state disagree.
  device,       ///< A device has reported an error.
  application,  ///< The application called Job::abort().
  precision,    ///< The application called Job::roll_back().
  membership,   ///< Nothing failed: a member joins or leaves, or an operator gave a command.
  arithmetic,   ///< A device computes wrongly, or step after step gives a bad result.
};

REGROUP_API std::string_view to_string(Cause cause) noexcept;

struct Fault {
  Cause cause = Cause::died;
  Generation generation = 0;
  MemberId member = MemberId::none;  ///< The culprit, if one is known.
  Rank rank = -1;                    ///< The culprit's rank in `generation`, or -1.
  std::string evidence;
  /// Where this member was when it noticed the fault. Both are empty outside an operation.
  std::string group;
  std::string operation;
};

/// One line that names the culprit, the cause, and where the fault was noticed.
REGROUP_API std::string to_string(const Fault& fault);

/// A fault ended this generation. Protected state is untouched, and every operation throws this
/// again until Job::recover() has returned. Job::run() recovers by itself.
class REGROUP_API StepAborted : public std::runtime_error {
 public:
  explicit StepAborted(Fault fault);
  const Fault& fault() const noexcept { return *fault_; }

 private:
  std::shared_ptr<const Fault> fault_;
};

/// The caller's mistake. Nothing was sent, and the job is as it was.
class REGROUP_API UsageError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

/// This member's part in the job is over, and no retry can change that. It is not a
/// std::runtime_error, so that a loop which retries on runtime errors does not swallow it.
class REGROUP_API Terminated : public std::exception {
 public:
  /// Later releases may add reasons.
  enum class Reason : std::uint8_t {
    finished,    ///< The job finished without needing this member, a spare for instance.
    drained,     ///< This member was asked to leave, and has handed its rank over.
    stopped,     ///< The job stopped with a whole checkpoint. Run it again to resume.
    evicted,     ///< The job goes on without this member.
    refused,     ///< This member's groups, state or options differ from the job's.
    mismatch,    ///< Ranks disagreed on an operation.
    state_lost,  ///< Some state has no copy and no checkpoint left.
    failed,      ///< The job cannot go on, for the reason in what().
  };

  // NOLINTNEXTLINE(bugprone-throw-keyword-missing)
  Terminated(Reason reason, const std::string& message) : reason_(reason), message_(message) {}
  const char* what() const noexcept override { return message_.what(); }
  Reason reason() const noexcept { return reason_; }

  /// What the process should exit with: 0 if finished or drained, 75 if stopped, else 1.
  int exit_status() const noexcept;

 private:
  Reason reason_;
  std::runtime_error message_;  // A string whose copies cannot throw.
};

/// Runs `program` and returns the status that `main` should: 0 if it returns, 2 for a UsageError,
/// exit_status() for Terminated, and 1 for any other exception. Logs the exception's message.
REGROUP_API int guarded_main(const std::function<void()>& program) noexcept;

/// Likewise for a program that returns a status of its own, which then stands in place of 0.
template <class Program, std::same_as<int> = std::invoke_result_t<Program&>>
int guarded_main(Program program) noexcept {
  int status = 0;
  const int failure = guarded_main(std::function<void()>([&] { status = program(); }));
  return failure != 0 ? failure : status;
}

}  // namespace regroup
