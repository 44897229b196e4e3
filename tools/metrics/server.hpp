#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "src/base/options.hpp"
#include "src/trace/status.hpp"

namespace regroup::metrics {

/// Reads PORT, which is on loopback and may be 0 for any, or HOST:PORT. Throws UsageError.
Address parse_listen_address(std::string_view text);

/// Answers GET /metrics. The thread "regroup-metrics" accepts connections, and a small pool serves
/// them. It asks for no key, and changes nothing in the job.
class Server {
 public:
  /// Returns the job's status, or throws. It runs on the pool's threads, one call at a time, and at
  /// most twice a second however many clients scrape.
  using Query = std::function<trace::Status()>;

  /// Logs where it listens. Throws std::runtime_error if it cannot.
  Server(const Address& address, Query query);
  ~Server();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace regroup::metrics
