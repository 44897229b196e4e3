// The fixed cost of an operation (validation, locking and queuing), and the time that it takes to
// move to a new generation.
//
// The member is alone and sends nothing, so no transport contributes to these times.

#include <benchmark/benchmark.h>

#include <array>
#include <vector>

#include "src/collective/comm_context.hpp"

namespace regroup {
namespace {

struct Member {
  Member() { install_next(); }

  void install_next() {
    latch.open(generations);
    comm.install({generations++, Mesh(1), {{MemberId{1}, comm.address()}}});
  }

  FaultLatch latch;
  CommContext comm{latch, {.job = 1}};
  Group world = comm.group(GroupRule());
  Generation generations = 0;
  std::array<float, 2> values{};
};

void blocking(benchmark::State& state) {
  Member member;
  for ([[maybe_unused]] const auto round : state) member.world.all_reduce(member.values);
}
BENCHMARK(blocking);

void asynchronous(benchmark::State& state) {
  Member member;
  for ([[maybe_unused]] const auto round : state) {
    member.world.batch().all_reduce(member.values).start().wait();
  }
}
BENCHMARK(asynchronous);

/// Small all_reduces, which travel as one.
void batch(benchmark::State& state) {
  Member member;
  std::vector<std::array<float, 2>> parts(state.range(0));
  for ([[maybe_unused]] const auto round : state) {
    Batch all = member.world.batch();
    for (auto& part : parts) all.all_reduce(part);
    all.run();
  }
}
BENCHMARK(batch)->Arg(64);

/// The argument is the number of groups that the member has declared.
void new_generation(benchmark::State& state) {
  Member member;
  for (int i = 1; i < state.range(0); ++i) member.comm.group(std::vector<Rank>{0});
  for ([[maybe_unused]] const auto round : state) member.install_next();
}
BENCHMARK(new_generation)->Arg(1)->Arg(100);

}  // namespace
}  // namespace regroup
