#include "recovery/control/tcp_connection.hpp"

#include <netinet/tcp.h>

#include <array>
#include <asio/ip/udp.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <deque>

#include "recovery/control/wire.hpp"

namespace regroup::net {
namespace {

using namespace std::chrono_literals;
using Failure = Connection::Failure;

constexpr std::size_t max_unsent_bytes = std::size_t{256} << 20;
constexpr std::size_t max_handshake_bytes = 16384;
constexpr std::size_t max_encrypted_bytes = 16384;
/// A connection sends at most this much before it lets the loop serve the others.
constexpr std::size_t max_bytes_per_turn = std::size_t{96} << 10;
/// How long a closed connection may take to send what is left.
constexpr Duration drain_time = 500ms;
constexpr Duration handshake_timeout = 10s;

/// A Connection over one TCP socket. The handlers of its pending operations keep it alive. Use it
/// on its loop's thread.
class TcpConnection final : public Connection, public std::enable_shared_from_this<TcpConnection> {
 public:
  TcpConnection(asio::io_context& loop, const TlsContext& tls)
      : socket_(loop), timer_(loop), context_(tls) {}

  std::error_code accept(tcp::acceptor& acceptor, HandshakeHandler done) {
    const auto create = [&](int flags) {
      return ::accept4(acceptor.native_handle(), nullptr, nullptr, flags);
    };
    if (auto error = socket_.open_guarded(acceptor.local_endpoint().protocol(), create))
      return error;
    on_handshake_ = std::move(done);
    prepare();
    tls_.emplace(context_, TlsSession::Role::server);
    drop_after(handshake_timeout);
    read();
    return {};
  }

  void connect(const tcp::endpoint& to, std::optional<Duration> timeout) {
    if (const std::error_code error = socket_.open_guarded(to.protocol())) {
      return fail_soon(error.message());
    }
    prepare();
    socket_.async_connect(to, [self = shared_from_this(), to](std::error_code error) {
      self->on_connect(to, error);
    });
    if (!timeout) return;
    // A firewall may reset only the peer's end of the connection, while this end waits for an
    // answer and has nothing to send. A keep-alive probe then makes the peer send a reset here too.
    const int one = 1;
    ::setsockopt(socket_.native_handle(), SOL_SOCKET, SO_KEEPALIVE, &one, sizeof one);
    for (const int seconds : {TCP_KEEPIDLE, TCP_KEEPINTVL}) {
      ::setsockopt(socket_.native_handle(), IPPROTO_TCP, seconds, &one, sizeof one);
    }
    timer_.expires_after(*timeout);
    timer_.async_wait([self = shared_from_this()](std::error_code cancelled) {
      if (!cancelled && !self->tls_) self->fail(Failure::broken, "its host does not answer");
    });
  }

  void start(Handlers handlers) override {
    handlers_ = std::make_shared<Handlers>(std::move(handlers));
  }

  void send_shared(std::string head, Text body) override {
    if (closed_) return;
    if (unsent_bytes_ > max_unsent_bytes) return fail_soon("it does not read");
    unsent_bytes_ += body->size();
    unsent_.push_back({std::move(head), std::move(body)});
    if (sending_.empty()) write();
  }

  void close() override {
    if (std::exchange(closed_, true)) return;
    if (!is_authenticated_) return drop();
    if (sending_.empty()) write();
    // Reading goes on until the peer closes its end too. Closing a socket with unread data would
    // reset the connection, and the peer could lose our last messages.
    drop_after(drain_time);
  }

  void reset() override {
    std::error_code ignored;
    socket_.set_option(tcp::socket::linger(true, 0), ignored);
    closed_ = true;
    drop();
  }

  bool is_stalled() const override {
    tcp_info info{};
    socklen_t bytes = sizeof info;
    return socket_.guard &&
           ::getsockopt(socket_.guard->fd(), IPPROTO_TCP, TCP_INFO, &info, &bytes) == 0 &&
           std::max(info.tcpi_retransmits, info.tcpi_probes) >= 2;
  }

 private:
  struct Unsent {
    std::string head;
    Text body;
    std::size_t taken = 0;
  };

  void on_connect(const tcp::endpoint& to, const std::error_code& error) {
    if (closed_) return;
    if (is_refusal(error, socket_, to)) {
      return fail(is_own(socket_.get_executor(), to) ? Failure::absent : Failure::refused,
                  "nobody listens");
    }
    if (error) return fail(Failure::broken, error.message());
    // If the network fails now, TCP's back-off must not hold the caller for ever.
    timer_.expires_after(handshake_timeout);
    timer_.async_wait([self = shared_from_this()](std::error_code cancelled) {
      if (!cancelled && !self->is_authenticated_) self->fail(Failure::broken, "it does not answer");
    });
    tls_.emplace(context_, TlsSession::Role::client);
    deliver({});
    read();
  }

  void prepare() {
    std::error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
  }

  void read() {
    socket_.async_read_some(asio::buffer(chunk_), [self = shared_from_this()](std::error_code error,
                                                                              std::size_t bytes) {
      if (error) {
        const bool is_orderly = error == asio::error::eof && !self->was_reset_;
        return self->fail(is_orderly ? Failure::closed : Failure::broken, "its connection closed");
      }
      self->deliver({self->chunk_.data(), bytes});
      self->read();
    });
  }

  void deliver(std::string_view bytes) {
    if (closed_) return;
    TlsSession& tls = tls_.value();
    const std::string text = tls.receive(bytes);
    if (!is_authenticated_) handshake_bytes_ += bytes.size();
    const bool is_established = tls.state() == TlsSession::State::established;
    if (tls.state() == TlsSession::State::failed ||
        (!is_established && handshake_bytes_ > max_handshake_bytes)) {
      if (sending_.empty()) write();  // Send the TLS alert.
      return is_authenticated_ ? fail(Failure::broken, "its bytes were altered on the way")
                               : fail(Failure::foreign, "it is another job's, or has another key");
    }
    if (is_established && !std::exchange(is_authenticated_, true)) {
      timer_.cancel();
      if (on_handshake_) std::exchange(on_handshake_, nullptr)(*this, true);
    }
    if (sending_.empty()) write();
    split(text);
  }

  /// Delivers each complete message, and keeps the rest. A newline ends a message.
  void split(std::string_view text) {
    while (!closed_ && !text.empty()) {
      const std::size_t end = text.find('\n');
      partial_ += text.substr(0, end);
      if (partial_.size() > wire::max_message_bytes) {
        return fail(Failure::closed, "it sent an oversized message");
      }
      if (end == std::string_view::npos) return;
      text.remove_prefix(end + 1);
      std::shared_ptr(handlers_)->message(std::exchange(partial_, {}));
    }
  }

  /// Encrypts only about as much as the socket can take, so that a long message is never copied
  /// whole.
  void encrypt_more() {
    if (!tls_) return;
    std::string text;
    while (is_authenticated_ && !unsent_.empty() && text.size() < max_encrypted_bytes) {
      auto& [head, body, taken] = unsent_.front();
      const std::size_t bytes = std::min(body->size() - taken, max_encrypted_bytes);
      text.append(std::exchange(head, {}))
          .append(*body, std::exchange(taken, taken + bytes), bytes);
      unsent_bytes_ -= bytes;
      if (taken < body->size()) break;
      text += '\n';
      unsent_.pop_front();
    }
    if (!text.empty()) tls_->send(text);
    tls_->take_output(sending_);
  }

  /// Whatever fits into the socket is sent before this returns, because the process may be about to
  /// die.
  void write() {
    if (sending_.empty()) encrypt_more();
    for (std::size_t turn = 0; !sending_.empty();) {
      const ssize_t sent = ::send(socket_.native_handle(), sending_.data(), sending_.size(),
                                  MSG_DONTWAIT | MSG_NOSIGNAL);
      if (sent < 0 && errno != EAGAIN && errno != EINTR) {
        // The reader reports the failure, after it has delivered the peer's last messages. But the
        // kernel reports a reset only once, so the reader would now see what looks like an orderly
        // close. EPIPE means that the peer really did close its end first.
        was_reset_ = was_reset_ || errno != EPIPE;
        return;
      }
      sending_.erase(0, std::max<ssize_t>(sent, 0));
      const bool is_full = !sending_.empty();
      if (!is_full) encrypt_more();
      turn += std::max<ssize_t>(sent, 0);
      if (is_full || (turn >= max_bytes_per_turn && !sending_.empty())) {
        return socket_.async_wait(tcp::socket::wait_write,
                                  [self = shared_from_this()](std::error_code stopped) {
                                    if (!stopped) self->write();
                                  });
      }
    }
    sending_.shrink_to_fit();
    std::error_code ignored;
    if (closed_) socket_.shutdown(tcp::socket::shutdown_send, ignored);
  }

  void fail(Failure failure, const std::string& why) {
    const bool was_closed = std::exchange(closed_, true);
    drop();
    if (!was_closed && handlers_) std::shared_ptr(handlers_)->closed(failure, why);
  }

  /// Fails from the loop, because a handler must never run inside a call that its owner has made.
  void fail_soon(std::string why) {
    asio::post(socket_.get_executor(), [self = shared_from_this(), why = std::move(why)] {
      self->fail(Failure::broken, why);
    });
  }

  void drop_after(Duration time) {
    timer_.expires_after(time);
    timer_.async_wait([self = shared_from_this()](std::error_code cancelled) {
      if (!cancelled && (self->closed_ || !self->is_authenticated_)) self->drop();
    });
  }

  void drop() {
    socket_.close_guarded();
    timer_.cancel();
    if (on_handshake_) std::exchange(on_handshake_, nullptr)(*this, false);
  }

  Guarded<tcp::socket> socket_;
  asio::steady_timer timer_;
  const TlsContext& context_;
  std::optional<TlsSession> tls_;  ///< Set once TCP is connected.
  std::size_t handshake_bytes_ = 0;
  bool is_authenticated_ = false;
  HandshakeHandler on_handshake_;
  std::shared_ptr<Handlers> handlers_;  ///< A handler may replace itself while it runs.
  bool closed_ = false;
  bool was_reset_ = false;
  std::array<char, 16384> chunk_{};
  std::string partial_;
  std::deque<Unsent> unsent_;
  std::size_t unsent_bytes_ = 0;
  std::string sending_;  ///< Encrypted bytes that the socket has yet to take.
};

}  // namespace

/// Connecting a datagram socket sends nothing. It only makes the kernel choose a source address.
bool is_own(const asio::any_io_executor& executor, const tcp::endpoint& to) {
  if (to.address().is_loopback()) return true;
  std::error_code error;
  asio::ip::udp::socket socket(executor);
  socket.connect({to.address(), to.port()}, error);
  return !error && socket.local_endpoint(error).address() == to.address();
}

/// If nobody listens, the kernel may give a socket the very port that it is connecting to, and the
/// socket then connects to itself.
bool is_refusal(const std::error_code& error, const tcp::socket& socket, const tcp::endpoint& to) {
  std::error_code ignored;
  return error ? error == asio::error::connection_refused : socket.local_endpoint(ignored) == to;
}

std::shared_ptr<Connection> dial(asio::io_context& loop, const TlsContext& tls,
                                 const tcp::endpoint& to, std::optional<Duration> timeout) {
  auto connection = std::make_shared<TcpConnection>(loop, tls);
  connection->connect(to, timeout);
  return connection;
}

std::shared_ptr<Connection> accept(asio::io_context& loop, const TlsContext& tls,
                                   tcp::acceptor& acceptor, HandshakeHandler done,
                                   std::error_code& error) {
  auto connection = std::make_shared<TcpConnection>(loop, tls);
  error = connection->accept(acceptor, std::move(done));
  return connection;
}

}  // namespace regroup::net
