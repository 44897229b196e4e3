#include "recovery/control/connection.hpp"

#include <netinet/tcp.h>

#include <array>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/ip/udp.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <deque>
#include <list>
#include <optional>

#include "recovery/control/fork_guard.hpp"
#include "recovery/control/tls.hpp"
#include "recovery/control/wire.hpp"
#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/posix.hpp"
#include "src/base/user_key.hpp"

namespace regroup {
namespace {

using asio::ip::tcp;
using namespace std::chrono_literals;
using Failure = Connection::Failure;

constexpr std::size_t most_unsent_bytes = std::size_t{256} << 20;
constexpr std::size_t most_handshake_bytes = 16384;
constexpr std::size_t most_encrypted_bytes = 16384;
/// One connection sends no more before the loop serves the others.
constexpr std::size_t most_bytes_a_turn = std::size_t{96} << 10;
constexpr Duration drain_time = 500ms;
constexpr Duration handshake_time = 10s;
/// A caller has at least this long to prove the key, however many others are waiting.
constexpr Duration least_handshake_time = 250ms;

/// Port 0 if the host is not numeric, which no connection survives.
tcp::endpoint endpoint_of(const Address& address) {
  std::error_code error;
  const auto ip = asio::ip::make_address(address.host, error);
  return {ip, error ? std::uint16_t{0} : address.port};
}

/// Connecting a datagram socket only asks the kernel for a route.
bool is_own(const asio::any_io_executor& executor, const tcp::endpoint& to) {
  if (to.address().is_loopback()) return true;
  std::error_code error;
  asio::ip::udp::socket socket(executor);
  socket.connect({to.address(), to.port()}, error);
  return !error && socket.local_endpoint(error).address() == to.address();
}

/// With nobody listening, the kernel may give a socket the very port that it is calling.
bool is_refusal(const std::error_code& error, const tcp::socket& socket, const tcp::endpoint& to) {
  std::error_code ignored;
  return error ? error == asio::error::connection_refused : socket.local_endpoint(ignored) == to;
}

/// Opens `socket` from the system call `create`. Asio's own calls would leave a moment in which a
/// child could inherit it, as a worker does that the launcher starts while another is calling.
template <class Socket>
std::error_code open_guarded(Socket& socket, std::optional<ForkGuard>& guard, const tcp& protocol,
                             const std::function<int(int flags)>& create) {
  std::error_code error;
  guard.emplace([&] {
    const int fd = create(SOCK_CLOEXEC);
    if (fd < 0) error.assign(errno, std::generic_category());
    return fd;
  });
  if (error) return error;
  Fd fd(guard->fd());
  socket.assign(protocol, fd.get(), error);
  if (error) guard.reset();
  if (!error) fd.release();
  return error;
}

template <class Socket>
std::error_code open_guarded(Socket& socket, std::optional<ForkGuard>& guard, const tcp& protocol) {
  return open_guarded(socket, guard, protocol, [&](int flags) {
    return ::socket(protocol.family(), SOCK_STREAM | flags, 0);
  });
}

class TcpConnection final : public Connection, public std::enable_shared_from_this<TcpConnection> {
 public:
  TcpConnection(asio::io_context& loop, const TlsContext& tls, TlsSession::Role role)
      : socket_(loop), timer_(loop), context_(tls), role_(role) {}

  /// Takes a caller that is waiting there. Never blocks.
  std::error_code accept(tcp::acceptor& acceptor) {
    return open_guarded(socket_, guard_, acceptor.local_endpoint().protocol(), [&](int flags) {
      return ::accept4(acceptor.native_handle(), nullptr, nullptr, flags);
    });
  }

  /// Calls `done` once, when the caller has proven the key or has been dropped.
  void answer(std::function<void(bool proven)> done) {
    on_verdict_ = std::move(done);
    prepare();
    tls_.emplace(context_, role_);
    drop_after(handshake_time);
    read();
  }

  void call(const tcp::endpoint& to, std::optional<Duration> patience) {
    if (const std::error_code error = open_guarded(socket_, guard_, to.protocol())) {
      return fail_soon(error.message());
    }
    prepare();
    socket_.async_connect(
        to, [self = shared_from_this(), to](std::error_code error) { self->begin(to, error); });
    if (!patience) return;
    // A firewall may reset only the peer's end while this one waits for an answer, with nothing to
    // send. A keep-alive probe then draws the reset.
    const int one = 1;
    ::setsockopt(socket_.native_handle(), SOL_SOCKET, SO_KEEPALIVE, &one, sizeof one);
    for (const int seconds : {TCP_KEEPIDLE, TCP_KEEPINTVL}) {
      ::setsockopt(socket_.native_handle(), IPPROTO_TCP, seconds, &one, sizeof one);
    }
    timer_.expires_after(*patience);
    timer_.async_wait([self = shared_from_this()](std::error_code cancelled) {
      if (!cancelled && !self->tls_) self->fail(Failure::broken, "its host does not answer");
    });
  }

  void start(Handlers handlers) override {
    handlers_ = std::make_shared<Handlers>(std::move(handlers));
  }

  void send_shared(std::string head, Text body) override {
    if (closed_) return;
    if (unsent_bytes_ > most_unsent_bytes) return fail_soon("it does not read");
    unsent_bytes_ += body->size();
    unsent_.push_back({std::move(head), std::move(body)});
    if (sending_.empty()) write();
  }

  void close() override {
    if (std::exchange(closed_, true)) return;
    if (!proven()) return drop();
    if (sending_.empty()) write();
    // Reading goes on until the peer hangs up too: closing over unread data would reset the
    // connection, and the peer could lose our last words.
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
    return guard_ && ::getsockopt(guard_->fd(), IPPROTO_TCP, TCP_INFO, &info, &bytes) == 0 &&
           std::max(info.tcpi_retransmits, info.tcpi_probes) >= 2;
  }

  Duration age() const { return std::chrono::steady_clock::now() - made_; }

 private:
  struct Unsent {
    std::string head;
    Text body;
    std::size_t taken = 0;
  };

  bool proven() const { return is_proven_; }

  void begin(const tcp::endpoint& to, const std::error_code& error) {
    if (closed_) return;
    if (is_refusal(error, socket_, to)) {
      return fail(is_own(socket_.get_executor(), to) ? Failure::absent : Failure::refused,
                  "nobody listens");
    }
    if (error) return fail(Failure::broken, error.message());
    // If the network fails now, TCP's back-off must not hold the caller for ever.
    timer_.expires_after(handshake_time);
    timer_.async_wait([self = shared_from_this()](std::error_code cancelled) {
      if (!cancelled && !self->proven()) self->fail(Failure::broken, "it does not answer");
    });
    tls_.emplace(context_, role_);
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
        const bool has_hung_up = error == asio::error::eof && !self->was_reset_;
        return self->fail(has_hung_up ? Failure::closed : Failure::broken, "its connection closed");
      }
      self->deliver({self->chunk_.data(), bytes});
      self->read();
    });
  }

  void deliver(std::string_view bytes) {
    if (closed_) return;
    TlsSession& tls = tls_.value();
    const std::string text = tls.receive(bytes);
    if (!proven()) handshake_bytes_ += bytes.size();
    const bool is_established = tls.state() == TlsSession::State::established;
    if (tls.state() == TlsSession::State::failed ||
        (!is_established && handshake_bytes_ > most_handshake_bytes)) {
      if (sending_.empty()) write();  // The alert.
      return proven() ? fail(Failure::broken, "its bytes were altered on the way")
                      : fail(Failure::foreign, "it is another job's, or has another key");
    }
    if (is_established && !std::exchange(is_proven_, true)) {
      timer_.cancel();
      if (on_verdict_) std::exchange(on_verdict_, nullptr)(true);
    }
    if (sending_.empty()) write();
    split(text);
  }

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

  /// Only as much as the socket may take, so that a long message is not copied whole.
  void encrypt_more() {
    if (!tls_) return;
    std::string text;
    while (proven() && !unsent_.empty() && text.size() < most_encrypted_bytes) {
      auto& [head, body, taken] = unsent_.front();
      const std::size_t bytes = std::min(body->size() - taken, most_encrypted_bytes);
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

  /// What fits leaves before this returns: the process may be about to die.
  void write() {
    if (sending_.empty()) encrypt_more();
    for (std::size_t turn = 0; !sending_.empty();) {
      const ssize_t sent = ::send(socket_.native_handle(), sending_.data(), sending_.size(),
                                  MSG_DONTWAIT | MSG_NOSIGNAL);
      if (sent < 0 && errno != EAGAIN && errno != EINTR) {
        // The reader reports the failure, after what the peer last said. But the kernel tells of a
        // reset only once, and the reader will now see what looks like an orderly end. EPIPE means
        // that the peer had closed its end first.
        was_reset_ = was_reset_ || errno != EPIPE;
        return;
      }
      sending_.erase(0, std::max<ssize_t>(sent, 0));
      const bool is_full = !sending_.empty();
      if (!is_full) encrypt_more();
      turn += std::max<ssize_t>(sent, 0);
      if (is_full || (turn >= most_bytes_a_turn && !sending_.empty())) {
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

  /// Handlers never run inside a call of their owner's.
  void fail_soon(std::string why) {
    asio::post(socket_.get_executor(), [self = shared_from_this(), why = std::move(why)] {
      self->fail(Failure::broken, why);
    });
  }

  void drop_after(Duration time) {
    timer_.expires_after(time);
    timer_.async_wait([self = shared_from_this()](std::error_code cancelled) {
      if (!cancelled && (self->closed_ || !self->proven())) self->drop();
    });
  }

  void drop() {
    std::error_code ignored;
    guard_.reset();
    socket_.close(ignored);
    timer_.cancel();
    if (on_verdict_) std::exchange(on_verdict_, nullptr)(false);
  }

  const std::chrono::steady_clock::time_point made_ = std::chrono::steady_clock::now();
  tcp::socket socket_;
  std::optional<ForkGuard> guard_;
  asio::steady_timer timer_;
  const TlsContext& context_;
  const TlsSession::Role role_;
  std::optional<TlsSession> tls_;  ///< Once TCP is connected.
  std::size_t handshake_bytes_ = 0;
  bool is_proven_ = false;
  std::function<void(bool)> on_verdict_;
  std::shared_ptr<Handlers> handlers_;  ///< A handler may replace itself while it runs.
  bool closed_ = false;
  bool was_reset_ = false;
  std::array<char, 16384> chunk_{};
  std::string partial_;
  std::deque<Unsent> unsent_;
  std::size_t unsent_bytes_ = 0;
  std::string sending_;  ///< Encrypted.
};

}  // namespace

Address resolve(const Address& address, const std::string& job_key, Duration patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  asio::io_context context;
  for (bool first = true;; first = false) {
    std::error_code error;
    const auto found = tcp::resolver(context).resolve(address.host, std::to_string(address.port),
                                                      tcp::resolver::numeric_service, error);
    if (!error && !found.empty()) {
      const asio::ip::address ip = found.begin()->endpoint().address();
      require(ip.is_loopback() || !job_key.empty(),
              "{} is not a loopback address, so the job needs a key: give every member the same "
              "REGROUP_JOB_KEY or REGROUP_JOB_KEY_FILE",
              to_string(address));
      return {ip.to_string(), address.port};
    }
    require(std::chrono::steady_clock::now() < deadline, "cannot resolve {}: {}",
            to_string(address), error.message());
    if (first)
      log::warning("waiting for the name {} to resolve: {}", address.host, error.message());
    std::this_thread::sleep_for(200ms);
  }
}

bool is_on_this_machine(const Address& address) {
  asio::io_context context;
  return is_own(context.get_executor(), endpoint_of(address));
}

struct EventLoop::Impl {
  using Accepted = std::function<void(std::shared_ptr<Connection>)>;

  struct Listener {
    Listener(asio::io_context& loop, const tcp::endpoint& at, Accepted handler)
        : acceptor(loop), pause(loop), accepted(std::move(handler)) {
      if (const std::error_code error = open_guarded(acceptor, guard, at.protocol())) {
        throw std::system_error(error);
      }
      acceptor.set_option(tcp::acceptor::reuse_address(true));
      acceptor.non_blocking(true);
      acceptor.bind(at);
      acceptor.listen();
    }

    tcp::acceptor acceptor;
    std::optional<ForkGuard> guard;
    asio::steady_timer pause;
    Accepted accepted;
    std::error_code trouble;  ///< As last warned of.
  };

  struct Visit {
    explicit Visit(asio::io_context& loop) : socket(loop), timer(loop) {}

    tcp::socket socket;
    std::optional<ForkGuard> guard;
    asio::steady_timer timer;
  };

  void accept(Listener& listener) {
    if (!listener.acceptor.is_open()) return;
    const auto again = [this, &listener](std::error_code = {}) { accept(listener); };
    if (strangers.size() >= most_strangers && strangers.front()->age() < least_handshake_time) {
      listener.pause.expires_after(1ms);  // The next callers wait in the kernel's backlog.
      return listener.pause.async_wait(again);
    }
    auto caller = std::make_shared<TcpConnection>(context, tls(), TlsSession::Role::server);
    const std::error_code error = caller->accept(listener.acceptor);
    if (!error) challenge(listener, std::move(caller));
    if (!error || error == std::errc::connection_aborted) return asio::post(context, again);
    if (error == std::errc::operation_would_block) {
      return listener.acceptor.async_wait(tcp::acceptor::wait_read, again);
    }
    if (std::exchange(listener.trouble, error) != error) {
      log::warning("cannot take a call on port {}: {}", listener.acceptor.local_endpoint().port(),
                   error.message());
    }
    listener.pause.expires_after(50ms);  // Out of descriptors, most likely: do not spin.
    listener.pause.async_wait(again);
  }

  void challenge(Listener& listener, std::shared_ptr<TcpConnection> caller) {
    if (strangers.size() >= most_strangers) drop_oldest_stranger();
    const auto stranger = strangers.insert(strangers.end(), std::move(caller));
    (*stranger)->answer([this, &listener, stranger](bool proven) {
      const std::shared_ptr<TcpConnection> connection = std::move(*stranger);
      strangers.erase(stranger);
      if (proven) listener.accepted(connection);
    });
  }

  void drop_oldest_stranger() { std::shared_ptr(strangers.front())->close(); }

  void repeat() {
    if (stopping) return;
    timer.expires_after(tick());
    timer.async_wait([this](std::error_code) { repeat(); });
  }

  /// It takes milliseconds to make, and many loops never need one.
  const TlsContext& tls() { return tls_context ? *tls_context : tls_context.emplace(job_key); }

  const std::string job_key;
  std::optional<TlsContext> tls_context = {};
  asio::io_context context{1};
  asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
  std::list<Listener> listeners;
  std::list<std::shared_ptr<TcpConnection>> strangers;
  std::list<Visit> visits;
  std::list<asio::steady_timer> delays;
  asio::steady_timer timer{context};
  std::function<Duration()> tick;
  bool stopping = false;
  std::thread thread;
};

EventLoop::EventLoop(std::string job_key)
    : impl_(new Impl{job_key.empty() ? user_key() : std::move(job_key)}) {}

EventLoop::~EventLoop() { REGROUP_CHECK(!impl_->thread.joinable()); }

Address EventLoop::listen(const Address& address, Impl::Accepted accepted) try {
  Impl::Listener& listener =
      impl_->listeners.emplace_back(impl_->context, endpoint_of(address), std::move(accepted));
  post([this, &listener] { impl_->accept(listener); });
  return {address.host, listener.acceptor.local_endpoint().port()};
} catch (const std::system_error& error) {
  throw std::system_error(error.code(), "cannot listen on " + to_string(address));
}

void EventLoop::stop_listening() {
  for (Impl::Listener& listener : impl_->listeners) {
    std::error_code ignored;
    listener.guard.reset();
    listener.acceptor.close(ignored);
    listener.pause.cancel();
  }
  while (!impl_->strangers.empty()) impl_->drop_oldest_stranger();
}

std::shared_ptr<Connection> EventLoop::dial(const Address& address,
                                            std::optional<Duration> patience) {
  auto connection =
      std::make_shared<TcpConnection>(impl_->context, impl_->tls(), TlsSession::Role::client);
  connection->call(endpoint_of(address), patience);
  return connection;
}

void EventLoop::probe(const Address& address, Duration patience,
                      std::function<void(ProbeResult)> done) {
  if (impl_->stopping) return;
  const tcp::endpoint to = endpoint_of(address);
  const auto visit = impl_->visits.emplace(impl_->visits.end(), impl_->context);
  if (open_guarded(visit->socket, visit->guard, to.protocol())) {
    impl_->visits.erase(visit);
    return post([done = std::move(done)] { done(ProbeResult::answered); });
  }

  // The outcome cuts the wait short. After a pause of this process both are due, and it still
  // counts.
  const auto outcome = std::make_shared<ProbeResult>(ProbeResult::unanswered);
  visit->socket.async_connect(to,
                              [visit, outcome = std::weak_ptr(outcome), to](std::error_code error) {
                                const std::shared_ptr<ProbeResult> result = outcome.lock();
                                if (!result) return;
                                if (!error) *result = ProbeResult::answered;
                                if (is_refusal(error, visit->socket, to))
                                  *result = ProbeResult::refused;
                                if (*result != ProbeResult::unanswered) visit->timer.cancel();
                              });
  visit->timer.expires_after(patience);
  visit->timer.async_wait([this, visit, outcome, to, done = std::move(done)](std::error_code) {
    std::error_code unconnected;
    static_cast<void>(visit->socket.remote_endpoint(unconnected));
    if (!unconnected && *outcome != ProbeResult::refused) *outcome = ProbeResult::answered;
    if (*outcome == ProbeResult::refused && is_own(impl_->context.get_executor(), to))
      *outcome = ProbeResult::absent;
    impl_->visits.erase(visit);
    if (!impl_->stopping) done(*outcome);
  });
}

void EventLoop::repeat(std::function<Duration()> tick) {
  post([this, tick = std::move(tick)] {
    impl_->tick = tick;
    impl_->repeat();
  });
}

void EventLoop::after(Duration delay, std::function<void()> task) {
  if (impl_->stopping) return;
  const auto timer = impl_->delays.emplace(impl_->delays.end(), impl_->context, delay);
  timer->async_wait([this, timer, task = std::move(task)](std::error_code) {
    impl_->delays.erase(timer);
    if (!impl_->stopping) task();
  });
}

void EventLoop::post(std::function<void()> task) { asio::post(impl_->context, std::move(task)); }

void EventLoop::start(const char* thread_name, std::function<void()> epilogue) {
  impl_->thread = start_thread(thread_name, [this, epilogue = std::move(epilogue)] {
    impl_->context.run();
    if (epilogue) epilogue();
  });
}

void EventLoop::stop(std::function<void()> close_all) {
  post([this, close_all = std::move(close_all)] {
    impl_->stopping = true;
    stop_listening();
    for (Impl::Visit& visit : impl_->visits) visit.timer.cancel();
    for (asio::steady_timer& delay : impl_->delays) delay.cancel();
    impl_->timer.cancel();
    impl_->work.reset();
    close_all();
  });
  impl_->thread.join();
}

}  // namespace regroup
