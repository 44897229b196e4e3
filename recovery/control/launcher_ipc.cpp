#include "recovery/control/launcher_ipc.hpp"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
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

/// An encoded status in shared memory. Writes alternate between two slots, so a worker that is
/// killed or stopped in a write leaves the previous status whole.
struct SharedStatus {
  void write(std::string_view text) {
    const std::uint64_t next = writes + 1;
    Slot& slot = slots[next % 2];
    slot = {};
    text.copy(slot.data(), slot.size());
    writes = next;
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  /// It repeats the copy only if the worker has finished another write meanwhile.
  std::string read() const {
    while (true) {
      const std::uint64_t seen = writes;
      const Slot slot = slots[seen % 2];
      std::atomic_thread_fence(std::memory_order_acquire);
      if (writes == seen) return {slot.begin(), std::ranges::find(slot, '\0')};
    }
  }

  using Slot = std::array<char, IpcFormat::max_bytes>;
  std::atomic<std::uint64_t> writes;
  std::array<Slot, 2> slots;
};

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
  if (!socket_) return;
  if (const auto launcher = unix_socket::peer_pid(socket_)) output_.emplace(*launcher, socket_);
  const SharedRegion& region = shared_status_.emplace("regroup-status", sizeof(SharedStatus));
  const Fd file(::fcntl(region.handle().fd, F_DUPFD_CLOEXEC, 0));
  if (!file) throw_errno("cannot share this worker's status with its launcher");
  unix_socket::send(socket_, "memory", &file);
}

void LauncherIpc::update(const std::function<void(WorkerStatus&)>& change) {
  if (!shared_status_) return;
  const std::lock_guard lock(mutex_);
  change(status_);
  if (status_ == last_sent_) return;
  reinterpret_cast<SharedStatus*>(shared_status_->data())->write(status_.encode());
  last_sent_ = status_;
  unix_socket::send(socket_, "changed");
}

bool LauncherIpc::asked_to_leave() const {
  return socket_ && unix_socket::receive(socket_) == leave;
}

WorkerIpc::WorkerIpc()
    : name_("regroup-" + random_key()), listener_(unix_socket::listen(name_, 8)) {}

bool WorkerIpc::listen() {
  bool has_update = false;
  while (socket_ || (socket_ = unix_socket::accept(listener_))) {
    Fd file;
    const std::optional<std::string> message = unix_socket::receive(socket_, &file);
    if (!message) break;
    // The status is read once more at the end, as the worker may have died before its message.
    if (message->empty()) socket_ = {};
    if (file) shared_status_ = SharedRegion::map(FdHandle::of(file), sizeof(SharedStatus));
    if (file || !shared_status_) continue;
    try {
      status_ = WorkerStatus::decode(
          reinterpret_cast<const SharedStatus*>(shared_status_->data())->read());
      has_update = true;
    } catch (const codec::Malformed&) {
      // The launcher treats a worker of another release like a program that reports nothing.
    }
  }
  return has_update;
}

void WorkerIpc::ask_to_leave() const { unix_socket::send(socket_, leave); }

}  // namespace regroup
