#include "tests/doubles/peer_sockets.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>

namespace doubles {
namespace {

using regroup::Fd;

constexpr std::uint64_t giving_up = UINT64_MAX;
constexpr std::uint64_t taking_garbage = UINT64_MAX - 1;
constexpr int quietly = MSG_DONTWAIT | MSG_NOSIGNAL;

/// In the abstract namespace, which leaves no file behind.
sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  (name + '-' + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

Fd new_socket() { return Fd(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

}  // namespace

bool PeerSockets::connect(const std::string& name) {
  const Fd listener = new_socket();
  const sockaddr_un own = address_of(name, rank_);
  if (::bind(listener.get(), reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0)
    return false;
  ::listen(listener.get(), SOMAXCONN);

  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == rank_) continue;
    Fd out = new_socket();
    const sockaddr_un to = address_of(name, rank);
    while (::connect(out.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) != 0) {
      if (aborted_) return false;
      ::usleep(500);
    }
    ::send(out.get(), &rank_, sizeof rank_, quietly);
    peers_[rank].out = std::move(out);
  }
  const auto await = [&](const Fd& socket) {
    pollfd entry = {.fd = socket.get(), .events = POLLIN};
    while (!aborted_ && ::poll(&entry, 1, 1) != 1) continue;
    return !aborted_;
  };
  for (std::size_t left = peers_.size() - 1; left > 0;) {
    if (!await(listener)) return false;
    Fd in(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    int rank = 0;
    if (!await(in) || ::recv(in.get(), &rank, sizeof rank, 0) != sizeof rank) continue;
    peers_.at(rank).in = std::move(in);
    --left;
  }
  return true;
}

PeerSockets::Result PeerSockets::move(const std::vector<Message>& sends,
                                      const std::vector<Message>& recvs) {
  const std::lock_guard lock(kernel_mutex_);
  for (const auto& [peer, bytes] : sends) peers_.at(peer).sends.push_back(bytes);
  for (const auto& [peer, bytes] : recvs) peers_.at(peer).recvs.push_back(bytes);
  for (Result result = Result::done; !aborted_; sleep()) {
    bool busy = false;
    for (Peer& peer : peers_) {
      advance(peer);
      if (peer.sends.empty() && peer.recvs.empty()) continue;
      if (peer.gave_up) {
        peer.sends.clear();
        peer.recvs.clear();
        result = Result::garbage;
      } else {
        busy = true;
      }
    }
    if (busy) continue;
    if (result == Result::garbage) {
      for (const Peer& peer : peers_) send_signal(peer, taking_garbage);
    }
    return result;
  }
  return Result::aborted;
}

void PeerSockets::give_up() {
  for (const Peer& peer : peers_) send_signal(peer, giving_up);
}

void PeerSockets::wait_until_a_peer_took_garbage() {
  const std::lock_guard lock(kernel_mutex_);
  for (; !aborted_ && std::ranges::none_of(peers_, &Peer::took_garbage); sleep()) {
    for (Peer& peer : peers_) read_signals(peer);
  }
}

void PeerSockets::send_signal(const Peer& peer, std::uint64_t word) {
  ::send(peer.in.get(), &word, sizeof word, quietly);
}

void PeerSockets::read_signals(Peer& peer) {
  while (peer.out && !peer.dead) {
    std::uint64_t word = 0;
    const ssize_t got = ::recv(peer.out.get(), &word, sizeof word, quietly);
    if (got < 0 && errno == EAGAIN) return;
    if (got <= 0) {
      peer.dead = true;
    } else if (word == giving_up) {
      peer.gave_up = true;
    } else if (word == taking_garbage) {
      peer.took_garbage = true;
    } else {
      peer.wanted.push_back(word);
    }
  }
}

void PeerSockets::advance(Peer& peer) {
  read_signals(peer);
  while (!peer.recvs.empty()) {
    std::span<std::byte>& rest = peer.recvs.front();
    if (!std::exchange(peer.receiving, true)) send_signal(peer, rest.size());
    const ssize_t got = ::recv(peer.in.get(), rest.data(), rest.size(), quietly);
    if (got <= 0) break;
    rest = rest.subspan(got);
    peer.receiving = !rest.empty();
    if (rest.empty()) peer.recvs.pop_front();
  }
  while (!peer.sends.empty()) {
    std::span<std::byte>& rest = peer.sends.front();
    if (!peer.sending) {
      if (peer.wanted.empty() || peer.wanted.front() != rest.size()) break;
      peer.wanted.pop_front();
      peer.sending = true;
    }
    const ssize_t put = ::send(peer.out.get(), rest.data(), rest.size(), quietly);
    if (put <= 0) break;
    rest = rest.subspan(put);
    peer.sending = !rest.empty();
    if (rest.empty()) peer.sends.pop_front();
  }
}

void PeerSockets::sleep() const {
  std::vector<pollfd> entries;
  for (const Peer& peer : peers_) {
    if (!peer.out || peer.dead) continue;
    entries.push_back({peer.out.get(), static_cast<short>(POLLIN | (peer.sending ? POLLOUT : 0))});
    if (peer.receiving) entries.push_back({peer.in.get(), POLLIN});
  }
  ::poll(entries.data(), entries.size(), 2);
}

}  // namespace doubles
