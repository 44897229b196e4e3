#include <csignal>

#include "recovery/control/service.hpp"
#include "src/base/log.hpp"
#include "tools/commands.hpp"
#include "tools/job_selection.hpp"
#include "tools/launcher/run_folder.hpp"
#include "tools/metrics/server.hpp"

namespace regroup::tools {

int run(const CoordinatorArguments& arguments) {
  export_variables(arguments.variables);
  const Options options = Options::from_environment();
  raise_descriptor_limit();
  const sigset_t stop_signals = block_signals({SIGINT, SIGTERM});

  const Service service(arguments.listen, options.job_key, arguments.run_dir);
  const std::string address = to_string(service.address());
  std::optional<RunFolder> run_folder;
  if (!arguments.run_dir.empty()) {
    run_folder.emplace(arguments.run_dir, Contact{address, options.job_key});
  }
  std::optional<metrics::Server> metrics;
  if (arguments.metrics) {
    metrics.emplace(*arguments.metrics, [&] {
      return query_status({.coordinator = address, .job_key = options.job_key});
    });
  }
  log::info("the coordinator listens on {}", address);

  constexpr timespec pause{.tv_nsec = 50'000'000};
  while (::sigtimedwait(&stop_signals, nullptr, &pause) < 0) {
    const Service::Status status = service.status();
    if (!status.outcome) continue;
    const Terminated::Reason reason = status.outcome->reason;
    if (reason == Terminated::Reason::finished) return 0;
    return reason == Terminated::Reason::stopped && status.has_stepped ? 75 : 1;
  }
  log::info("the coordinator leaves the job to its members");
  return 1;
}

}  // namespace regroup::tools
