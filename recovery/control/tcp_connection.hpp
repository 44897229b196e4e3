#pragma once

#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <functional>
#include <memory>
#include <optional>

#include "recovery/control/connection.hpp"
#include "recovery/control/fork_guard.hpp"
#include "recovery/control/tls.hpp"
#include "src/base/posix.hpp"

// Connections over TCP and TLS, for EventLoop. Nothing else should include this, as Asio is slow to
// compile.
namespace regroup::net {

using asio::ip::tcp;

/// An Asio socket or acceptor that no child process can inherit.
///
/// Asio's own calls would leave a moment between creating the descriptor and protecting it. A
/// worker that the launcher starts in that moment would keep the socket open.
template <class Socket>
struct Guarded : Socket {
  using Socket::Socket;

  /// Takes the descriptor from the system call `create`, or makes a new socket if there is none.
  std::error_code open_guarded(const tcp& protocol,
                               const std::function<int(int flags)>& create = {}) {
    std::error_code error;
    guard.emplace([&] {
      const int fd = create ? create(SOCK_CLOEXEC)
                            : ::socket(protocol.family(), SOCK_STREAM | SOCK_CLOEXEC, 0);
      if (fd < 0) error.assign(errno, std::generic_category());
      return fd;
    });
    if (error) return error;
    Fd fd(guard->fd());
    this->assign(protocol, fd.get(), error);
    if (error) guard.reset();
    if (!error) fd.release();
    return error;
  }

  void close_guarded() {
    std::error_code ignored;
    guard.reset();
    this->close(ignored);
  }

  std::optional<ForkGuard> guard;
};

/// Whether the address is one of this machine's own.
bool is_own(const asio::any_io_executor& executor, const tcp::endpoint& to);

/// Whether the outcome of a connect() means that nobody listens at `to`.
bool is_refusal(const std::error_code& error, const tcp::socket& socket, const tcp::endpoint& to);

/// See EventLoop::dial().
std::shared_ptr<Connection> dial(asio::io_context& loop, const TlsContext& tls,
                                 const tcp::endpoint& to, std::optional<Duration> timeout);

/// Called once, when an accepted connection has proven the job's key or has been dropped.
using HandshakeHandler = std::function<void(const Connection&, bool is_authenticated)>;

/// Accepts a waiting connection and begins its handshake, or sets `error`. Never blocks.
std::shared_ptr<Connection> accept(asio::io_context& loop, const TlsContext& tls,
                                   tcp::acceptor& acceptor, HandshakeHandler done,
                                   std::error_code& error);

}  // namespace regroup::net
