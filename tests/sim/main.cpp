// regroup-sim FIRST COUNT [-v]: plays that many seeds, and stops at the first that fails.

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "src/base/units.hpp"
#include "tests/sim/scenario.hpp"

namespace {

using namespace regroup;

std::array<char, 128> replay{};

void print_replay(int /*signal*/) {
  [[maybe_unused]] const auto ignored =
      ::write(STDERR_FILENO, replay.data(), std::strlen(replay.data()));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 && (argc != 4 || std::string_view(argv[3]) != "-v")) {
    fmt::print(stderr, "usage: regroup-sim FIRST_SEED COUNT [-v]\n");
    return 2;
  }
  constexpr std::int64_t most = std::int64_t{1} << 60;
  const std::int64_t first = parse_integer(argv[1], 0, most);
  const std::int64_t count = parse_integer(argv[2], 1, most);
  std::signal(SIGABRT, print_replay);  // The protocol's own checks abort.

  sim::Tally all;
  for (std::int64_t seed = first; seed < first + count; ++seed) {
    *fmt::format_to_n(replay.data(), replay.size() - 1, "to replay: regroup-sim {} 1 -v\n", seed)
         .out = '\0';
    const sim::Tally one = sim::play(seed, argc == 4);
    all.finished += one.finished;
    all.faults += one.faults;
    all.failovers += one.failovers;
    all.decisions_resent += one.decisions_resent;
    all.roll_backs += one.roll_backs;
    all.saves += one.saves;
    all.evictions += one.evictions;
  }
  fmt::print(
      "{} seeds are clean: {} jobs finished; {} faults, {} failovers, {} decisions sent again, {} "
      "evictions of the living, {} roll-backs, {} emergency saves\n",
      count, all.finished, all.faults, all.failovers, all.decisions_resent, all.evictions,
      all.roll_backs, all.saves);
} catch (const std::exception& error) {
  std::fflush(stdout);
  std::fprintf(stderr, "%s; %s", error.what(), replay.data());
  return 1;
}
