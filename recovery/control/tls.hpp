#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct ssl_st;
struct ssl_ctx_st;

namespace regroup {

/// HMAC-SHA256, in hexadecimal.
std::string sign(std::string_view key, std::string_view text);

/// The settings for TLS 1.3 with the job's key as the pre-shared key, and no certificates. It is
/// immutable.
class TlsContext {
 public:
  explicit TlsContext(std::string_view job_key);

 private:
  friend class TlsSession;

  std::string secret_;
  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

/// One end of a TLS connection. It does no I/O: its owner carries the bytes. Use it from one thread
/// at a time.
class TlsSession {
 public:
  enum class Role : std::uint8_t { client, server };
  enum class State : std::uint8_t { handshaking, established, failed };

  /// `context` must outlive the session.
  TlsSession(const TlsContext& context, Role role);

  /// Takes bytes from the peer, and returns the text that they complete. A client begins the
  /// handshake at its first call.
  std::string receive(std::string_view bytes);

  /// Encrypts `text`. The session must be established.
  void send(std::string_view text);

  /// Appends the bytes that must be sent to the peer.
  void take_output(std::string& bytes);

  State state() const noexcept { return state_; }

 private:
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  State state_ = State::handshaking;
};

}  // namespace regroup
