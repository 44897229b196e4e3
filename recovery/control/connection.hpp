#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "src/base/options.hpp"

// The networking of the control plane. It hides Asio from the rest of the library.
namespace regroup {

/// An ordered stream of text messages under TLS, between two processes that hold the job's key. A
/// message must not contain a newline. A forked child does not keep the connection open. Use it on
/// its loop's thread.
class Connection {
 public:
  enum class Failure : std::uint8_t {
    closed,   ///< The peer has closed its end, or has died.
    broken,   ///< A reset or a timeout, which does not show that a remote peer is dead.
    refused,  ///< Another machine has refused it, or a firewall on the way there has.
    absent,   ///< This machine's own kernel says that nobody listens there.
    foreign,  ///< The process that listens there does not belong to this job.
  };

  using Text = std::shared_ptr<const std::string>;

  struct Handlers {
    std::function<void(std::string_view message)> message;
    std::function<void(Failure, const std::string& why)> closed;  ///< Not called after close().
  };

  virtual ~Connection() = default;

  /// Sets the handlers. Call it before returning to the loop. A handler may call it again, to
  /// change the handlers for the messages that follow.
  virtual void start(Handlers handlers) = 0;

  /// Never blocks. If the peer lets too much pile up unread, the connection breaks.
  void send(std::string message) {
    send_shared({}, std::make_shared<const std::string>(std::move(message)));
  }

  /// Sends `head` and `body` as one message. Many connections may share one body.
  virtual void send_shared(std::string head, Text body) = 0;

  /// Stops calling the handlers, and closes the connection once all messages have been sent.
  virtual void close() = 0;

  /// Stops calling the handlers, and drops the connection at once. The peer finds it `broken`.
  virtual void reset() = 0;

  /// Whether TCP has tried twice in vain to reach the peer's machine, and is backing off.
  virtual bool is_stalled() const = 0;
};

/// Resolves a host name, and keeps trying for `timeout` if it is not known yet. Throws UsageError
/// if that fails, or if the address is not loopback and there is no `job_key`.
Address resolve(const Address& address, const std::string& job_key, Duration timeout = {});

/// Whether a numeric address is one of this machine's own.
bool is_on_this_machine(const Address& address);

/// Runs connections, timers and tasks on one background thread. Set it up, and then start() it.
/// After that, call it only from its own thread, except for post() and stop(). Addresses must be
/// numeric.
class EventLoop {
 public:
  /// The most accepted connections that have yet to prove the key. One more drops the oldest.
  static constexpr std::size_t max_handshakes = 256;

  /// See Connection::Failure.
  enum class ProbeResult : std::uint8_t { answered, unanswered, refused, absent };

  explicit EventLoop(std::string job_key = {});
  ~EventLoop();

  /// Calls `accepted` with each connection that proves the key. Returns the address with its actual
  /// port, since port 0 means any. Throws std::system_error if it cannot listen there.
  Address listen(const Address& address, std::function<void(std::shared_ptr<Connection>)> accepted);
  void stop_listening();

  /// Returns at once. Messages are held back until both sides have proven the key. With a
  /// `timeout`, the connection breaks if the peer's machine has not answered by then.
  std::shared_ptr<Connection> dial(const Address& address, std::optional<Duration> timeout = {});

  /// Finds out whether anything listens at the address. Only the host's kernel has to answer. If
  /// this process is out of descriptors, the result is `answered`, so that the peer is not blamed.
  void probe(const Address& address, Duration timeout, std::function<void(ProbeResult)> done);

  /// Calls `tick` at once, and then again after each pause that it returns.
  void repeat(std::function<Duration()> tick);

  /// Runs `task` after `delay`, unless the loop is stopping by then.
  void after(Duration delay, std::function<void()> task);

  /// Runs `task` on the loop's thread. Call it from any thread.
  void post(std::function<void()> task);

  /// `epilogue` is the last thing that the thread runs.
  void start(const char* thread_name, std::function<void()> epilogue = {});

  /// Runs `close_all` on the loop, gives its connections a moment to drain, and joins the thread.
  void stop(std::function<void()> close_all);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace regroup
