#include "recovery/control/etcd.hpp"

#include <httplib.h>
#include <openssl/evp.h>

#include <charconv>
#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>

#include "src/base/check.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

using Json = nlohmann::json;

constexpr std::size_t max_reply_bytes = std::size_t{8} << 20;
constexpr time_t timeout_seconds = 1;
/// With a slow disk or during an election, a server may take 7 s over a write before it gives up
/// itself.
constexpr time_t write_timeout_seconds = 8;
constexpr int not_found = 5;  // A gRPC status.

const unsigned char* bytes_of(const std::string& text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string to_base64(const std::string& bytes) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), bytes_of(bytes),
                              static_cast<int>(bytes.size())));
  return text;
}

std::string from_base64(const std::string& text) {
  std::string bytes(text.size(), '\0');
  const int padded = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()), bytes_of(text),
                                     static_cast<int>(text.size()));
  const int size = padded - (text.ends_with("==") ? 2 : text.ends_with('=') ? 1 : 0);
  bytes.resize(std::max(size, 0));
  return bytes;
}

// The gateway leaves out what is zero or empty, and writes 64-bit numbers as strings.

const Json& field(const Json& object, const char* name) {
  static const Json nothing;
  const auto found = object.find(name);
  return found == object.end() ? nothing : *found;
}

std::string text_at(const Json& object, const char* name) {
  const Json& value = field(object, name);
  return value.is_string() ? value.get<std::string>() : std::string();
}

std::int64_t number_at(const Json& object, const char* name) {
  const std::string text = text_at(object, name);
  std::int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// Blocks SIGPIPE on this thread while it lives, and then discards any that is pending. OpenSSL
/// writes without MSG_NOSIGNAL, and the library must not change the program's signal handlers.
class PipeSignalBlock {
 public:
  PipeSignalBlock() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    ::pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }
  PipeSignalBlock(const PipeSignalBlock&) = delete;
  PipeSignalBlock& operator=(const PipeSignalBlock&) = delete;
  ~PipeSignalBlock() {
    if (sigismember(&before_, SIGPIPE) == 1) return;
    const timespec at_once{};
    ::sigtimedwait(&pipe_, nullptr, &at_once);
    ::pthread_sigmask(SIG_UNBLOCK, &pipe_, nullptr);
  }

 private:
  sigset_t pipe_{};
  sigset_t before_{};
};

std::unique_ptr<httplib::ClientImpl> client_for(const Address& server, const Options& options) {
  std::unique_ptr<httplib::ClientImpl> client;
  if (options.etcd_ca.empty()) {
    client = std::make_unique<httplib::ClientImpl>(server.host, server.port);
  } else {
    require(std::ifstream(options.etcd_ca).is_open(), "cannot read {}", quote(options.etcd_ca));
    client = std::make_unique<httplib::SSLClient>(server.host, server.port, options.etcd_cert,
                                                  options.etcd_key);
    require(client->is_valid(), "{} and {} are not a certificate and its key",
            quote(options.etcd_cert), quote(options.etcd_key));
    client->set_ca_cert_path(options.etcd_ca);
    client->enable_server_certificate_verification(true);
  }
  client->set_connection_timeout(timeout_seconds);
  client->set_write_timeout(timeout_seconds);
  client->set_tcp_nodelay(true);
  return client;
}

}  // namespace

class Etcd::Gateway {
 public:
  Gateway(const std::vector<Address>& servers, const Options& options) : servers_(servers) {
    for (const Address& server : servers) clients_.push_back(client_for(server, options));
  }

  /// Returns null if etcd says that there is no such lease.
  Json call(const char* path, const Json& body) {
    const PipeSignalBlock block;
    std::string problem;
    for (std::size_t tries = 0; tries < clients_.size(); ++tries) {
      if (std::optional<Json> reply = ask(path, body, problem)) return std::move(*reply);
      problem = fmt::format("etcd at {}: {}", to_string(servers_[current_]), problem);
      current_ = (current_ + 1) % clients_.size();
    }
    throw Unavailable(problem);
  }

 private:
  std::optional<Json> ask(const char* path, const Json& body, std::string& problem) {
    std::string text;
    httplib::Request request;
    request.method = "POST";
    request.path = path;
    request.body = body.dump();
    request.content_receiver = [&](const char* data, std::size_t size, auto... /*progress*/) {
      return text.append(data, size).size() <= max_reply_bytes;
    };
    const bool is_write = request.path != "/v3/kv/range" && request.path != "/v3/lease/keepalive";
    clients_[current_]->set_read_timeout(is_write ? write_timeout_seconds : 2 * timeout_seconds);
    const httplib::Result result = clients_[current_]->send(request);
    // etcd sends an error with HTTP trailers, which cpp-httplib cannot parse. So the body is read
    // even if the request seems to have failed.
    Json reply = Json::parse(text, nullptr, false);
    if (field(reply, "code") == not_found) return Json();
    if (result && result->status < 300 && reply.is_object() && !reply.contains("error"))
      return reply;
    problem = text.empty() ? "the request failed at: " + httplib::to_string(result.error())
                           : "it answers " + quote(text);
    return std::nullopt;
  }

  std::vector<Address> servers_;
  std::vector<std::unique_ptr<httplib::ClientImpl>> clients_;
  std::size_t current_ = 0;
};

Etcd::Etcd(const std::vector<Address>& servers, const Options& options)
    : gateway_(std::make_unique<Gateway>(servers, options)) {}

Etcd::~Etcd() = default;

std::optional<Etcd::Entry> Etcd::get(const std::string& key) {
  const Json reply = gateway_->call("/v3/kv/range", {{"key", to_base64(key)}});
  const Json& found = field(reply, "kvs");
  if (!found.is_array() || found.empty()) return std::nullopt;
  const Json& entry = found.front();
  return Entry{from_base64(text_at(entry, "value")), number_at(entry, "create_revision"),
               number_at(entry, "mod_revision"), number_at(entry, "lease")};
}

std::optional<std::int64_t> Etcd::transact(const std::vector<Condition>& conditions,
                                           const std::vector<Write>& writes) {
  Json request;
  for (const auto& [key, modified] : conditions) {
    request["compare"].push_back({{"key", to_base64(key)},
                                  {"target", "MOD"},
                                  {"result", "EQUAL"},
                                  {"mod_revision", std::to_string(modified)}});
  }
  for (const auto& [key, value, lease] : writes) {
    Json& write = request["success"].emplace_back()[value ? "request_put" : "request_delete_range"];
    write["key"] = to_base64(key);
    if (value) write["value"] = to_base64(*value);
    if (lease != 0) write["lease"] = std::to_string(lease);
  }
  const Json reply = gateway_->call("/v3/kv/txn", request);
  if (field(reply, "succeeded") != true) return std::nullopt;
  return number_at(field(reply, "header"), "revision");
}

Etcd::Lease Etcd::grant(Duration time) {
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(time).count();
  const Lease lease =
      number_at(gateway_->call("/v3/lease/grant", {{"TTL", std::to_string(seconds)}}), "ID");
  if (lease == 0) throw Unavailable("etcd grants no lease");
  return lease;
}

bool Etcd::renew(Lease lease) {
  const Json reply = gateway_->call("/v3/lease/keepalive", {{"ID", std::to_string(lease)}});
  return number_at(field(reply, "result"), "TTL") > 0;
}

void Etcd::revoke(Lease lease) {
  gateway_->call("/v3/lease/revoke", {{"ID", std::to_string(lease)}});
}

}  // namespace regroup
