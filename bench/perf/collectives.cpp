#include "bench/perf/collectives.hpp"

#include <array>

namespace perf {
namespace {

using regroup::Group;

void send_recv(const Group& group, const Call& call) {
  group.batch().send(call.input, call.next).recv(call.output, call.previous).run();
}

constexpr std::array<Collective, 10> table{{
    {.name = "all_reduce",
     .run = [](const Group& g, const Call& c) { g.all_reduce(c.input, c.output, c.op); },
     .source = Source::reduction,
     .bus_passes = 2},
    {.name = "all_gather",
     .run = [](const Group& g, const Call& c) { g.all_gather(c.input, c.output); },
     .source = Source::every_rank,
     .input = Extent::block,
     .bus_passes = 1},
    {.name = "reduce_scatter",
     .run = [](const Group& g, const Call& c) { g.reduce_scatter(c.input, c.output, c.op); },
     .source = Source::reduction,
     .output = Extent::block,
     .scatters = true,
     .bus_passes = 1},
    {.name = "broadcast",
     .run = [](const Group& g, const Call& c) { g.broadcast(c.output, c.root); },
     .source = Source::root,
     .out_of_place = false},
    {.name = "reduce",
     .run = [](const Group& g, const Call& c) { g.reduce(c.input, c.output, c.root, c.op); },
     .source = Source::reduction,
     .to_root = true},
    {.name = "gather",
     .run = [](const Group& g, const Call& c) { g.gather(c.input, c.output, c.root); },
     .source = Source::every_rank,
     .input = Extent::block,
     .to_root = true,
     .bus_passes = 1},
    {.name = "scatter",
     .run = [](const Group& g, const Call& c) { g.scatter(c.input, c.output, c.root); },
     .source = Source::root,
     .output = Extent::block,
     .scatters = true,
     .bus_passes = 1},
    {.name = "all_to_all",
     .run = [](const Group& g, const Call& c) { g.all_to_all(c.input, c.output); },
     .source = Source::every_rank,
     .scatters = true,
     .bus_passes = 1},
    {.name = "sendrecv", .run = send_recv, .source = Source::previous, .in_place = false},
    {.name = "barrier",
     .run = [](const Group& g, const Call& /*call*/) { g.barrier(); },
     .source = Source::nobody,
     .input = Extent::none,
     .output = Extent::none,
     .in_place = false},
}};

}  // namespace

std::span<const Collective> collectives() { return table; }

}  // namespace perf
