#include "recovery/control/tls.hpp"

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>

#include <array>
#include <atomic>
#include <chrono>
#include <thread>

#include "src/base/check.hpp"

namespace regroup {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view identity = "regroup";

const unsigned char* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

/// OpenSSL frees its tables in exit(), while a member's threads still run, and any library that
/// starts it first makes that unavoidable. So each use passes this gate, which closes just before.
/// It waits only briefly for the users, since one may be a thread that a fork has left behind.
class ExitGate {
 public:
  ExitGate() { REGROUP_CHECK(OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1); }
  ExitGate(const ExitGate&) = delete;
  ExitGate& operator=(const ExitGate&) = delete;
  ~ExitGate() {
    is_closed_ = true;
    const auto deadline = std::chrono::steady_clock::now() + 1s;
    while (users_ > 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  }

  class Pass {
   public:
    Pass() {
      ++users_;
      if (!is_closed_) return;
      --users_;
      std::this_thread::sleep_for(10s);  // The process ends long before.
      ++users_;
    }
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass() { --users_; }
  };

 private:
  static inline std::atomic<int> users_ = 0;
  static inline std::atomic<bool> is_closed_ = false;
};

// It is made first so that it outlives a Job in static storage.
[[gnu::init_priority(101)]] const ExitGate exit_gate;

template <auto release, class Object>
void release_at_gate(Object* object) {
  const ExitGate::Pass pass;
  release(object);
}

std::string hmac(std::string_view key, std::string_view text) {
  const ExitGate::Pass pass;
  std::string digest(32, '\0');
  REGROUP_CHECK(HMAC(EVP_sha256(), key.empty() ? "" : key.data(), static_cast<int>(key.size()),
                     unsigned_bytes(text), text.size(),
                     reinterpret_cast<unsigned char*>(digest.data()), nullptr) != nullptr);
  return digest;
}

/// OpenSSL takes a pre-shared key in the form of a session to resume. Null if it cannot be made.
SSL_SESSION* session_for(SSL* ssl) {
  constexpr std::array<unsigned char, 2> aes_128_gcm_sha256{0x13, 0x01};
  const auto& secret = *static_cast<const std::string*>(SSL_get_app_data(ssl));
  SSL_SESSION* session = SSL_SESSION_new();
  if (session != nullptr &&
      SSL_SESSION_set1_master_key(session, unsigned_bytes(secret), secret.size()) == 1 &&
      SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256.data())) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** name, std::size_t* bytes,
              SSL_SESSION** session) {
  *name = unsigned_bytes(identity);
  *bytes = identity.size();
  *session = session_for(ssl);
  return *session != nullptr ? 1 : 0;
}

int find_key(SSL* ssl, const unsigned char* /*name*/, std::size_t /*bytes*/,
             SSL_SESSION** session) {
  *session = session_for(ssl);
  return *session != nullptr ? 1 : 0;
}

}  // namespace

std::string sign(std::string_view key, std::string_view text) {
  const std::string digest = hmac(key, text);
  return fmt::format("{:02x}", fmt::join(unsigned_bytes(digest), unsigned_bytes(digest) + 32, ""));
}

TlsContext::TlsContext(std::string_view job_key)
    : secret_(hmac(job_key, "control")), context_(nullptr, release_at_gate<SSL_CTX_free>) {
  const ExitGate::Pass pass;
  context_.reset(SSL_CTX_new(TLS_method()));
  SSL_CTX* context = context_.get();
  REGROUP_CHECK(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
                SSL_CTX_set1_groups_list(context, "X25519:P-256") == 1);
  SSL_CTX_set_psk_use_session_callback(context, offer_key);
  SSL_CTX_set_psk_find_session_callback(context, find_key);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
}

TlsSession::TlsSession(const TlsContext& context, Role role)
    : ssl_(nullptr, release_at_gate<SSL_free>) {
  const ExitGate::Pass pass;
  ssl_.reset(SSL_new(context.context_.get()));
  if (!ssl_) throw std::bad_alloc();
  SSL_set_app_data(ssl_.get(), &context.secret_);
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  role == Role::client ? SSL_set_connect_state(ssl_.get()) : SSL_set_accept_state(ssl_.get());
}

std::string TlsSession::receive(std::string_view bytes) {
  std::string text;
  if (state_ == State::failed) return text;
  const ExitGate::Pass pass;
  ERR_clear_error();
  BIO_write(SSL_get_rbio(ssl_.get()), bytes.data(), static_cast<int>(bytes.size()));
  std::array<char, 4096> chunk{};
  int result = 0;
  while ((result = SSL_read(ssl_.get(), chunk.data(), chunk.size())) > 0) {
    text.append(chunk.data(), result);
  }
  const bool is_handshake_done = SSL_is_init_finished(ssl_.get()) == 1;
  // A server that shows a certificate in place of the key has proven nothing.
  if (SSL_get_error(ssl_.get(), result) != SSL_ERROR_WANT_READ ||
      (is_handshake_done && SSL_session_reused(ssl_.get()) != 1)) {
    state_ = State::failed;
    return {};
  }
  if (is_handshake_done) state_ = State::established;
  return text;
}

void TlsSession::send(std::string_view text) {
  const ExitGate::Pass pass;
  ERR_clear_error();
  std::size_t written = 0;
  if (SSL_write_ex(ssl_.get(), text.data(), text.size(), &written) != 1) state_ = State::failed;
}

void TlsSession::take_output(std::string& bytes) {
  const ExitGate::Pass pass;
  BIO* output = SSL_get_wbio(ssl_.get());
  const std::size_t count = BIO_ctrl_pending(output);
  bytes.resize(bytes.size() + count);
  BIO_read(output, bytes.data() + bytes.size() - count, static_cast<int>(count));
}

}  // namespace regroup
