#include "recovery/control/launcher_ipc.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>

#include "src/base/codec.hpp"

namespace regroup {
namespace {

struct IpcFormat {
  static constexpr int version = 3;
  static constexpr const char* other_version = "the worker runs another version of Regroup";
  static constexpr std::size_t max_bytes = 512;
};

/// The only message that a launcher sends.
constexpr std::string_view leave = "leave";

Fd make_socket() { return Fd(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)); }

/// Binds or connects, as `how` says. The name is in Linux's abstract namespace, so no file is left
/// behind.
bool attach(const Fd& socket, std::string_view name, int (*how)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t bytes = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return how(socket.get(), reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + 1 + bytes) == 0;
}

std::optional<ucred> peer_of(const Fd& socket) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0) return std::nullopt;
  return peer;
}

bool send(const Fd& socket, std::string_view message) {
  return ::send(socket.get(), message.data(), message.size(), MSG_NOSIGNAL) > 0;
}

/// Returns nothing if no message is waiting, and an empty string if the other end has closed.
std::optional<std::string> receive(const Fd& socket) {
  std::array<char, IpcFormat::max_bytes> message{};
  ssize_t bytes = ::recv(socket.get(), message.data(), message.size(), 0);
  // A peer that closes with unread messages resets the connection. The reset is reported once, and
  // after that the messages that the peer had sent can still be read.
  if (bytes < 0 && errno == ECONNRESET)
    bytes = ::recv(socket.get(), message.data(), message.size(), 0);
  if (bytes < 0 && errno == EAGAIN) return std::nullopt;
  return std::string(message.data(), std::max<ssize_t>(bytes, 0));
}

}  // namespace

std::string WorkerStatus::encode() const { return codec::encode<IpcFormat>(*this); }

WorkerStatus WorkerStatus::decode(std::string_view text) {
  return codec::decode<IpcFormat, WorkerStatus>(text);
}

WorkerStatus WorkerStatus::of(const Options& options) {
  return {.rank = options.rank.value_or(-1),
          .heartbeat_timeout = options.heartbeat_timeout,
          .grace_period = options.grace_period,
          .restartable = options.strategies.recover || options.strategies.elastic};
}

LauncherIpc::LauncherIpc(const Options& options) : status_(WorkerStatus::of(options)) {
  const char* name = std::getenv(launcher_variable);
  if (name == nullptr) return;
  Fd socket = make_socket();
  if (!attach(socket, name, ::connect)) return;
  socket_ = std::move(socket);
  if (const auto launcher = peer_of(socket_)) output_.emplace(launcher->pid, socket_);
}

void LauncherIpc::update(const std::function<void(WorkerStatus&)>& change) {
  if (!socket_) return;
  const std::lock_guard lock(mutex_);
  change(status_);
  if (status_ != last_sent_ && send(socket_, status_.encode())) last_sent_ = status_;
}

bool LauncherIpc::asked_to_leave() const { return socket_ && receive(socket_) == leave; }

WorkerIpc::WorkerIpc() : name_("regroup-" + random_key()), listener_(make_socket()) {
  if (!listener_ || !attach(listener_, name_, ::bind) || ::listen(listener_.get(), 8) != 0) {
    throw_errno("cannot make a socket for a worker");
  }
}

bool WorkerIpc::accept() {
  Fd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  const std::optional<ucred> peer = peer_of(socket);
  if (!peer || peer->uid != ::geteuid()) return false;
  socket_ = std::move(socket);
  return true;
}

bool WorkerIpc::listen() {
  bool has_update = false;
  while (socket_ || accept()) {
    const std::optional<std::string> message = receive(socket_);
    if (!message) break;
    if (message->empty()) {
      socket_ = {};
      continue;
    }
    try {
      status_ = WorkerStatus::decode(*message);
      has_update = true;
    } catch (const codec::Malformed&) {
      // The launcher treats a worker of another release like a program that reports nothing.
    }
  }
  return has_update;
}

void WorkerIpc::ask_to_leave() const { send(socket_, leave); }

}  // namespace regroup
