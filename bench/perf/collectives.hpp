#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "regroup/group.hpp"

namespace perf {

/// One call's arguments. In place, the two buffers overlap.
struct Call {
  regroup::Buffer input;
  regroup::Buffer output;
  regroup::ReduceOp op = regroup::ReduceOp::sum;
  regroup::Rank root = 0;
  regroup::Rank previous = 0;  ///< The ranks before and after this one in a ring.
  regroup::Rank next = 0;
};

/// How much of the measured size a buffer takes: nothing, one rank's block, or all.
enum class Extent : std::uint8_t { none, block, whole };

/// Whose input an output holds.
enum class Source : std::uint8_t {
  nobody,
  reduction,   ///< All ranks', combined.
  root,        ///< The root's.
  previous,    ///< That of the rank before this one.
  every_rank,  ///< Block i is from rank i.
};

/// What it takes to run an operation, to check it and to report it.
struct Collective {
  std::string_view name;
  void (*run)(const regroup::Group& group, const Call& call);
  Source source;
  Extent input = Extent::whole;
  Extent output = Extent::whole;
  bool to_root = false;   ///< Only the root gets an output.
  bool scatters = false;  ///< Rank i gets block i of its sources' inputs.
  bool in_place = true;   ///< These two say which forms the operation has.
  bool out_of_place = true;
  int bus_passes = 0;  ///< Bus bandwidth is algbw x this x (n - 1) / n; with 0, algbw itself.

  bool reduces() const { return source == Source::reduction; }
  bool has_root() const { return to_root || source == Source::root; }
  bool has_blocks() const { return scatters || source == Source::every_rank; }
};

std::span<const Collective> collectives();

}  // namespace perf
