#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "src/base/posix.hpp"

namespace doubles {

struct Transfer {
  int peer = 0;
  std::span<std::byte> bytes;
};

/// A communicator's local sockets, one for each peer and direction. Data flows one way, and against
/// it the receiver's notes. A sender waits for the note that asks for exactly its bytes, so no
/// buffering hides a deadlock, and ranks that disagree hang.
class Wires {
 public:
  enum class Result : std::uint8_t { done, garbage, aborted };

  Wires(int size, int rank, const std::atomic<bool>& aborted)
      : rank_(rank), aborted_(aborted), peers_(size) {}

  /// False if it was aborted, or the name is in use.
  bool connect(const std::string& name);

  /// Transfers with a peer that has given up end at once, as `garbage`. Those with a dead one never
  /// do.
  Result move(const std::vector<Transfer>& sends, const std::vector<Transfer>& recvs);

  /// Lets every peer run on, as an aborted kernel does.
  void give_up();

  void close() { peers_.clear(); }

  /// Waits until a peer has finished with garbage.
  void await_a_victim();

 private:
  struct Peer {
    regroup::Fd out;
    regroup::Fd in;
    std::deque<std::uint64_t> wanted;
    std::deque<std::span<std::byte>> sends;
    std::deque<std::span<std::byte>> recvs;
    bool sending = false;
    bool receiving = false;
    bool gave_up = false;
    bool took_garbage = false;
    bool dead = false;
  };

  static void note(const Peer& peer, std::uint64_t word);
  static void read_notes(Peer& peer);
  static void advance(Peer& peer);
  void sleep() const;

  const int rank_;
  const std::atomic<bool>& aborted_;
  std::mutex turn_;  // A communicator's kernels run one at a time, whatever their streams.
  std::vector<Peer> peers_;
};

}  // namespace doubles
