#include "tools/run_command.hpp"

#include <cstdlib>

#include "recovery/control/leader_elector.hpp"
#include "src/base/check.hpp"
#include "src/base/foreign_launchers.hpp"
#include "src/base/log.hpp"
#include "src/base/network_interface.hpp"
#include "src/base/units.hpp"
#include "src/base/user_key.hpp"
#include "src/failpoint/injection.hpp"
#include "src/trace/format.hpp"
#include "tools/launcher/launcher.hpp"
#include "tools/launcher/rendezvous.hpp"
#include "tools/launcher/scratch_folder.hpp"

namespace regroup::tools {
namespace {

void check_sizes(const RunArguments& arguments) {
  require(arguments.workers + arguments.spares <= RunArguments::max_processes,
          "{} workers and {} spares are past the limit of {} processes on one machine",
          arguments.workers, arguments.spares, RunArguments::max_processes);
  require(arguments.max_nodes * arguments.workers <= max_ranks,
          "{} nodes of {} workers are past the limit of {} ranks", arguments.max_nodes,
          arguments.workers, max_ranks);
  require(arguments.node_rank || arguments.is_only_node() || arguments.has_dynamic_ranks(),
          "a job of several nodes needs a --node-rank on each, or --rdzv-backend c10d");
  require(arguments.node() < arguments.max_nodes, "node rank {} is not below --nnodes, {}",
          arguments.node(), arguments.max_nodes);
}

/// Sets a variable for all workers, which inherit the launcher's own environment.
void set(const char* name, const std::string& value) { ::setenv(name, value.c_str(), 1); }
void set(const char* name, int value) { set(name, std::to_string(value)); }

/// Sets those of torchrun's variables that are the same for all of a node's workers.
void set_torchrun_variables(const RunArguments& arguments, int master_port) {
  set("TORCHELASTIC_USE_AGENT_STORE", "False");
  set("TORCHELASTIC_RUN_ID", arguments.torchrun.rdzv_id);
  set("WORLD_SIZE", arguments.min_nodes * arguments.workers);
  set("LOCAL_WORLD_SIZE", arguments.workers);
  set("GROUP_RANK", arguments.node());
  set("GROUP_WORLD_SIZE", arguments.min_nodes);
  set("ROLE_NAME", arguments.torchrun.role);
  set("ROLE_WORLD_SIZE", arguments.min_nodes * arguments.workers);
  set("MASTER_ADDR", arguments.master_addr);
  set("MASTER_PORT", master_port);
  set("TORCHELASTIC_MAX_RESTARTS", arguments.max_restarts);
  ::setenv("PYTHONUNBUFFERED", "1", 0);  // Or a killed worker's last lines would be lost.
  ::setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", 0);
  // Or each worker would start a thread for every core.
  if (arguments.workers > 1) ::setenv("OMP_NUM_THREADS", "1", 0);
}

/// Reads the options as a worker will, so that a mistake is reported once, before any worker
/// starts.
Options options_of(const RunArguments& arguments) {
  ::unsetenv("REGROUP_COORDINATOR");
  ::unsetenv("REGROUP_SPARE");
  set("RANK", 0);
  export_variables(arguments.variables);
  Options options = Options::from_environment();
  if (options.max_world_size == 0 && arguments.max_nodes > arguments.min_nodes) {
    options.max_world_size = arguments.max_nodes * arguments.workers;
    set("REGROUP_MAX_WORLD_SIZE", options.max_world_size);
  }
  validate(options);
  static_cast<void>(Injection::parse(options.inject));
  return options;
}

/// The host at which workers first look for the job.
std::string rendezvous_host(const RunArguments& arguments, const Options& options) {
  if (!options.rendezvous.empty()) return parse_etcd_url(options.rendezvous).endpoints.front().host;
  return options.coordinator.empty() ? arguments.master_addr
                                     : parse_address(options.coordinator).host;
}

void check_reachability(const RunArguments& arguments, const Options& options) {
  const std::string host = rendezvous_host(arguments, options);
  std::optional<NetworkInterface> route;
  try {
    route = interface_towards(host);
  } catch (const UsageError&) {
    // The name may not resolve until a scheduler has registered it, and workers wait for that. Such
    // a host is not loopback, so the job needs a key.
    if (options.job_key.empty()) throw;
    return;
  }
  if (route) {
    require(!options.job_key.empty(),
            "{} is not a loopback address, so the job needs a key: give every node the same "
            "--checkpoint-dir on shared storage, or the same REGROUP_JOB_KEY or --job-key-file",
            quote(host));
  } else if (!arguments.is_only_node() && !is_loopback(host)) {
    log::warning("{} means loopback here, so no other machine can join; give an IP address",
                 quote(host));
  }
}

/// Returns an empty path if no folder can be made. The job then runs without a journal.
std::filesystem::path choose_run_dir(const RunArguments& arguments,
                                     std::optional<ScratchFolder>& scratch) {
  if (!arguments.run_dir.empty()) return std::filesystem::absolute(arguments.run_dir);
  try {
    return scratch.emplace().path();
  } catch (const std::runtime_error& error) {
    log::warning("the job keeps no record without --run-dir: {}", error.what());
    return {};
  }
}

/// Starts the coordinator at `address`, if that is this node's duty. With dynamic ranks the duty
/// falls to the first launcher on the machine that has that address.
std::unique_ptr<Service> host_coordinator(const RunArguments& arguments, const Options& options,
                                          const Address& address) {
  const bool is_dynamic = arguments.has_dynamic_ranks();
  if (is_dynamic ? !is_on_this_machine(resolve(address, options.job_key, options.join_timeout))
                 : arguments.node() != 0) {
    return nullptr;
  }
  if (!arguments.is_only_node() && is_running_in_folder(options)) {
    log::info("the job has gone on without this node, which joins it again");
    return nullptr;
  }
  try {
    return std::make_unique<Service>(address, options.job_key, options.run_dir);
  } catch (const std::system_error& error) {
    if (!is_dynamic || error.code().value() != EADDRINUSE) throw;
    return nullptr;
  }
}

}  // namespace

int run(RunArguments arguments, LauncherObserver* observer) {
  check_sizes(arguments);
  // MASTER_PORT is left to the workers, for PyTorch's store, and the coordinator takes its
  // companion. On a single node with no port given, each takes any free port.
  const bool any_port = arguments.is_only_node() && !arguments.master_port;
  std::optional<ReservedPort> reserved;
  const std::uint16_t master_port =
      any_port ? reserved.emplace().number()
               : arguments.master_port.value_or(RunArguments::default_master_port);
  set_torchrun_variables(arguments, master_port);
  Options options = options_of(arguments);
  require(observer == nullptr || (arguments.is_only_node() && options.coordinator.empty() &&
                                  options.rendezvous.empty()),
          "this command runs a job of one node, with no --coordinator or --rendezvous");
  if (options.job_key.empty() && needs_folder_key(options)) {
    options.job_key = folder_key(options.checkpoint_dir);
    set("REGROUP_JOB_KEY", options.job_key);
  }
  check_reachability(arguments, options);
  raise_descriptor_limit();

  const bool has_own_coordinator = options.coordinator.empty() && options.rendezvous.empty();
  require(has_own_coordinator || !arguments.has_dynamic_ranks(),
          "--rdzv-backend c10d takes no --coordinator or --rendezvous");
  if (has_own_coordinator && arguments.is_only_node() && options.job_key.empty()) {
    options.job_key = random_key();
    set("REGROUP_JOB_KEY", options.job_key);
  }
  std::optional<ScratchFolder> scratch;
  options.run_dir = choose_run_dir(arguments, scratch);
  set("REGROUP_RUN_DIR", options.run_dir.string());

  std::unique_ptr<Service> coordinator;
  if (has_own_coordinator) {
    Address address{arguments.master_addr,
                    any_port ? std::uint16_t{0} : companion_port(master_port)};
    if (arguments.has_dynamic_ranks()) address = arguments.torchrun.rdzv_endpoint.value();
    options.coordinator = to_string(address);
    coordinator = host_coordinator(arguments, options, address);
  }
  if (arguments.has_dynamic_ranks()) {
    meet_other_nodes(arguments, options, coordinator != nullptr);
    set_torchrun_variables(arguments, master_port);
    options.world_size = arguments.min_nodes * arguments.workers;
  }

  Launcher launcher(arguments, options, std::move(coordinator));
  const int status = launcher.run(observer);
  const bool has_record = !options.run_dir.empty() && exists(options.run_dir / trace::folder_name);
  if (launcher.any_failed() && has_record && status != 2 && observer == nullptr) {
    log::info("for what went wrong, see regroup explain {}", quote(options.run_dir.string()));
  }
  return status;
}

}  // namespace regroup::tools
