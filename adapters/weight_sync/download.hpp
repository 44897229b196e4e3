#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "adapters/weight_sync/plan.hpp"
#include "adapters/weight_sync/sources.hpp"

namespace regroup::sync {

/// Some bucket of a version can be had from none of its holders.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Every bucket that a receiver needs of one version, verified, and out of reach of any fault of a
/// sender. Those from this machine stay in their snapshots, whose mappings outlive their owners.
/// One thread at a time may use it.
class Download final : private transport::Consumer {
 public:
  using Progress = decltype(SyncOptions::progress);

  /// The references must outlive it. `staging` is for the buckets that come over the network, and
  /// serves one version after another.
  Download(Sources& sources, const Plan& plan, const Notice& notice, Mapping& staging);
  Download(const Download&) = delete;
  Download& operator=(const Download&) = delete;
  ~Download();

  /// Asks all holders at once. Where one fails, the next takes its buckets. Throws Unavailable.
  void run(const Progress& progress);

  const Notice& notice() const noexcept { return notice_; }

  /// For each need of the plan.
  std::span<const std::byte* const> buckets() const noexcept { return buckets_; }

 private:
  /// The dealings with one sender.
  struct Line {
    std::shared_ptr<Source> source;
    std::uint64_t ticket = 0;  // Of its Hold; 0 unless there is one to release.
    bool is_granted = false;
    bool has_failed = false;
    bool is_consumed = false;                 // Its inbox hands answers to read().
    std::shared_ptr<const Mapping> snapshot;  // If it is on this machine.
    std::deque<std::size_t> waiting;          // Needs.
    std::deque<std::size_t> asked_for;        // Likewise, over the network.
    std::size_t received = 0;                 // Of those, the first so many have come.
    Clock::time_point last_moved = Clock::now();
  };

  bool poll() const;
  bool is_local(Rank rank) const;
  void assign(std::size_t need, const std::string& why);
  bool advance(Rank rank, Line& line);
  bool open(Rank rank, Line& line, const Source::News& news);
  void read_memory(Rank rank, Line& line);
  bool read_network(Rank rank, Line& line, const Hello& hello);
  transport::Inbox& inbox_of(const Line& line) const;
  void read(int rank) noexcept override;
  bool collect(Line& line) noexcept;
  void settle(Rank rank, std::size_t need);
  void give_up(Rank rank, Line& line, const std::string& why);
  void release(Line& line);

  Sources& sources_;
  const Plan& plan_;
  const Notice notice_;
  Mapping& staging_;
  std::map<Rank, Line> lines_;
  std::vector<const std::byte*> buckets_;
  std::vector<std::size_t> attempts_;  // How many of its holders each need has been given to.
  std::uint64_t done_bytes_ = 0;
};

}  // namespace regroup::sync
