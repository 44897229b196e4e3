#include "tests/unit/collective/cluster.hpp"

namespace regroup::test {

std::string to_string(Wiring wiring) {
  if (wiring == Wiring::mixed) return "mixed";
  return wiring == Wiring::ucx ? "ucx" : "shared_memory";
}

CommContext::Settings settings_for(Wiring wiring, int index) {
  CommContext::Settings settings{.job = 42, .op_timeout = std::chrono::minutes(1)};
  if (wiring == Wiring::ucx) settings.transport = Transport::ucx;
  if (wiring == Wiring::mixed) {
    settings.network = NetworkInterface::loopback();
    settings.machine = index % 2 == 0 ? "even" : "odd";
  }
  return settings;
}

}  // namespace regroup::test
