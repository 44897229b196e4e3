#include "tools/launcher/fork_server.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "src/base/log.hpp"
#include "src/base/unix_socket.hpp"
#include "tools/launcher/torchrun.hpp"

namespace regroup::tools {
namespace {

using namespace std::chrono_literals;

/// A job that trains for less than this, and loses no worker, never pays for a server.
constexpr Duration server_start_delay = 1s;

/// How long a replacement waits for a fork, or for the imports beyond their expected time.
constexpr Duration fork_time = 5s;

/// The server's program. It leaves out the current folder, where the user's modules may lie.
constexpr const char* server_code =
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from regroup._forking.server import serve; exec(serve())";

/// Whether the command is a Python interpreter, options that suit the server too, and a program.
/// Words such as `-um` and `-mtrain` would make the server run the user's code.
bool is_plain_python(std::span<const std::string> command) {
  const std::size_t words = count_python_words(command);
  const auto is_plain = [](const std::string& word) {
    return !word.starts_with('-') || word.starts_with("-X") || word.starts_with("-W") ||
           (word != "-" && word.find_first_not_of("bBEIOPqsSu", 1) == std::string::npos);
  };
  return is_python(command.front()) && words < command.size() &&
         std::ranges::all_of(command.first(words), is_plain);
}

}  // namespace

ForkServer::ForkServer(const std::vector<std::string>& command, const OutputWriter& writer,
                       bool is_enabled)
    : command_(command), writer_(writer) {
  if (is_enabled && is_plain_python(command)) listener_ = unix_socket::listen(name_, SOMAXCONN);
}

std::optional<std::string> ForkServer::name() const {
  return listener_ ? std::optional(name_) : std::nullopt;
}

void ForkServer::poll(const Variables& shared) {
  if (!listener_) return;
  while (Fd caller = unix_socket::accept(listener_)) callers_.push_back(std::move(caller));
  // A server that starts over closes its old connection before it makes the new one.
  read_server();
  for (auto caller = callers_.begin(); caller != callers_.end();) {
    Fd file;
    const std::optional<std::string> message = unix_socket::receive(*caller, &file);
    if (message) greet(std::move(*caller), *message, std::move(file));
    caller = message ? callers_.erase(caller) : std::next(caller);
  }
  if (description_ && !server_ && Clock::now() >= start_at_) start(shared);
  if (!server_) return;
  server_->out.relay("");
  server_->err.relay("");
  const std::optional<Exit> exit = server_->poll();
  if (!exit) return;
  read_server();
  if (!server_) return;
  const std::string why = "the fork server has " + to_string(*exit);
  if (exit->status) return give_up(why);
  log::info("{}; the next replacement makes its own imports", why);
  stop();
}

bool ForkServer::is_worth_waiting_for() {
  if (!description_ || standby_) return false;
  start_at_ = Clock::now();
  return !server_ || Clock::now() < patience_ends_at_;
}

std::optional<Standby> ForkServer::take_standby() {
  if (standby_) order_standby();
  return std::exchange(standby_, std::nullopt);
}

void ForkServer::stop() {
  server_.reset();  // That ends the standby too, which is in its process group.
  standby_.reset();
  connection_ = {};
  description_ = {};
}

void ForkServer::start(const Variables& shared) {
  const std::size_t words = count_python_words(command_);
  std::vector<std::string> command(command_.begin(),
                                   command_.begin() + static_cast<std::ptrdiff_t>(words));
  command.insert(command.end(), {"-c", server_code, std::to_string(words)});
  command.insert(command.end(), command_.begin(), command_.end());
  // The server may have to make its imports twice.
  patience_ends_at_ = Clock::now() + 2 * start_up_time_ + fork_time;
  try {
    // What the imports print, the first workers have printed already.
    server_.emplace(command, shared, writer_, OutputRelay::Route{}, OutputRelay::Route{});
  } catch (const std::exception& error) {
    log::info("no fork server for now: {}", error.what());
    stop();
  }
}

/// Handles the first message of a connection.
void ForkServer::greet(Fd peer, const std::string& message, Fd file) {
  const int pid = unix_socket::peer_pid(peer).value_or(0);
  if (message == "description" && !description_) {
    description_ = std::move(file);
    start_at_ = Clock::now() + server_start_delay;
    if (start_up_time_ == Duration()) start_up_time_ = Clock::now() - begun_at_;
  } else if (message == "server" && server_ && pid == server_->pid()) {
    connection_ = std::move(peer);
    unix_socket::send(connection_, "description", &description_);
  } else if (message == "standby" && server_ && ::getpgid(pid) == server_->pid()) {
    standby_ = Standby{pid, std::move(peer)};
  }
}

void ForkServer::read_server() {
  while (connection_) {
    const std::optional<std::string> message = unix_socket::receive(connection_);
    if (!message) return;
    const std::string why = log::printable(message->substr(message->find(' ') + 1));
    if (message->starts_with("refusal ")) return give_up(why);
    if (message->starts_with("limit ")) log::info("the fork server makes fewer imports: {}", why);
    if (message->empty()) connection_ = {};
    if (message != "ready") continue;
    log::debug("the fork server, process {}, is ready", server_.value().pid());
    order_standby();
  }
}

void ForkServer::order_standby() {
  unix_socket::send(connection_, "fork");
  patience_ends_at_ = Clock::now() + fork_time;
}

void ForkServer::give_up(const std::string& why) {
  log::info("replacements will make their own imports: {}", why);
  stop();
  listener_ = {};
  callers_.clear();  // After a late description, replacements would wait for a server for ever.
}

}  // namespace regroup::tools
