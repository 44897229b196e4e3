#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "recovery/control/connection.hpp"

namespace regroup {

/// An ordered stream of messages between two machines, which outlives the connections beneath it.
///
/// A reset may come from a firewall, and after an outage TCP waits as long again before it retries.
/// So the caller dials anew, and each end repeats what the other has not had. A line closes only
/// when the peer hangs up or dies, or no longer knows it. Its owner decides how long to bear
/// silence. Use it on its loop's thread.
///
/// The caller opens each connection with "line TOKEN RECEIVED IS_NEW", and the answer is
/// "RECEIVED". Every later message has that count before it.
class ResumableConnection final : public Connection,
                                  public std::enable_shared_from_this<ResumableConnection> {
 public:
  struct Greeting {
    std::string token;
    std::uint64_t received = 0;
    bool is_new = false;

    /// Empty if that first message is not a line's.
    static std::optional<Greeting> parse(std::string_view text);
  };

  /// The caller's end. Each call waits `patience` for the peer's machine. Until the first answer,
  /// any failure closes it.
  static std::shared_ptr<ResumableConnection> dial(EventLoop& loop, Address address,
                                                   Duration patience);

  /// The listener's end goes on over this connection, by which `greeting` has come.
  void answer(std::shared_ptr<Connection> connection, const Greeting& greeting);

  void start(Handlers handlers) override { handlers_ = std::move(handlers); }
  void send_shared(std::string head, Text body) override;
  void close() override;
  void reset() override;
  bool is_stalled() const override { return !connection_ || connection_->is_stalled(); }

 private:
  void call();
  void watch();
  void hear_answer(std::string_view text);
  void lose_call(Failure failure, const std::string& why);
  bool attach(std::shared_ptr<Connection> connection, std::uint64_t confirmed);
  void hear(std::string_view text);
  bool confirm(std::uint64_t count);
  void fail(Failure failure, const std::string& why);

  Handlers handlers_;
  std::shared_ptr<Connection> connection_;  ///< None while the line is down.
  bool is_closed_ = false;
  std::uint64_t received_ = 0;
  std::uint64_t confirmed_ = 0;
  std::deque<std::pair<std::string, Text>> unconfirmed_;

  // The caller's.
  EventLoop* loop_ = nullptr;
  Address address_;
  Duration patience_{};
  std::string token_;
  std::shared_ptr<Connection> call_;  ///< That has yet to be answered.
  bool is_new_ = true;
};

}  // namespace regroup
