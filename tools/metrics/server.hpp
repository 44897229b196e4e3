#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "src/base/options.hpp"
#include "src/trace/status.hpp"

namespace regroup::metrics {

/// Reads PORT, which is on loopback and may be 0 for any, or HOST:PORT. Throws UsageError.
Address parse_listen_address(std::string_view text);

/// Answers GET /metrics, on threads of its own. It asks for no key, and changes nothing in the job.
class Server {
 public:
  /// Gives the job's status, or throws. However many scrape, it runs at most twice a second.
  using Query = std::function<trace::Status()>;

  /// Logs where it listens. Throws std::runtime_error if it cannot.
  Server(const Address& address, Query query);
  ~Server();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace regroup::metrics
