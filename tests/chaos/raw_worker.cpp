// chaos_raw_worker: programs that use groups and Job::recover(), with no steps.

#include <sys/mman.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>
#include <map>

#include "regroup/regroup.hpp"
#include "tests/chaos/early_exits.hpp"

namespace regroup::chaos {
namespace {

/// The elements for each rank. The transports cannot buffer so many, so a death leaves data in
/// flight.
constexpr std::size_t block = std::size_t{1} << 19;

void call(const std::string& name, const Group& world, Buffer input, Buffer output) {
  const int size = world.size();
  const Rank rank = world.rank();
  const Buffer one_in = input.slice(0, block);
  const Buffer one_out = output.slice(0, block);
  const std::vector<std::size_t> counts(size, block);
  const auto ring = [&] {
    world.batch().send(input, (rank + 1) % size).recv(output, (rank + size - 1) % size).run();
  };
  const std::map<std::string, std::function<void()>> operations{
      {"barrier", [&] { world.barrier(); }},
      {"all_reduce", [&] { world.all_reduce(input, output); }},
      {"reduce", [&] { world.reduce(input, output, 0); }},
      {"broadcast", [&] { world.broadcast(output, 1); }},
      {"all_gather", [&] { world.all_gather(one_in, output); }},
      {"all_gather_v", [&] { world.all_gather(one_in, output, counts); }},
      {"reduce_scatter", [&] { world.reduce_scatter(input, one_out); }},
      {"reduce_scatter_v", [&] { world.reduce_scatter(input, one_out, counts); }},
      {"gather", [&] { world.gather(one_in, output, 0); }},
      {"scatter", [&] { world.scatter(input, one_out, 1); }},
      {"all_to_all", [&] { world.all_to_all(input, output); }},
      {"all_to_all_v", [&] { world.all_to_all(input, output, counts, counts); }},
      {"send", ring},
      {"recv", ring},
      {"async", [&] { world.batch().all_reduce(input).all_reduce(output).start().wait(); }},
  };
  operations.at(name)();
}

/// Repeats an operation until a fault aborts it, and then makes its buffers inaccessible. Any later
/// use of them by the library is a crash, and a write through the kernel shows in their contents.
void survive_operation(Job& job, const std::string& name) {
  const Group world = job.world();
  const std::size_t count = block * world.size();
  const std::size_t bytes = 2 * count * sizeof(float);
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const std::span values(static_cast<float*>(memory), 2 * count);
  try {
    while (true) call(name, world, values.first(count), values.last(count));
  } catch (const StepAborted&) {
    std::fill(values.begin(), values.end(), 7.0F);
    ::mprotect(memory, bytes, PROT_NONE);
  }

  job.recover();
  std::vector<float> ones(count, 1);
  world.all_reduce(ones);
  ::mprotect(memory, bytes, PROT_READ);
  if (std::ranges::all_of(ones, [&](float sum) { return sum == world.size(); }) &&
      std::ranges::all_of(values, [](float value) { return value == 7; })) {
    std::cout << "buffers were left alone" << std::endl;
  }
}

void follow_lists(Job& job, int final_size) {
  const Group world = job.world();
  const Group list = job.group({4, 2, 0});
  while (true) {
    try {
      std::vector<Rank> listed(list.is_member() ? list.size() : 0);
      const std::array own{job.rank()};
      std::vector<Rank> all(world.size());
      world.all_gather(own, all);
      if (list.is_member()) list.all_gather(own, listed);
      if (world.size() > final_size) continue;
      std::cout << (list.is_member() ? "list:" : "list: not a member");
      for (const Rank rank : listed) std::cout << ' ' << rank;
      std::cout << std::endl;
      return;
    } catch (const StepAborted&) {
      job.recover();
    }
  }
}

void disagree(Job& job, const std::string& what) {
  const bool odd = job.rank() == 1;
  std::vector<float> storage(1000);
  const Buffer values(storage.data(), odd && what == "count" ? 999 : 1000,
                      odd && what == "type" ? DataType::int32 : DataType::float32);
  try {
    if (what == "root" || (odd && what == "operation")) {
      job.world().broadcast(values, odd ? 1 : 0);
    } else {
      job.world().all_reduce(values);
    }
    job.world().barrier();
  } catch (const Terminated& end) {
    if (end.reason() == Terminated::Reason::mismatch)
      std::cout << "ended by a mismatch" << std::endl;
    throw;
  }
}

void lose_rank_zero_at_once(Job& job) {
  if (job.rank() == 0) std::raise(SIGKILL);
  job.once([] {});
  std::cout << "a world of " << job.world().size() << std::endl;
}

void set_mesh_late(Job& job) {
  job.once([] {});
  job.set_mesh({.tp = 2});
}

}  // namespace
}  // namespace regroup::chaos

int main(int argc, char** argv) {
  using namespace regroup::chaos;
  return regroup::guarded_main([&] {
    const std::string mode = argc > 1 ? argv[1] : "";
    const std::string argument = argc > 2 ? argv[2] : "";
    if (mode == "undumpable") ::prctl(PR_SET_DUMPABLE, 0);
    auto job = regroup::Job::join();
    if (mode == "operation" || mode == "undumpable") return survive_operation(job, argument);
    if (mode == "lists") return follow_lists(job, std::stoi(argument));
    if (mode == "mismatch") return disagree(job, argument);
    if (mode == "rank-0-dies") return lose_rank_zero_at_once(job);
    if (mode == "late-mesh") return set_mesh_late(job);
    if (mode == "early-exit") return run_early_exit(job, argument);
    throw regroup::UsageError("chaos_raw_worker does not know '" + mode + "'");
  });
}
