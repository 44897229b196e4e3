#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "regroup/buffer.hpp"
#include "regroup/mesh.hpp"

namespace regroup::collective {

/// While it is open, it keeps a digest of each buffer that this member sends to, or receives from,
/// a set of ranks, in the order in which that happens. Any thread.
class ExchangeLog {
 public:
  using Entry = std::uint64_t;  ///< A digest, whose lowest bit says that the values were sent.
  using Digest = std::uint64_t (*)(ConstBuffer);

  static constexpr bool is_sent(Entry entry) noexcept { return (entry & 1) != 0; }

  /// It covers the operations among the sorted world `ranks`, but none of the groups with the
  /// `ignored` indices.
  void open(Digest digest, std::vector<Rank> ranks, std::vector<int> ignored) {
    const std::lock_guard lock(mutex_);
    ranks_ = std::move(ranks);
    ignored_ = std::move(ignored);
    entries_.clear();
    digest_ = digest;
  }

  std::vector<Entry> close() {
    digest_ = nullptr;
    const std::lock_guard lock(mutex_);
    return std::exchange(entries_, {});
  }

  bool is_open() const noexcept { return digest_ != nullptr; }

  bool covers(int group, std::span<const Rank> peers) const {
    const auto is_inside = [this](Rank peer) { return std::ranges::binary_search(ranks_, peer); };
    const std::lock_guard lock(mutex_);
    return std::ranges::count(ignored_, group) == 0 && std::ranges::all_of(peers, is_inside);
  }

  /// For device memory it waits for the buffer's stream.
  void add(ConstBuffer values, bool is_sent) {
    const Digest digest = digest_;
    if (digest == nullptr || values.data() == nullptr) return;
    const Entry entry = digest(values) << 1 | (is_sent ? 1 : 0);
    const std::lock_guard lock(mutex_);
    entries_.push_back(entry);
  }

 private:
  std::atomic<Digest> digest_ = nullptr;
  mutable std::mutex mutex_;  // Guards the rest. No other lock is taken under it.
  std::vector<Rank> ranks_;
  std::vector<int> ignored_;
  std::vector<Entry> entries_;
};

}  // namespace regroup::collective
