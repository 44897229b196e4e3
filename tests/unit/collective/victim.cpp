// The last of three ranks, which sends itself a signal in the middle of an operation.
//
// Reads the wiring and the signal, prints its address, then reads the pattern, count, root and
// generation, and each rank's member id and address.

#include <sys/prctl.h>

#include <csignal>
#include <iostream>
#include <utility>

#include "tests/unit/collective/cluster.hpp"
#include "tests/unit/collective/trial.hpp"

int main() {
  using namespace regroup;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  return guarded_main([] {
    int wiring = 0;
    int signal = 0;
    std::cin >> wiring >> signal;
    CommContext::Settings settings = test::settings_for(static_cast<test::Wiring>(wiring), 2);
    settings.failpoint = [&](std::string_view, std::string_view) {
      if (signal != 0) std::raise(std::exchange(signal, 0));
    };
    test::Member member(MemberId::none, settings);
    std::cout << member.comm.address() << '\n' << std::flush;

    test::Trial trial{.size = 3};
    Roster roster{.mesh = Mesh(3), .self = 2};
    int pattern = 0;
    std::cin >> pattern >> trial.count >> trial.root >> roster.generation;
    trial.pattern = static_cast<test::Pattern>(pattern);
    for (int rank = 0; rank < 3; ++rank) {
      std::uint32_t id = 0;
      std::string address;
      std::cin >> id >> address;
      roster.entries.push_back({MemberId{id}, address});
    }
    member.latch.open(roster.generation);
    member.comm.install(roster);
    test::Part(trial, 2).run(member.world);
    member.world.barrier();
  });
}
