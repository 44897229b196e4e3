#include "recovery/job/runtime.hpp"

#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <system_error>

#include "recovery/control/leader_elector.hpp"
#include "recovery/control/tls.hpp"
#include "src/base/foreign_launchers.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/base/user_key.hpp"

namespace regroup {
namespace {

Options with_defaults(Options options) {
  if (options.host.empty()) {
    std::array<char, 256> name{};
    ::gethostname(name.data(), name.size() - 1);
    options.host = name.data();
  }
  if (!options.checkpoint_dir.empty()) {
    options.checkpoint_dir = std::filesystem::absolute(options.checkpoint_dir).lexically_normal();
  }
  if (!options.run_dir.empty()) options.run_dir = std::filesystem::absolute(options.run_dir);
  if (options.job_key.empty() && needs_folder_key(options)) {
    options.job_key = folder_key(options.checkpoint_dir);
  }
  if (options.rendezvous.empty() && options.coordinator.empty() && options.master.empty()) {
    options.job_key = random_key();
  } else if (::prctl(PR_GET_DUMPABLE) != 1 && options.transport != Transport::ucx) {
    log::warning(
        "using UCX and not shared memory, which no other process may open: this one is not "
        "dumpable, as after a change of user; prctl(PR_SET_DUMPABLE, 1) mends that");
    options.transport = Transport::ucx;
  }
  return options;
}

/// The id is sent unencrypted with every message, so it must not reveal the job's key.
std::uint64_t job_id(const Options& options) {
  const std::string name = options.rendezvous.empty() ? "" : parse_etcd_url(options.rendezvous).job;
  return std::stoull(
      sign(options.job_key.empty() ? user_key() : options.job_key, "job " + name).substr(0, 16),
      nullptr, 16);
}

/// Returns the coordinator's address, after starting the coordinator in `hosted` if that is this
/// process's duty. With etcd the coordinator is not known yet, and the address is needed only to
/// choose a network interface. The result is then the first etcd server whose name resolves.
Address find_coordinator(const Options& options, std::unique_ptr<Service>& hosted) {
  const std::string& key = options.job_key;
  if (!options.rendezvous.empty()) {
    const std::vector<Address> servers = parse_etcd_url(options.rendezvous).endpoints;
    for (const Address& server : servers) try {
        return resolve(server, key);
      } catch (const UsageError& error) {
        log::debug("{}", error.what());
      }
    return resolve(servers.front(), key);
  }
  // Under a cluster scheduler, a host's name may resolve only once that host is up.
  const Duration timeout = key.empty() ? Duration::zero() : options.join_timeout;
  if (!options.coordinator.empty())
    return resolve(parse_address(options.coordinator), key, timeout);
  const Address address =
      options.master.empty() ? Address{"127.0.0.1"} : parse_address(options.master);
  if (options.rank != 0 || is_running_in_folder(options)) return resolve(address, key, timeout);
  try {
    hosted =
        std::make_unique<Service>(address, key, options.run_dir, Service::Start::with_coordinator,
                                  foreign_job_name({}, options.world_size));
  } catch (const std::system_error& error) {
    if (error.code().value() != EADDRINUSE) throw;
    throw Terminated(Terminated::Reason::refused,
                     fmt::format("{}; either another process has rank 0, or another job has this "
                                 "MASTER_PORT",
                                 error.what()));
  }
  return hosted->address();
}

std::optional<NetworkInterface> find_network(const Options& options, const Address& coordinator) {
  std::optional<NetworkInterface> route = interface_towards(coordinator.host);
  if (!route || options.local_addr.empty()) return route;
  route = interface_towards(options.local_addr);
  require(route && is_on_this_machine(resolve({options.local_addr}, options.job_key)),
          "the local address {} is loopback, or is not this machine's", quote(options.local_addr));
  return route;
}

/// A process's first exception binds the unwinder's symbols and reads its tables in from disk. That
/// is better done now than in the first recovery, where all ranks wait for the slowest.
void load_unwinder() {
  try {
    throw StepAborted(Fault{});
  } catch (const StepAborted&) {
    return;
  }
}

}  // namespace

MemberRuntime::MemberRuntime(Options given, Failpoints& points)
    : options(with_defaults(std::move(given))),
      failpoints(points),
      coordinator(find_coordinator(options, hosted_coordinator)),
      network(find_network(options, coordinator)),
      comm(latch, {.job = job_id(options),
                   .transport = options.transport,
                   .op_timeout = options.op_timeout,
                   .failpoint = failpoints.operation_hook(),
                   .network = network,
                   .heartbeat_timeout = options.heartbeat_timeout,
                   .ordered_reductions = options.ordered_reductions,
                   .abort_timeout = options.abort_timeout,
                   .flight = journal.flight(),
                   .stopwatch = step_timer.stopwatch()}) {
  load_unwinder();
  stack_dumper.follow_this_thread();
  if (options.handle_signals) signals.install();
}

bool reduce_flag(const Group& group, bool flag, ReduceOp op) {
  std::int32_t value = flag;
  group.all_reduce({&value, 1}, op);
  return value != 0;
}

bool poll_until(Duration timeout, Duration interval, const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(interval);
  }
  return true;
}

std::string truncate_reason(std::string_view reason) { return std::string(reason.substr(0, 1000)); }

std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an unknown exception";
  }
}

}  // namespace regroup
