#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "recovery/control/connection.hpp"

namespace regroup {

/// A Connection between two machines that outlives the TCP connections beneath it.
///
/// A reset may come from a firewall and not from the peer. And after an outage, TCP's back-off
/// delays the next retry by about as long again. So the calling end dials a new TCP connection, and
/// each end repeats the messages that the other has not received. A ResumableConnection closes only
/// if the peer closes it, dies, or no longer knows it. Its owner decides how much silence to
/// accept. Use it on its loop's thread.
///
/// The caller opens each TCP connection with "resume TOKEN RECEIVED IS_NEW", and the answer is
/// "RECEIVED". TOKEN names the ResumableConnection, and RECEIVED counts the messages that the
/// sender has received. Every later message has that count in front of it too.
class ResumableConnection final : public Connection,
                                  public std::enable_shared_from_this<ResumableConnection> {
 public:
  struct Greeting {
    std::string token;
    std::uint64_t received = 0;
    bool is_new = false;

    /// Returns nothing if `text` is not such a greeting.
    static std::optional<Greeting> parse(std::string_view text);
  };

  /// Makes the calling end. Each attempt waits `redial_timeout` for the peer's machine. Until the
  /// peer has answered once, any failure closes the connection.
  static std::shared_ptr<ResumableConnection> dial(EventLoop& loop, Address address,
                                                   Duration redial_timeout);

  /// For the listening end: goes on over the TCP connection on which `greeting` has arrived.
  void resume(const std::shared_ptr<Connection>& connection, const Greeting& greeting);

  void start(Handlers handlers) override { handlers_ = std::move(handlers); }
  void send_shared(std::string head, Text body) override;
  void close() override;
  void reset() override;
  bool is_stalled() const override { return !connection_ || connection_->is_stalled(); }

 private:
  void redial();
  void redial_if_stalled();
  void on_answer(std::string_view text);
  void on_attempt_failed(Failure failure, const std::string& why);
  bool attach(std::shared_ptr<Connection> connection, std::uint64_t confirmed);
  void on_message(std::string_view text);
  bool confirm(std::uint64_t count);
  void fail(Failure failure, const std::string& why);

  Handlers handlers_;
  std::shared_ptr<Connection> connection_;  ///< Null while there is no TCP connection.
  bool is_closed_ = false;
  std::uint64_t received_ = 0;
  std::uint64_t confirmed_ = 0;  ///< How many of our messages the peer is known to have received.
  std::deque<std::pair<std::string, Text>> unconfirmed_;

  // Only for the calling end.
  EventLoop* loop_ = nullptr;
  Address address_;
  Duration redial_timeout_{};
  std::string token_;
  std::shared_ptr<Connection> attempt_;  ///< A TCP connection whose greeting is still unanswered.
  bool is_new_ = true;                   ///< The peer has never answered.
};

}  // namespace regroup
