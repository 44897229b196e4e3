#include "src/checkpoint/memory_server.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstdlib>
#include <sstream>

#include "src/base/unix_socket.hpp"
#include "src/checkpoint/names.hpp"

// The requests are "ping", "put PATH" with a descriptor, "prune FOLDER PINNED_STEP" and "list". The
// answer to "list" is one message for each file, with its path and its descriptor.
namespace regroup::checkpoint {
namespace {

constexpr int reply_timeout_ms = 5000;
/// A client sends its request right after it connects, unless it has been stopped in between.
constexpr int request_timeout_ms = 1000;

}  // namespace

MemoryServer::MemoryServer() : listener_(unix_socket::listen(name_, 4096)) {
  thread_ = start_thread("regroup-memory", [this] {
    for (bool is_last_round = false; !is_last_round;) {
      unix_socket::await(listener_, POLLIN, -1);
      is_last_round = is_stopping_;
      while (const Fd client = unix_socket::accept(listener_)) serve(client);
    }
  });
}

void MemoryServer::stop() {
  if (is_stopping_.exchange(true)) return;
  ::shutdown(listener_.get(), SHUT_RDWR);  // It wakes the thread, and keeps the queued requests.
  thread_.join();
}

void MemoryServer::serve(const Fd& client) {
  unix_socket::await(client, POLLIN, request_timeout_ms);
  Fd file;
  std::istringstream request(unix_socket::receive(client, &file).value_or(""));
  std::string verb;
  std::string name;
  std::int64_t pinned_step = 0;
  request >> verb >> name >> pinned_step;
  if (verb == "put" && file) storage_.adopt(name, std::move(file));
  if (const auto best = parse_folder_name(name); best && verb == "prune") {
    storage_.prune(*best, pinned_step);
  }
  if (verb != "list") return;
  for (const auto& [path, held] : storage_.files()) {
    if (!unix_socket::await(client, POLLOUT, reply_timeout_ms)) return;
    if (!unix_socket::send(client, path.native(), held.get())) return;
  }
}

MemoryClient::MemoryClient() {
  if (const char* name = std::getenv(memory_server_variable)) name_ = name;
}

bool MemoryClient::request(std::string_view message, const Fd* file) const {
  return !name_.empty() && unix_socket::send(unix_socket::connect(name_), message, file);
}

bool MemoryClient::put(const Storage::Path& path, const Fd& file) const {
  return request("put " + path.native(), &file);
}

bool MemoryClient::prune(const Id& best, std::int64_t pinned_step) const {
  return request(fmt::format("prune {} {}", folder_name(best), pinned_step));
}

void MemoryClient::fetch(MemoryStorage& storage) const {
  const Fd socket = name_.empty() ? Fd() : unix_socket::connect(name_);
  if (!unix_socket::send(socket, "list")) return;
  while (unix_socket::await(socket, POLLIN, reply_timeout_ms)) {
    Fd file;
    const std::string path = unix_socket::receive(socket, &file).value_or("");
    if (path.empty()) return;
    if (file) storage.adopt(path, std::move(file));
  }
}

}  // namespace regroup::checkpoint
