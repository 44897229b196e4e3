#include "src/transport/network.hpp"

namespace regroup::transport {

std::unique_ptr<Network> Network::start_ucx(std::uint64_t /*job*/,
                                            const NetworkInterface& /*interface*/) {
  throw std::runtime_error(
      "this job needs UCX, but Regroup was built without its headers; install them (libucx-dev) "
      "and build again");
}

}  // namespace regroup::transport
