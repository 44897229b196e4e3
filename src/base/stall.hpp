#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "regroup/types.hpp"

namespace regroup {

/// What a member was waiting for when a timeout ended its generation. The coordinator combines the
/// stalls of all members into a wait-for graph, to find the member that holds the others up.
struct Stall {
  /// A sequence of operations. All members of a channel number its operations alike, from 1 in each
  /// generation.
  struct Channel {
    std::int32_t group = 0;
    /// The sender and the receiver of a point-to-point channel. Both are -1 for collectives.
    std::int32_t from = -1;
    std::int32_t to = -1;

    auto operator<=>(const Channel&) const = default;
  };

  /// The first unfinished operation of a channel.
  struct Wait {
    static constexpr std::size_t most_awaited = 64;

    Channel channel;
    std::uint64_t sequence = 0;
    std::string group;
    std::string call;  ///< As in "all_reduce(sum) of 100 float32".
    std::vector<MemberId> awaited;
    Duration waited{};
    bool blocks = true;  ///< The program cannot go on until the operation finishes.
  };

  /// How many operations the member has begun on one channel.
  struct Count {
    Channel channel;
    std::uint64_t begun = 0;
  };

  std::vector<Wait> waits;
  std::vector<Count> counts;  ///< One for every channel that the member has used.
};

}  // namespace regroup
