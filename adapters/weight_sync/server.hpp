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

/// Serves one sender's snapshots, from threads of its own. Nothing here waits for a receiver.
///
/// It listens at a door of its own, which the catalog names, and at whichever of the public
/// addresses it can get: when the rank that had one dies, another on that host takes it over.
class Server {
 public:
  explicit Server(Settings settings);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  const Settings& settings() const noexcept { return settings_; }
  const Address& endpoint() const noexcept { return endpoint_; }
  bool has_public_address() const;

  /// Memory for the next snapshot: that of an old one, unless a receiver may be reading it.
  std::shared_ptr<SharedRegion> blank(std::size_t bytes);

  /// `catalog` is an encoded CatalogText.
  void offer(const Notice& notice, std::shared_ptr<const std::string> catalog,
             std::shared_ptr<SharedRegion> snapshot);

  /// Has whoever holds the public addresses send its receivers here, for the last version.
  void claim_receivers();

  /// The receivers that have told this sender of their switch to its last version, and that
  /// are alive or have said goodbye.
  std::vector<std::uint64_t> switched() const;

 private:
  struct Guest {
    std::shared_ptr<Connection> connection;
    Hello hello;
    std::int64_t identity = 0;  ///< Of the version that it is on.
    Clock::time_point last_heard;
  };

  struct Kept {
    std::shared_ptr<SharedRegion> snapshot;
    /// Lanes and tickets. Those of a lost connection stay: the reader may live, and have it mapped.
    std::set<std::pair<int, std::uint64_t>> holds;
    Clock::time_point last_read;
  };

  // On the loop's thread.
  void take_public_addresses();
  void admit(const std::shared_ptr<Connection>& connection);
  void hear(int lane, std::string_view text);
  std::optional<Message> heed(int lane, const Message& message);  // Under the lock.
  Grant grant(int lane, const Hold& hold);                        // Likewise.
  Notice last_notice() const;
  void tell_guests(const std::string& text);
  void drop(int lane);
  void hang_up();

  // On the network's thread.
  void serve_network();
  bool answer(int lane, const Hello& hello);

  const Settings settings_;
  const std::unique_ptr<transport::Network> network_;
  const std::size_t most_guests_;
  transport::ControlBlock bell_;
  EventLoop loop_;
  Address endpoint_;
  std::vector<Address> untaken_;
  std::map<std::string, std::shared_ptr<Connection>> keepers_;  // Of public addresses, by those.
  Referral referral_;
  int last_lane_ = 0;
  std::string last_complaint_;
  bool warned_of_crowd_ = false;

  // Training waits for it, so nothing is encoded, sent or logged under it.
  mutable std::mutex mutex_;
  bool stopping_ = false;
  bool has_public_address_ = false;
  std::map<int, Guest> guests_;  // By lane. Only the loop changes it.
  std::uint64_t guest_changes_ = 0;
  Notice notice_;
  std::shared_ptr<const std::string> catalog_;
  std::map<std::int64_t, Kept> kept_;               // By stamp.
  std::map<std::uint64_t, std::int64_t> departed_;  // The identity at each receiver's goodbye.

  std::thread network_thread_;
};

}  // namespace regroup::sync
