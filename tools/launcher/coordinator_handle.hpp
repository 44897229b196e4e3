#pragma once

#include <future>
#include <list>
#include <mutex>
#include <optional>
#include <string>

#include "recovery/control/service.hpp"
#include "regroup/options.hpp"

namespace regroup::tools {

/// A launcher's dealings with the coordinator, whether it runs that itself or not. Nothing blocks
/// but the destructor, which gives commands that are under way their bounded time.
class CoordinatorHandle {
 public:
  /// Empty if the coordinator could not be reached.
  using Reply = std::future<std::optional<protocol::Answer>>;

  /// Runs the coordinator at `listen`, if that is given.
  CoordinatorHandle(Options options, const std::optional<Address>& listen);

  /// Where the coordinator was last known to be. With etcd, empty until a worker has said.
  const std::string& address() const noexcept { return options_.coordinator; }
  void follow(const std::string& address);

  /// For send_command(). Any thread.
  Options located() const;

  /// Null unless this launcher runs it.
  Service* service() noexcept { return service_ ? &*service_ : nullptr; }

  Reply ask(protocol::Command command) const;
  void send(protocol::Command command) { in_flight_.push_back(ask(std::move(command))); }

 private:
  mutable std::mutex mutex_;
  Options options_;
  std::optional<Service> service_;
  std::list<Reply> in_flight_;
};

}  // namespace regroup::tools
