#pragma once

#include <atomic>
#include <thread>

#include "src/checkpoint/memory_storage.hpp"

// A launcher holds a duplicate of each file that its workers keep in memory, so that the files
// outlive the workers. Each request is one connection to the launcher's Unix socket, and the server
// takes them in the order in which they connected.
namespace regroup::checkpoint {

/// The variable that gives a worker the name of the server's socket.
inline constexpr const char* memory_server_variable = "REGROUP_MEMORY_SERVER";

/// The launcher's end. It serves from a thread of its own, "regroup-memory".
class MemoryServer {
 public:
  /// Throws std::system_error.
  MemoryServer();
  ~MemoryServer() { stop(); }

  const std::string& name() const noexcept { return name_; }
  MemoryStorage& storage() noexcept { return storage_; }

  /// Carries out the requests that have been sent, and takes no more.
  void stop();

 private:
  void serve(const Fd& client);

  const std::string name_ = "regroup-memory-" + random_key();
  const Fd listener_;
  MemoryStorage storage_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

/// A worker's end. With no server, every request fails. Any thread.
class MemoryClient {
 public:
  MemoryClient();

  /// Whether there is a server, and its process is alive.
  bool is_served() const { return request("ping"); }

  /// These return once the request is queued, which the sender's death does not undo.
  bool put(const Storage::Path& path, const Fd& file) const;
  bool prune(const Id& best, std::int64_t pinned_step) const;

  /// Adds all of the server's files to `storage`. Gives up on a server that is silent for 5 s.
  void fetch(MemoryStorage& storage) const;

 private:
  bool request(std::string_view message, const Fd* file = nullptr) const;

  std::string name_;
};

}  // namespace regroup::checkpoint
