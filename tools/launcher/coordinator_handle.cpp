#include "tools/launcher/coordinator_handle.hpp"

#include "recovery/control/client.hpp"
#include "src/base/log.hpp"

namespace regroup::tools {

CoordinatorHandle::CoordinatorHandle(Options options, std::unique_ptr<Service> service)
    : options_(std::move(options)), service_(std::move(service)) {
  if (service_) follow(to_string(service_->address()));
}

void CoordinatorHandle::follow(const std::string& address) {
  const std::lock_guard lock(mutex_);
  options_.coordinator = address;
}

Options CoordinatorHandle::located() const {
  const std::lock_guard lock(mutex_);
  return options_;
}

CoordinatorHandle::Reply CoordinatorHandle::ask(protocol::Command command) const {
  const auto send = [options = options_,
                     command = std::move(command)]() -> std::optional<protocol::Answer> {
    try {
      return send_command(options, command);
    } catch (const std::exception& error) {
      log::debug("{}", error.what());
      return std::nullopt;
    }
  };
  return std::async(std::launch::async, send);
}

}  // namespace regroup::tools
