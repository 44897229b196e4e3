#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "adapters/weight_sync/settings.hpp"
#include "adapters/weight_sync/wire.hpp"
#include "recovery/control/connection.hpp"
#include "src/transport/shm/control_block.hpp"

namespace regroup::sync {

/// A receiver's connection to one sender. A lost connection is replaced by a new object. The pool's
/// mutex guards the private fields.
class SenderConnection {
 public:
  /// What has been received on the connection.
  struct State {
    std::string failure;  ///< Empty while the connection lasts.
    std::shared_ptr<const Handshake> handshake;
    Notice notice;
    /// Also true for the empty notice of a sender that has never published.
    bool has_notice = false;
    HoldReply hold_reply;  ///< The latest.
  };

  SenderConnection(std::string where, int number) : address(std::move(where)), peer_id(number) {}

  const std::string address;
  /// Identifies the sender on the UCX network. Each connection gets a new id.
  const int peer_id;

  // Only the thread that downloads uses these.
  /// The last snapshot that was mapped. It stays mapped, since the sender will probably reuse it.
  std::shared_ptr<const Mapping> mapping;
  std::uint64_t mapped_inode = 0;
  std::uint32_t asked = 0;  ///< Counts of buckets on the UCX network. Both wrap around.
  std::uint32_t answered = 0;

 private:
  friend class SenderPool;

  std::shared_ptr<Connection> connection_;
  Clock::time_point last_received_ = Clock::now();
  Clock::time_point last_pinged_ = Clock::now();
  State state_;
  bool is_probe_ = false;  // The connection is open only to read the sender's first notice.
};

/// A receiver's connections to senders. Its thread, "regroup-sync", keeps dialing the trainer's
/// public addresses, receives notices, and disconnects from senders that go silent. The public
/// functions are for one thread at a time.
///
/// A member that has lost its rank goes on offering the last version that it published, and every
/// connected sender may be such a member. So the thread also probes the other senders in turn, and
/// stays connected to any that has a later version.
class SenderPool {
 public:
  struct Publication {
    Notice notice;
    std::shared_ptr<SenderConnection> sender;
  };

  explicit SenderPool(Settings settings);
  SenderPool(const SenderPool&) = delete;
  SenderPool& operator=(const SenderPool&) = delete;
  ~SenderPool();

  const Settings& settings() const noexcept { return settings_; }
  transport::Network* network() const noexcept { return network_.get(); }

  /// The latest publication that any sender has announced. Throws UsageError if there is none, and
  /// every public address is served by a program with another key or another protocol.
  std::optional<Publication> latest();

  /// The text of the catalog whose checksum is `id`, once a sender has sent it in reply to
  /// AskCatalog.
  std::optional<std::string> take_catalog(std::uint64_t id);

  /// The connection to IP:PORT. Starts to connect if there is none, and does not wait.
  std::shared_ptr<SenderConnection> open(const std::string& address);

  /// Records the endpoints of the trainer's ranks. Disconnects from all other addresses, except the
  /// public ones.
  void set_endpoints(const std::set<std::string>& addresses);

  SenderConnection::State state(const SenderConnection& sender) const;
  void send(const std::shared_ptr<SenderConnection>& sender, const Message& message);
  void disconnect(const std::shared_ptr<SenderConnection>& sender, std::string why);

  /// Reports the version that this receiver has switched to, on all present and future connections.
  void report_switch(std::int64_t identity);

  std::uint64_t next_hold_id() noexcept { return ++last_hold_id_; }

  /// Lets the UCX network make progress. If it has nothing to do, sleeps until a message arrives, a
  /// connection fails or `deadline` passes.
  void wait(Clock::time_point deadline);

 private:
  // These need the mutex. All but the first two run on the thread "regroup-sync".
  std::shared_ptr<SenderConnection> find_or_add(const std::string& address);
  void keep_open(const std::shared_ptr<SenderConnection>& sender);
  void dial(const std::shared_ptr<SenderConnection>& sender);
  void send_handshake(SenderConnection& sender);
  void on_message(SenderConnection& sender, std::string_view text);
  void finish_probe(SenderConnection& probe);
  void close(SenderConnection& sender, const std::string& why);
  void start_probes();
  void tick();

  const Settings settings_;
  const std::unique_ptr<transport::Network> network_;
  const std::uint64_t receiver_id_;
  transport::ControlBlock doorbell_;
  EventLoop loop_;
  std::uint64_t last_hold_id_ = 0;

  mutable std::mutex mutex_;  // Guards all fields below.
  std::map<std::string, std::shared_ptr<SenderConnection>> senders_;
  // By public address: why the program there cannot serve this receiver, or else empty.
  std::map<std::string, std::string> refusals_;
  std::vector<std::string> endpoints_;
  // Random, so that receivers do not all probe the same sender.
  std::uint64_t next_endpoint_ = receiver_id_;
  Clock::time_point last_probed_ = Clock::now();
  std::vector<int> lost_peer_ids_;
  int last_peer_id_ = 0;
  std::int64_t identity_ = 0;
  Notice highest_;
  std::string catalog_;
  std::uint64_t catalog_id_ = 0;
};

}  // namespace regroup::sync
