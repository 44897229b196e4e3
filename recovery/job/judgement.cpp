#include "recovery/job/judgement.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <set>

namespace regroup {
namespace {

using Finding = Judgement::Finding;

struct Result {
  int replica;
  std::uint64_t digest;
};

/// The four runs of one share: the owner's first and second, the neighbour's, and the third's.
std::array<Result, 4> results_of(std::span<const Runs> replicas, int share) {
  const auto count = static_cast<int>(replicas.size());
  const int neighbour = (share + count - 1) % count;
  const int third = (share + count - third_shift(count)) % count;
  return {{{share, replicas[share].first},
           {share, replicas[share].again},
           {neighbour, replicas[neighbour].neighbour},
           {third, replicas[third].third}}};
}

/// The only digest that two different replicas have got. A sole replica needs three runs of four.
std::optional<std::uint64_t> majority(const std::array<Result, 4>& results, bool is_alone) {
  std::set<std::uint64_t> backed;
  for (const Result& each : results) {
    const auto backs = [&](const Result& other) {
      return other.digest == each.digest && (is_alone || other.replica != each.replica);
    };
    if (std::ranges::count_if(results, backs) >= (is_alone ? 3 : 1)) backed.insert(each.digest);
  }
  return backed.size() == 1 ? std::optional(*backed.begin()) : std::nullopt;
}

std::size_t agreeing_neighbours(std::span<const Runs> replicas) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < replicas.size(); ++i) {
    count += replicas[i].neighbour == replicas[(i + 1) % replicas.size()].first ? 1 : 0;
  }
  return count;
}

/// Which of one replica's runs were outvoted.
struct Misses {
  bool first = false;
  bool again = false;
  bool elsewhere = false;
};

}  // namespace

bool neighbours_agree(std::span<const Runs> replicas) {
  return agreeing_neighbours(replicas) == replicas.size();
}

bool some_neighbours_agree(std::span<const Runs> replicas) {
  return agreeing_neighbours(replicas) > 0;
}

bool ignores_shares(std::span<const Runs> replicas) {
  return std::ranges::all_of(replicas, [](const Runs& r) { return r.first == r.neighbour; });
}

Judgement judge(std::span<const Runs> replicas) {
  const auto count = static_cast<int>(replicas.size());
  std::vector<std::uint64_t> right;
  std::vector<Misses> misses(count);
  for (int share = 0; share < count; ++share) {
    const std::array<Result, 4> results = results_of(replicas, share);
    const std::optional<std::uint64_t> digest = majority(results, count == 1);
    if (!digest) {
      const auto repeats = [](const Runs& r) {
        return r.first == r.again && r.neighbour == r.third;
      };
      const bool is_dispute = count == 2 && std::ranges::any_of(replicas, repeats);
      return {is_dispute ? Finding::disputed : Finding::unrepeatable};
    }
    right.push_back(*digest);
    misses[share].first = results[0].digest != *digest;
    misses[share].again = results[1].digest != *digest;
    for (const Result& each : {results[2], results[3]}) {
      if (each.digest != *digest) misses[each.replica].elsewhere = true;
    }
  }

  const bool is_unlike = count > 1 && std::ranges::all_of(misses, &Misses::first);
  std::vector<int> lasting;
  std::vector<int> passing;
  for (int replica = 0; replica < count; ++replica) {
    const auto [missed_first, again, elsewhere] = misses[replica];
    const bool first = missed_first && !is_unlike;
    if (again && (first || elsewhere)) {
      lasting.push_back(replica);
    } else if (first) {
      passing.insert(passing.begin(), replica);  // This one matters most: its result is in use.
    } else if (again || elsewhere) {
      passing.push_back(replica);
    }
  }
  if (2 * (lasting.size() + passing.size()) > std::max<std::size_t>(count, 2)) {
    return {Finding::unrepeatable};
  }
  if (!lasting.empty()) return {Finding::lasting, lasting.front(), std::move(right)};
  if (is_unlike) return {Finding::unlike, -1, std::move(right)};
  if (!passing.empty()) return {Finding::passing, passing.front(), std::move(right)};
  return {Finding::sound, -1, std::move(right)};
}

Departure first_departure(const Exchanges& own, Exchanges right) {
  std::ranges::sort(right);
  std::int64_t sent = 0;
  for (const collective::ExchangeLog::Entry entry : own) {
    const std::int64_t is_sent = collective::ExchangeLog::is_sent(entry) ? 1 : 0;
    if (!std::ranges::binary_search(right, entry)) return {sent, is_sent};
    sent += is_sent;
  }
  return {};
}

}  // namespace regroup
