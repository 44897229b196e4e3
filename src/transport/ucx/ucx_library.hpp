#pragma once

#include <ucp/api/ucp.h>

#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "src/base/network_interface.hpp"

namespace regroup::transport {

/// While an object of this class lives, the environment holds Regroup's settings for UCX, except
/// where the user has set their own. UCX takes some settings, such as to leave signal handlers
/// alone, only from the environment. Any thread: a process-wide mutex lets one object live at a
/// time.
class UcxEnvironment {
 public:
  explicit UcxEnvironment(const NetworkInterface& interface);
  ~UcxEnvironment();

 private:
  /// Sets a variable unless it is already set.
  void suggest(const char* name, const char* value);

  std::unique_lock<std::mutex> lock_;
  std::vector<const char*> added_;
  std::string inherited_transports_;
};

/// Edits a value of UCX_TLS so that it allows the same network transports, but no shared memory.
std::string without_shared_memory(std::string_view transports);

/// Whether those values of UCX_TLS and UCX_NET_DEVICES rule TCP out, or name an RDMA device.
bool needs_more_than_tcp(std::string_view transports, std::string_view devices);

#define REGROUP_UCX_FUNCTIONS(X)    \
  X(ucp_am_send_nbx)                \
  X(ucp_cleanup)                    \
  X(ucp_ep_close_nbx)               \
  X(ucp_ep_create)                  \
  X(ucp_get_version)                \
  X(ucp_init_version)               \
  X(ucp_request_check_status)       \
  X(ucp_request_free)               \
  X(ucp_worker_arm)                 \
  X(ucp_worker_create)              \
  X(ucp_worker_destroy)             \
  X(ucp_worker_get_address)         \
  X(ucp_worker_get_efd)             \
  X(ucp_worker_progress)            \
  X(ucp_worker_release_address)     \
  X(ucp_worker_set_am_recv_handler) \
  X(ucs_status_string)

/// UCX's entry points. UCX is loaded at run time and never linked, so a job that does not need it
/// runs without it.
struct UcxLibrary {
  /// Loads UCX once for the process. `environment` proves that the settings are in place, since UCX
  /// reads some as it loads. Throws std::runtime_error, naming the files that it tried.
  static const UcxLibrary& load(const UcxEnvironment& environment);

#define REGROUP_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(*-macro-parentheses)
  REGROUP_UCX_FUNCTIONS(REGROUP_DECLARE)
#undef REGROUP_DECLARE
};

}  // namespace regroup::transport
