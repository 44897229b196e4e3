#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "src/base/options.hpp"

// The little that the control plane needs of Asio, which stays in one translation unit.
namespace regroup {

/// An ordered stream of messages, one to a line, under TLS between two who hold the job's key. A
/// forked child does not keep it open. Use it on its loop's thread.
class Connection {
 public:
  enum class Failure : std::uint8_t {
    closed,   ///< The peer has hung up, or has died.
    broken,   ///< By a reset or a timeout, which says nothing of a peer on another machine.
    refused,  ///< By another machine, or by a firewall on the way there.
    absent,   ///< This machine's own kernel says that nobody listens there.
    foreign,  ///< Whoever listens there is not of this job.
  };

  using Text = std::shared_ptr<const std::string>;

  struct Handlers {
    std::function<void(std::string_view message)> message;
    std::function<void(Failure, const std::string& why)> closed;  ///< Not called after close().
  };

  virtual ~Connection() = default;

  /// Call it before returning to the loop. A handler may call it again, for what follows.
  virtual void start(Handlers handlers) = 0;

  /// Never blocks. A peer that lets too much pile up is dropped.
  void send(std::string message) {
    send_shared({}, std::make_shared<const std::string>(std::move(message)));
  }

  /// One message, of `head` and then `body`, which many connections may be sending.
  virtual void send_shared(std::string head, Text body) = 0;

  /// Stops the handlers, and hangs up once what was sent has left.
  virtual void close() = 0;

  /// Stops the handlers, and drops it at once. The peer finds it broken.
  virtual void reset() = 0;

  /// Whether TCP has tried twice in vain to reach the peer's machine, and is backing off.
  virtual bool is_stalled() const = 0;
};

/// Looks a name up, for `patience` if it is not known yet. Throws UsageError if it cannot, or if
/// the address is not loopback and there is no `job_key`.
Address resolve(const Address& address, const std::string& job_key, Duration patience = {});

/// Whether a numeric address is one of this machine's own.
bool is_on_this_machine(const Address& address);

/// Runs handlers on one background thread. Set it up, then start() it. Addresses are numeric.
class EventLoop {
 public:
  /// Callers that have yet to prove the key. One more drops the oldest.
  static constexpr std::size_t most_strangers = 256;

  /// See Connection::Failure.
  enum class ProbeResult : std::uint8_t { answered, unanswered, refused, absent };

  explicit EventLoop(std::string job_key = {});
  ~EventLoop();

  /// Passes on the callers that prove the key. Returns the address that it got, as port 0 means
  /// any. Throws std::system_error if it is taken.
  Address listen(const Address& address, std::function<void(std::shared_ptr<Connection>)> accepted);
  void stop_listening();

  /// Returns at once. What is sent waits until both sides have proven the key. With
  /// `patience`, it breaks if the peer's machine has not answered by then.
  std::shared_ptr<Connection> dial(const Address& address, std::optional<Duration> patience = {});

  /// Finds out whether anything listens there. Only the host's kernel has to answer. A lack of
  /// descriptors here is held against nobody, and counts as answered.
  void probe(const Address& address, Duration patience, std::function<void(ProbeResult)> done);

  /// Calls `tick` now and then again, each time after the pause that it returns.
  void repeat(std::function<Duration()> tick);

  /// Nothing is called once the loop is stopping.
  void after(Duration delay, std::function<void()> task);

  /// Any thread.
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
