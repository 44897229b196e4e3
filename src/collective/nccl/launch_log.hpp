#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "src/base/stall.hpp"
#include "src/collective/signature.hpp"

namespace regroup::collective {

struct Launch;

/// Numbers the operations on a member's device, records them, and knows at which of them the device
/// stands. NCCL says none of that. Any thread.
class LaunchLog {
 public:
  /// A group in one generation.
  struct Site {
    int index = 0;
    std::string name;
    std::vector<Rank> ranks;  ///< Roster indices.
    Rank self = 0;
  };

  using Enqueue = std::function<std::shared_ptr<Launch>()>;

  explicit LaunchLog(std::shared_ptr<trace::FlightRecorder> flight) : flight_(std::move(flight)) {}

  /// Calls `launch`, which puts `operations` on a stream.
  std::shared_ptr<Launch> record(std::shared_ptr<const Site> site,
                                 std::span<const Operation> operations, const Enqueue& enqueue);

  /// For a new generation.
  void clear();

  /// Adds the oldest unfinished launch. What is queued behind it on its stream has not begun.
  /// If the program `went_on`, the wait blocks only where more is queued behind it.
  void describe(Stall& stall, bool went_on,
                const std::function<MemberId(int entry)>& member_at) const;

 private:
  struct Call {
    Stall::Channel channel;
    std::uint64_t sequence = 0;
    Signature signature;
    Kind kind = Kind::barrier;
    trace::FlightRecorder::Ticket record = {};
  };

  struct Entry {
    std::shared_ptr<const Site> site;
    std::vector<Call> calls;
    std::shared_ptr<Launch> launch;
  };

  std::vector<Call> number(const Site& site, std::span<const Operation> operations);
  void end(std::span<const Call> calls, trace::FlightRecorder::Outcome outcome) const;

  const std::shared_ptr<trace::FlightRecorder> flight_;
  mutable std::mutex mutex_;
  std::map<Stall::Channel, std::uint64_t> counts_;
  std::deque<Entry> entries_;  // Oldest first.
};

}  // namespace regroup::collective
