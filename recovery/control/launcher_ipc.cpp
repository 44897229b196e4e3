#include "recovery/control/launcher_ipc.hpp"

#include <cstdlib>

#include "src/base/codec.hpp"
#include "src/base/unix_socket.hpp"

namespace regroup {
namespace {

struct IpcFormat {
  static constexpr int version = 4;
  static constexpr const char* other_version = "the worker runs another version of Regroup";
  static constexpr std::size_t max_bytes = 512;
};

/// The only message that a launcher sends.
constexpr std::string_view leave = "leave";

}  // namespace

std::string WorkerStatus::encode() const { return codec::encode<IpcFormat>(*this); }

WorkerStatus WorkerStatus::decode(std::string_view text) {
  return codec::decode<IpcFormat, WorkerStatus>(text);
}

WorkerStatus WorkerStatus::of(const Options& options) {
  return {.rank = options.rank.value_or(-1),
          .heartbeat_timeout = options.heartbeat_timeout,
          .grace_period = options.grace_period,
          .restartable = options.strategies.recover || options.strategies.elastic};
}

LauncherIpc::LauncherIpc(const Options& options) : status_(WorkerStatus::of(options)) {
  const char* name = std::getenv(launcher_variable);
  if (name == nullptr) return;
  socket_ = unix_socket::connect(name);
  if (const auto launcher = unix_socket::peer_pid(socket_)) output_.emplace(*launcher, socket_);
}

void LauncherIpc::update(const std::function<void(WorkerStatus&)>& change) {
  if (!socket_) return;
  const std::lock_guard lock(mutex_);
  change(status_);
  if (status_ != last_sent_ && unix_socket::send(socket_, status_.encode())) last_sent_ = status_;
}

bool LauncherIpc::asked_to_leave() const {
  return socket_ && unix_socket::receive(socket_) == leave;
}

WorkerIpc::WorkerIpc()
    : name_("regroup-" + random_key()), listener_(unix_socket::listen(name_, 8)) {}

bool WorkerIpc::listen() {
  bool has_update = false;
  while (socket_ || (socket_ = unix_socket::accept(listener_))) {
    const std::optional<std::string> message = unix_socket::receive(socket_);
    if (!message) break;
    if (message->empty()) {
      socket_ = {};
      continue;
    }
    try {
      status_ = WorkerStatus::decode(*message);
      has_update = true;
    } catch (const codec::Malformed&) {
      // The launcher treats a worker of another release like a program that reports nothing.
    }
  }
  return has_update;
}

void WorkerIpc::ask_to_leave() const { unix_socket::send(socket_, leave); }

}  // namespace regroup
