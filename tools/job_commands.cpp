// The commands that steer or show a running job: `ctl`, `status` and `metrics`.

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <thread>

#include "recovery/control/client.hpp"
#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "tools/commands.hpp"
#include "tools/launcher/run_folder.hpp"
#include "tools/launcher/scratch_folder.hpp"
#include "tools/metrics/exposition.hpp"
#include "tools/metrics/server.hpp"
#include "tools/report/text.hpp"
#include "tools/table.hpp"

namespace regroup::tools {
namespace {

using namespace std::chrono_literals;
using report::count_of;
using trace::Status;

/// How long --watch waits for a coordinator that does not answer, as during a failover.
constexpr Duration watch_timeout = 30s;

Options name_job(const JobSelection& selection) {
  Options named = read_selection(selection);
  if (!names_a_job(named)) named.run_dir = ScratchFolder::latest();
  return named;
}

std::string describe_mesh(const Status& status) {
  std::string text = count_of(status.world, "rank");
  if (status.world != status.wanted_world)
    text += fmt::format(" ({} at the start)", status.wanted_world);
  const char* separator = ": ";
  for (const char* axis : {"tp", "cp", "ep", "dp", "pp"}) {
    const auto size = status.mesh.find(axis);
    if (size == status.mesh.end()) continue;
    text += fmt::format("{}{}={}", std::exchange(separator, " "), axis, size->second);
  }
  return text;
}

std::string describe_margin(const Status& status) {
  if (status.member_losses < 0) return "no state is declared yet";
  if (status.member_losses == 0) return "no more: one loss may take the last copy of some state";
  return fmt::format("any {} at once, {}", count_of(status.member_losses, "member"),
                     status.host_losses > 0 ? "or any " + count_of(status.host_losses, "host")
                                            : "but no whole host");
}

std::string describe_cost(const Status& status) {
  if (status.checkpoint_step < 0) return "ends the job: it has no checkpoint";
  return fmt::format(
      "would redo {}, from the checkpoint of step {}",
      count_of(std::max<std::int64_t>(status.step - status.checkpoint_step, 0), "step"),
      status.checkpoint_step);
}

std::string describe_faults(const Status& status) {
  std::string counts = format_counts(status.faults);
  if (status.faults.empty()) return counts;
  return fmt::format("{}; {} in recoveries", counts, format_duration(status.recovery_time));
}

std::string remarks_on(const Status::Member& member) {
  std::string text = member.phase.empty() ? "" : "in " + member.phase;
  if (member.late <= Duration::zero()) return text;
  return fmt::format("{}{}straggler: {} late in {}", text, text.empty() ? "" : "; ",
                     format_duration(member.late), member.late_in);
}

void print_status(const Status& status) {
  std::vector<Row> summary{{"job", fmt::format("{}, after step {}, in generation {}", status.state,
                                               status.step, status.generation)},
                           {"mesh", describe_mesh(status)},
                           {"spares", std::to_string(status.spares)},
                           {"can lose", describe_margin(status)},
                           {"a greater loss", describe_cost(status)},
                           {"faults", describe_faults(status)}};
  if (!status.last_fault.empty()) summary.push_back({"last fault", status.last_fault});
  print_table(summary);

  std::vector<Status::Member> members = status.members;
  std::ranges::stable_sort(members, {},
                           [](const Status::Member& m) { return m.rank < 0 ? max_ranks : m.rank; });
  std::vector<Row> rows{{"RANK", "MEMBER", "STATE", "STEP", "HOST", "DEVICE", "PID", "SILENT"}};
  for (const Status::Member& member : members) {
    rows.push_back({member.rank < 0 ? "-" : std::to_string(member.rank),
                    std::to_string(static_cast<std::uint32_t>(member.member)), member.state,
                    member.rank < 0 ? "-" : std::to_string(member.step), member.host,
                    member.device.empty() ? "-" : member.device, std::to_string(member.pid),
                    format_duration(member.silence), remarks_on(member)});
  }
  fmt::print("\n");
  print_table(rows);
}

void show(const Status& status, const StatusArguments& arguments) {
  if (arguments.json) {
    fmt::print("{}\n", to_json(status));
  } else {
    const bool redraws = arguments.watch && ::isatty(STDOUT_FILENO) != 0;
    if (redraws) fmt::print("\x1b[H\x1b[2J");
    print_status(status);
    if (arguments.watch && !redraws) fmt::print("\n");
  }
  if (std::fflush(stdout) != 0) throw_errno("cannot write to standard output");
}

/// Returns once the job has ended.
void watch(const Options& named, const StatusArguments& arguments) {
  auto last_heard = std::chrono::steady_clock::now();
  for (bool is_over = false; !is_over;) {
    std::this_thread::sleep_for(arguments.interval);
    std::optional<Status> status;
    try {
      status = query_status(locate(named));
    } catch (const std::exception& error) {
      if (!named.run_dir.empty() && !RunFolder::has_contact(named.run_dir)) return;
      if (std::chrono::steady_clock::now() > last_heard + watch_timeout) throw;
      log::debug("{}", error.what());
      continue;
    }
    last_heard = std::chrono::steady_clock::now();
    show(*status, arguments);
    is_over = status->state == "ended";
  }
}

}  // namespace

int run(const CtlArguments& arguments) {
  const Options named = read_selection(arguments.job);
  require(names_a_job(named), "name the job by its run folder, --coordinator or --rendezvous");
  const protocol::Answer answer = send_command(locate(named), arguments.command);
  if (!answer.granted) throw std::runtime_error(answer.text);
  fmt::print("{}\n", log::printable(answer.text));
  return 0;
}

int run(const StatusArguments& arguments) {
  const Options named = name_job(arguments.job);
  show(query_status(locate(named)), arguments);
  if (arguments.watch) watch(named, arguments);
  return 0;
}

int run(const MetricsArguments& arguments) {
  const Options named = name_job(arguments.job);
  const auto query = [&] { return query_status(locate(named)); };
  if (!arguments.listen) {
    fmt::print("{}", metrics::expose(query()));
    return 0;
  }
  const sigset_t stop_signals = block_signals({SIGINT, SIGTERM});
  const metrics::Server server(*arguments.listen, query);
  int number = 0;
  ::sigwait(&stop_signals, &number);
  return 0;
}

}  // namespace regroup::tools
