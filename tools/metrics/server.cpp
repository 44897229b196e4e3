#include "tools/metrics/server.hpp"

#include <httplib.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "src/base/log.hpp"
#include "src/base/posix.hpp"
#include "src/base/units.hpp"
#include "tools/metrics/exposition.hpp"

namespace regroup::metrics {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr Duration cache_lifetime = 500ms;
constexpr std::size_t threads = 4;
constexpr time_t timeout_seconds = 2;

}  // namespace

Address parse_listen_address(std::string_view text) {
  if (text.find(':') != std::string_view::npos) return parse_address(text);
  return {"127.0.0.1", static_cast<std::uint16_t>(parse_integer(text, 0, 65'535))};
}

/// The HTTP server, and the cached page that its threads share.
class Server::Impl {
 public:
  explicit Impl(Query query) : query_(std::move(query)) {}

  std::string page() {
    const std::lock_guard lock(mutex_);
    if (Clock::now() < stale_at_) return page_;
    try {
      page_ = expose(query_());
    } catch (const std::exception& error) {
      log::debug("no metrics: {}", error.what());
      page_ = expose(std::nullopt);
    }
    stale_at_ = Clock::now() + cache_lifetime;
    return page_;
  }

  httplib::Server http;
  std::thread thread;
  std::atomic<bool> has_returned = false;

 private:
  const Query query_;
  /// Guards the cached page. It is held during a query, so concurrent scrapes share one.
  std::mutex mutex_;
  std::string page_;
  Clock::time_point stale_at_;
};

Server::Server(const Address& address, Query query)
    : impl_(std::make_unique<Impl>(std::move(query))) {
  httplib::Server& http = impl_->http;
  http.new_task_queue = [] { return new httplib::ThreadPool(threads); };
  http.set_keep_alive_max_count(1);
  http.set_keep_alive_timeout(timeout_seconds);
  http.set_read_timeout(timeout_seconds);
  http.set_write_timeout(timeout_seconds);
  // The default is SO_REUSEPORT, under which two jobs would take turns to answer.
  http.set_socket_options([](int socket) {
    const int yes = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  // The handler runs before routing, so that no request's body is ever read.
  http.set_pre_routing_handler(
      [this](const httplib::Request& request, httplib::Response& response) {
        if (request.path == "/metrics" && (request.method == "GET" || request.method == "HEAD")) {
          response.set_content(impl_->page(), "text/plain; version=0.0.4; charset=utf-8");
        } else {
          response.status = 404;
          response.set_content("There is only GET /metrics.\n", "text/plain");
        }
        return httplib::Server::HandlerResponse::Handled;
      });

  errno = EADDRNOTAVAIL;  // A host name that does not resolve sets no errno.
  const int port = address.port == 0 ? http.bind_to_any_port(address.host)
                   : http.bind_to_port(address.host, address.port) ? address.port
                                                                   : -1;
  if (port < 0) throw_errno("cannot serve metrics on " + to_string(address));
  impl_->thread = start_thread("regroup-metrics", [this] {
    impl_->http.listen_after_bind();
    impl_->has_returned = true;
  });
  // stop() does nothing before the server runs, so the destructor could then wait for ever.
  while (!http.is_running() && !impl_->has_returned) std::this_thread::sleep_for(1ms);
  log::info("metrics are at http://{}/metrics",
            to_string(Address{address.host, static_cast<std::uint16_t>(port)}));
}

Server::~Server() {
  impl_->http.stop();
  impl_->thread.join();
}

}  // namespace regroup::metrics
