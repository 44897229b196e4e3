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

struct Message {
  int peer = 0;
  std::span<std::byte> bytes;
};

/// The transport of one communicator of the NCCL double: a local socket for each peer and
/// direction. Data flows one way on a socket, and the receiver's signals flow back. A sender waits
/// for a signal that asks for exactly its number of bytes. So no buffering hides a deadlock, and
/// ranks that disagree hang, as they would in NCCL. Kernels call it from their streams' threads.
class PeerSockets {
 public:
  enum class Result : std::uint8_t { done, garbage, aborted };

  PeerSockets(int size, int rank, const std::atomic<bool>& aborted)
      : rank_(rank), aborted_(aborted), peers_(size) {}

  /// Returns false if the communicator was aborted, or the name is in use.
  bool connect(const std::string& name);

  /// Messages with a peer that has given up end at once, as `garbage`. Messages with a dead peer
  /// end only with an abort.
  Result move(const std::vector<Message>& sends, const std::vector<Message>& recvs);

  /// Stops every peer from waiting for this rank, as an aborted NCCL kernel does.
  void give_up();

  void close() { peers_.clear(); }

  void wait_until_a_peer_took_garbage();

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

  static void send_signal(const Peer& peer, std::uint64_t word);
  static void read_signals(Peer& peer);
  static void advance(Peer& peer);
  void sleep() const;

  const int rank_;
  const std::atomic<bool>& aborted_;
  std::mutex kernel_mutex_;  // A communicator's kernels run one at a time, whatever their streams.
  std::vector<Peer> peers_;
};

}  // namespace doubles
