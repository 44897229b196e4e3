#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "adapters/weight_sync/settings.hpp"
#include "adapters/weight_sync/wire.hpp"
#include "recovery/control/connection.hpp"
#include "src/transport/shm/control_block.hpp"

namespace regroup::sync {

/// Serves one sender's snapshots to receivers. No call waits for a receiver.
///
/// The server listens at an endpoint of its own, which the catalog names. It also keeps trying to
/// listen at the public addresses that the user has given. So when the rank that had such an
/// address dies, another rank on that host takes the address over.
///
/// The public functions are for the training thread. The thread "regroup-sync" handles the
/// connections, and "regroup-serve" sends buckets if there is a UCX network.
class Server {
 public:
  explicit Server(Settings settings);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  const Settings& settings() const noexcept { return settings_; }
  const Address& endpoint() const noexcept { return endpoint_; }
  bool has_public_address() const;

  /// Memory for the next snapshot. An old snapshot's is reused unless a receiver may be reading it.
  std::shared_ptr<SharedRegion> next_snapshot(std::size_t bytes);

  /// Starts serving `snapshot`, and announces it to the receivers. `catalog` is an encoded
  /// CatalogText.
  void offer(const Notice& notice, std::shared_ptr<const std::string> catalog,
             std::shared_ptr<SharedRegion> snapshot);

  /// Sends a Referral to the owners of the public addresses, so that they send their receivers
  /// here. It is for when those owners are members that no longer have a rank.
  void redirect_receivers_here();

  /// The ids of the receivers that have switched to this sender's last version, and that are still
  /// alive or have sent a Goodbye.
  std::vector<std::uint64_t> switched() const;

 private:
  struct Receiver {
    std::shared_ptr<Connection> connection;
    Handshake handshake;
    std::int64_t identity = 0;  ///< That of the version which the receiver has switched to.
    Clock::time_point last_received;
  };

  struct KeptSnapshot {
    std::shared_ptr<SharedRegion> snapshot;
    /// Each is a receiver's peer id and a hold's id. The holds of a lost connection stay, because
    /// the receiver may be alive and still have the snapshot mapped.
    std::set<std::pair<int, std::uint64_t>> holds;
    Clock::time_point last_read;
  };

  // On the thread "regroup-sync".
  void bind_public_addresses();
  void admit(const std::shared_ptr<Connection>& connection);
  void on_message(int peer_id, std::string_view text);
  std::optional<Message> apply(int peer_id, const Message& message);  // Needs the mutex.
  HoldReply hold_snapshot(int peer_id, const Hold& hold);             // Needs the mutex.
  Notice last_notice() const;
  void send_to_receivers(const std::string& text);
  void drop(int peer_id);
  void disconnect_all();

  // On the thread "regroup-serve".
  void serve_network();
  bool answer(int peer_id, const Handshake& handshake);

  const Settings settings_;
  const std::unique_ptr<transport::Network> network_;
  const std::size_t most_receivers_;
  transport::ControlBlock doorbell_;
  EventLoop loop_;
  Address endpoint_;
  // Only the thread "regroup-sync" uses the fields from here to the mutex.
  std::vector<Address> unbound_addresses_;
  std::map<std::string, std::shared_ptr<Connection>> address_owners_;  // By public address.
  Referral referral_;
  int last_peer_id_ = 0;
  std::string last_complaint_;
  bool warned_of_limit_ = false;

  // Guards the fields below, except the thread. The training thread takes it too, so nothing is
  // encoded, sent or logged while it is held.
  mutable std::mutex mutex_;
  bool stopping_ = false;
  bool has_public_address_ = false;
  // By peer id. Only "regroup-sync" changes the map, so that thread reads it without the mutex.
  std::map<int, Receiver> receivers_;
  std::uint64_t receiver_changes_ = 0;
  Notice notice_;
  std::shared_ptr<const std::string> catalog_;
  std::map<std::int64_t, KeptSnapshot> kept_;  // By stamp.
  // By receiver id: the identity of its version when it sent a Goodbye.
  std::map<std::uint64_t, std::int64_t> departed_;

  std::thread network_thread_;
};

}  // namespace regroup::sync
