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

/// One connection of a receiver to a sender. A lost one is never mended, but replaced.
class Source {
 public:
  /// What the sender has said.
  struct News {
    std::string failure;  ///< Empty while the connection lasts.
    std::shared_ptr<const Hello> hello;
    Notice notice;
    bool has_notice = false;  ///< One that has never published gives an empty one.
    Grant grant;              ///< The last.
  };

  Source(std::string where, int number) : address(std::move(where)), lane(number) {}

  const std::string address;
  const int lane;

  // For the thread that downloads.
  std::shared_ptr<const Mapping> mapping;  ///< Stays, as the sender is likely to use it again.
  std::uint64_t mapped_inode = 0;
  std::uint32_t asked = 0;  ///< Rounds on the network. These two wrap around.
  std::uint32_t answered = 0;

 private:
  friend class Sources;

  std::shared_ptr<Connection> connection_;
  Clock::time_point last_heard_ = Clock::now();
  Clock::time_point last_pinged_ = Clock::now();
  News news_;
  bool is_scout_ = false;  // It only hears the sender's first notice.
};

/// A receiver's connections. A background thread keeps calling the trainer's public addresses,
/// listens for notices, and hangs up on senders that go silent. One thread at a time may use it.
///
/// A member that has lost its rank goes on offering what it last published, and all who are
/// connected may be such. So the thread also calls on the other senders in turn, and stays with one
/// that has a later version.
class Sources {
 public:
  struct Offer {
    Notice notice;
    std::shared_ptr<Source> source;
  };

  explicit Sources(Settings settings);
  Sources(const Sources&) = delete;
  Sources& operator=(const Sources&) = delete;
  ~Sources();

  const Settings& settings() const noexcept { return settings_; }
  transport::Network* network() const noexcept { return network_.get(); }

  /// The latest publication that any sender has announced. Throws UsageError if there is none, and
  /// whatever listens at the public addresses is not for this receiver.
  std::optional<Offer> latest();

  /// The catalog with that checksum, once a sender has answered AskCatalog with it.
  std::optional<std::string> take_catalog(std::uint64_t id);

  /// The connection to IP:PORT. It makes one if there is none, and does not wait.
  std::shared_ptr<Source> open(const std::string& address);

  /// Takes these for the trainer's doors. Hangs up on all others, but the public addresses.
  void set_endpoints(const std::set<std::string>& addresses);

  Source::News news(const Source& source) const;
  void send(const std::shared_ptr<Source>& source, Message message);
  void hang_up(const std::shared_ptr<Source>& source, std::string why);

  /// Tells every sender, now and later, which version this receiver is on.
  void report_switch(std::int64_t identity);

  std::uint64_t next_ticket() noexcept { return ++last_ticket_; }

  /// Lets the network work. If it has nothing to do, sleeps until there is news, or `deadline`.
  void wait(Clock::time_point deadline);

 private:
  // These need the lock, and all but the first two the loop's thread.
  std::shared_ptr<Source> find_or_add(const std::string& address);
  void stay_with(const std::shared_ptr<Source>& source);
  void dial(const std::shared_ptr<Source>& source);
  void greet(Source& source);
  void hear(Source& source, std::string_view text);
  void judge_scout(Source& scout);
  void close(Source& source, const std::string& why);
  void send_scouts();
  void tick();

  const Settings settings_;
  const std::unique_ptr<transport::Network> network_;
  const std::uint64_t name_;
  transport::ControlBlock bell_;
  EventLoop loop_;
  std::uint64_t last_ticket_ = 0;

  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Source>> sources_;
  std::map<std::string, std::string> refusals_;  // By public address: why it is not for us.
  std::vector<std::string> endpoints_;
  std::uint64_t next_endpoint_ = name_;  // Receivers begin at different ones.
  Clock::time_point last_scouted_ = Clock::now();
  std::vector<int> lost_lanes_;
  int last_lane_ = 0;
  std::int64_t identity_ = 0;
  Notice highest_;
  std::string catalog_;
  std::uint64_t catalog_id_ = 0;
};

}  // namespace regroup::sync
