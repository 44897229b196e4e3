#include "recovery/control/launcher_ipc.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <sstream>

namespace regroup {
namespace {

constexpr std::string_view format = "regroup-news-2";
constexpr std::string_view leave = "leave";
constexpr std::size_t max_message_bytes = 512;

Fd make_socket() { return Fd(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)); }

/// Binds or connects in the abstract namespace, which leaves nothing behind.
bool attach(const Fd& socket, std::string_view name, int (*how)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t bytes = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return how(socket.get(), reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + 1 + bytes) == 0;
}

std::optional<ucred> peer_of(const Fd& socket) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0) return std::nullopt;
  return peer;
}

bool send(const Fd& socket, std::string_view message) {
  return ::send(socket.get(), message.data(), message.size(), MSG_NOSIGNAL) > 0;
}

/// Nothing if no message waits, and an empty one if the other end is gone.
std::optional<std::string> receive(const Fd& socket) {
  std::array<char, max_message_bytes> message{};
  ssize_t bytes = ::recv(socket.get(), message.data(), message.size(), 0);
  // A peer that closes over unread messages resets the connection, but its own can still be read.
  if (bytes < 0 && errno == ECONNRESET)
    bytes = ::recv(socket.get(), message.data(), message.size(), 0);
  if (bytes < 0 && errno == EAGAIN) return std::nullopt;
  return std::string(message.data(), std::max<ssize_t>(bytes, 0));
}

std::string encode(const WorkerStatus& news) {
  return fmt::format("{} {:d} {} {} {} {} {:d} {:d} {} {:d} {:d} {:d} {} {} {} {:d} {}", format,
                     news.joined, news.rank, news.initial_rank,
                     news.end ? static_cast<int>(*news.end) : -1, fmt::join(news.reached, " "),
                     news.is_in_call, news.has_stepped, news.saved_bytes, news.has_saved,
                     news.has_last_copy, news.handles_signals,
                     static_cast<std::uint32_t>(news.member), news.heartbeat_timeout.count(),
                     news.grace_period.count(), news.restartable, news.coordinator);
}

std::optional<WorkerStatus> decode(const std::string& message) {
  std::istringstream words(message);
  WorkerStatus news;
  std::string found;
  int end = 0;
  std::uint32_t member = 0;
  Duration::rep heartbeat = 0;
  Duration::rep grace = 0;
  words >> found >> news.joined >> news.rank >> news.initial_rank >> end;
  for (std::int64_t& count : news.reached) words >> count;
  words >> news.is_in_call >> news.has_stepped >> news.saved_bytes >> news.has_saved >>
      news.has_last_copy >> news.handles_signals >> member;
  words >> heartbeat >> grace >> news.restartable;
  if (!words || found != format) return std::nullopt;
  if (end >= 0) news.end = static_cast<Terminated::Reason>(end);
  news.member = static_cast<MemberId>(member);
  news.heartbeat_timeout = Duration(heartbeat);
  news.grace_period = Duration(grace);
  words >> news.coordinator;
  return news;
}

}  // namespace

WorkerStatus WorkerStatus::of(const Options& options) {
  return {.rank = options.rank.value_or(-1),
          .heartbeat_timeout = options.heartbeat_timeout,
          .grace_period = options.grace_period,
          .restartable = options.strategies.recover || options.strategies.elastic};
}

LauncherIpc::LauncherIpc(const Options& options) : news_(WorkerStatus::of(options)) {
  const char* name = std::getenv(launcher_variable);
  if (name == nullptr) return;
  Fd socket = make_socket();
  if (!attach(socket, name, ::connect)) return;
  socket_ = std::move(socket);
  if (const auto launcher = peer_of(socket_)) output_.emplace(launcher->pid, socket_);
}

void LauncherIpc::update(const std::function<void(WorkerStatus&)>& change) {
  if (!socket_) return;
  const std::lock_guard lock(mutex_);
  change(news_);
  if (news_ != told_ && send(socket_, encode(news_))) told_ = news_;
}

bool LauncherIpc::asked_to_leave() const { return socket_ && receive(socket_) == leave; }

WorkerIpc::WorkerIpc() : name_("regroup-" + random_key()), listener_(make_socket()) {
  if (!listener_ || !attach(listener_, name_, ::bind) || ::listen(listener_.get(), 8) != 0) {
    throw_errno("cannot make a socket for a worker");
  }
}

bool WorkerIpc::accept() {
  Fd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  const std::optional<ucred> peer = peer_of(socket);
  if (!peer || peer->uid != ::geteuid()) return false;
  socket_ = std::move(socket);
  return true;
}

bool WorkerIpc::listen() {
  bool heard = false;
  while (socket_ || accept()) {
    const std::optional<std::string> message = receive(socket_);
    if (!message) break;
    if (message->empty()) socket_ = {};
    if (auto news = decode(*message)) {
      news_ = std::move(*news);
      heard = true;
    }
  }
  return heard;
}

void WorkerIpc::ask_to_leave() const { send(socket_, leave); }

}  // namespace regroup
