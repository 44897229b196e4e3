#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "src/collective/exchange_log.hpp"

// Decides from digests alone which replica has computed wrongly. These are pure functions, so all
// ranks come to the same result.
namespace regroup {

/// The digests of the gradients that one replica has computed in one step.
struct Runs {
  std::uint64_t first = 0;      ///< Of its own share.
  std::uint64_t neighbour = 0;  ///< Of the share of the next replica.
  std::uint64_t again = 0;      ///< Of its own share, once more.
  std::uint64_t third = 0;      ///< Of the share that is third_shift() replicas on.
};

/// With fewer than three replicas there is no third one, so the neighbour repeats its run.
constexpr int third_shift(int replicas) { return replicas >= 3 ? 2 : 1 % replicas; }

struct Judgement {
  enum class Finding : std::uint8_t {
    sound,         ///< All runs of each share agree.
    unlike,        ///< The replays agree, but with no replica's first run. They do other work.
    passing,       ///< `replica` was outvoted, and not in a way that has repeated.
    lasting,       ///< `replica` was outvoted again and again.
    disputed,      ///< Two replicas disagree, one at least repeats itself, and there is no third.
    unrepeatable,  ///< The program's bits change from run to run, or from rank to rank.
  };

  Finding finding = Finding::sound;
  int replica = -1;
  /// For each share, the digest that a majority has got. Empty unless every share has one.
  std::vector<std::uint64_t> right = {};
};

/// Whether each share's first run agrees with its neighbour's. It ignores `again` and `third`.
bool neighbours_agree(std::span<const Runs> replicas);

/// Whether every replica has got the same digest for the neighbour's share as for its own. Then the
/// program takes its data by rank, and a replay elsewhere says nothing about a device.
bool ignores_shares(std::span<const Runs> replicas);

/// Whether two replicas have agreed on at least one share.
bool some_neighbours_agree(std::span<const Runs> replicas);

Judgement judge(std::span<const Runs> replicas);

using Exchanges = std::vector<collective::ExchangeLog::Entry>;

/// Where one rank's run first departs from another replica's run of the same share. A rank that has
/// sent a wrong value before it has received one has computed it. It travels as bytes.
struct Departure {
  std::int64_t sent_before = std::numeric_limits<std::int64_t>::max();  ///< The most if nowhere.
  std::int64_t is_sent = 0;
};

/// The order of `right` does not matter, since operations in the background end at any time.
Departure first_departure(const Exchanges& own, Exchanges right);

}  // namespace regroup
