#include "adapters/weight_sync/server.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>
#include <system_error>

#include "adapters/weight_sync/snapshot.hpp"
#include "src/base/log.hpp"

namespace regroup::sync {
namespace {

using namespace std::chrono_literals;

/// Old versions that are kept for receivers which are still fetching them.
constexpr std::size_t most_old_snapshots = 2;
constexpr std::size_t max_request_bytes = 64 << 10;
constexpr Duration pause_between_bids = 50ms;

/// Receivers get half of the process's descriptors. Each takes a connection, and is allowed three
/// more sockets for UCX.
std::size_t room_for_guests(bool has_network) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur / 2 / (has_network ? 4 : 1), 1 << 16);
}

}  // namespace

Server::Server(Settings settings)
    : settings_(std::move(settings)),
      network_(settings_.start_network()),
      most_guests_(room_for_guests(network_ != nullptr)),
      bell_(settings_.id),
      loop_(settings_.key),
      untaken_(settings_.seeds) {
  take_public_addresses();
  endpoint_ = loop_.listen({settings_.route ? settings_.route->ip : settings_.seeds.front().host},
                           [this](const auto& connection) { admit(connection); });
  loop_.repeat([this] {
    take_public_addresses();
    return pause_between_bids;
  });
  loop_.start("regroup-sync");
  try {
    if (network_) network_thread_ = start_thread("regroup-serve", [this] { serve_network(); });
  } catch (const std::system_error&) {
    loop_.stop([this] { hang_up(); });
    throw;
  }
}

Server::~Server() {
  loop_.stop([this] {
    hang_up();
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  });
  bell_.ring();
  if (network_thread_.joinable()) network_thread_.join();
}

bool Server::has_public_address() const {
  const std::lock_guard lock(mutex_);
  return has_public_address_;
}

std::shared_ptr<SharedRegion> Server::blank(std::size_t bytes) {
  std::vector<std::shared_ptr<SharedRegion>> unwanted;  // Unmapping is slow: not under the lock.
  std::shared_ptr<SharedRegion> free;
  {
    const std::lock_guard lock(mutex_);
    // The oldest stay, so that a slow receiver finishes however often the trainer publishes.
    std::size_t staying = 0;
    for (auto at = kept_.begin(); at != kept_.end();) {
      Kept& kept = at->second;
      const bool in_use = !kept.holds.empty() && Clock::now() - kept.last_read < settings_.timeout;
      if (in_use && staying++ < most_old_snapshots) {
        ++at;
        continue;
      }
      if (kept.holds.empty() && kept.snapshot->size() == bytes) free = kept.snapshot;
      unwanted.push_back(std::move(kept.snapshot));
      at = kept_.erase(at);
    }
  }
  unwanted.clear();
  // The network may still be sending from it, to a receiver that has given up.
  if (free.use_count() == 1) return free;
  return allocate_snapshot(bytes);
}

void Server::offer(const Notice& notice, std::shared_ptr<const std::string> catalog,
                   std::shared_ptr<SharedRegion> snapshot) {
  const std::lock_guard lock(mutex_);
  notice_ = notice;
  catalog_ = std::move(catalog);
  kept_[notice.stamp] = {std::move(snapshot)};
  std::erase_if(departed_, [&](const auto& entry) { return entry.second != notice.identity; });
  loop_.post([this] { tell_guests(encode(last_notice())); });
}

void Server::claim_receivers() {
  loop_.post([this] {
    const std::string referral = encode(Referral{last_notice().stamp, to_string(endpoint_)});
    for (const Address& address : untaken_) {
      const auto [keeper, is_new] = keepers_.try_emplace(to_string(address));
      if (is_new) {
        keeper->second = loop_.dial(address);
        keeper->second->start({[](std::string_view) {},
                               [this, keeper = keeper](Connection::Failure, const std::string&) {
                                 keepers_.erase(keeper);
                               }});
      }
      keeper->second->send(referral);
    }
  });
}

void Server::tell_guests(const std::string& text) {
  for (const auto& [lane, guest] : guests_) guest.connection->send(text);
}

Notice Server::last_notice() const {
  const std::lock_guard lock(mutex_);
  return notice_;
}

std::vector<std::uint64_t> Server::switched() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::uint64_t> names;
  for (const auto& [name, identity] : departed_) {
    if (identity == notice_.identity) names.push_back(name);
  }
  const Clock::time_point now = Clock::now();
  for (const auto& [lane, guest] : guests_) {
    // A host that dies closes no connection.
    const bool is_alive = now - guest.last_heard <= std::chrono::nanoseconds(guest.hello.timeout);
    if (is_alive && guest.identity != 0 && guest.identity == notice_.identity) {
      names.push_back(guest.hello.name);
    }
  }
  return names;
}

void Server::take_public_addresses() {
  std::erase_if(untaken_, [this](const Address& address) {
    try {
      loop_.listen(address, [this](const auto& connection) { admit(connection); });
    } catch (const std::system_error&) {
      return false;  // Another rank has it, or it is another host's.
    }
    const std::lock_guard lock(mutex_);
    return has_public_address_ = true;
  });
}

void Server::admit(const std::shared_ptr<Connection>& connection) {
  const int lane = ++last_lane_;
  connection->start({[this, lane](std::string_view text) { hear(lane, text); },
                     [this, lane](Connection::Failure, const std::string&) { drop(lane); }});
  if (guests_.size() >= most_guests_) {
    if (!std::exchange(warned_of_crowd_, true)) {
      log::warning("turning receivers of weights away: the limit on open files leaves room for {}",
                   most_guests_);
    }
    return connection->close();
  }
  {
    const std::lock_guard lock(mutex_);
    guests_[lane].connection = connection;
  }
  connection->send(encode(Hello{.lane = lane, .network = network_ ? network_->address() : ""}));
  // Should the referral lead nowhere, the receiver learns of the old version with its next ping.
  const Notice notice = last_notice();
  connection->send(referral_.stamp > notice.stamp ? encode(referral_) : encode(notice));
}

void Server::hear(int lane, std::string_view text) try {
  if (text.size() > max_request_bytes) {
    throw Malformed(
        fmt::format("its message has {} bytes; the limit is {}", text.size(), max_request_bytes));
  }
  const Message message = decode_message(text);
  std::unique_lock lock(mutex_);
  std::optional<Message> reply = heed(lane, message);
  const std::shared_ptr<const std::string> catalog = catalog_;
  lock.unlock();

  Connection& connection = *guests_.at(lane).connection;
  if (reply) {
    connection.send(encode(std::move(*reply)));
  } else if (std::holds_alternative<AskCatalog>(message)) {
    if (!catalog) throw Malformed("it asks for a catalog before there is one");
    connection.send(*catalog);
  } else if (const auto* referral = std::get_if<Referral>(&message)) {
    if (referral->stamp > referral_.stamp) tell_guests(encode(referral_ = *referral));
  } else if (const auto* complaint = std::get_if<Complaint>(&message)) {
    if (std::exchange(last_complaint_, complaint->text) == complaint->text) return;
    std::istringstream lines(complaint->text);
    for (std::string line; std::getline(lines, line);) log::warning("a receiver says: {}", line);
  }
} catch (const Malformed& error) {
  log::warning("hanging up on a receiver of weights: {}", log::printable(error.what()));
  drop(lane);
}

/// Returns the reply, if it is a short one.
std::optional<Message> Server::heed(int lane, const Message& message) {
  Guest& guest = guests_.at(lane);
  guest.last_heard = Clock::now();
  if (std::holds_alternative<Ping>(message)) return notice_;
  if (const auto* hold = std::get_if<Hold>(&message)) return grant(lane, *hold);
  if (const auto* hello = std::get_if<Hello>(&message)) {
    guest.hello = *hello;
    ++guest_changes_;
    bell_.ring();
  } else if (const auto* release = std::get_if<Release>(&message)) {
    for (auto& [stamp, kept] : kept_) kept.holds.erase({lane, release->ticket});
  } else if (const auto* switched = std::get_if<Switched>(&message)) {
    guest.identity = switched->identity;
  } else if (std::holds_alternative<Goodbye>(message)) {
    if (guest.identity != 0) departed_[guest.hello.name] = std::exchange(guest.identity, 0);
  } else if (!std::holds_alternative<AskCatalog>(message) &&
             !std::holds_alternative<Complaint>(message) &&
             !std::holds_alternative<Referral>(message)) {
    throw Malformed("its message is not a receiver's");
  }
  return std::nullopt;
}

Grant Server::grant(int lane, const Hold& hold) {
  const auto found = kept_.find(hold.stamp);
  if (found == kept_.end()) return {hold.ticket};
  Kept& kept = found->second;
  kept.holds.emplace(lane, hold.ticket);
  kept.last_read = Clock::now();
  return {hold.ticket, kept.snapshot->handle(), kept.snapshot->size()};
}

void Server::drop(int lane) {
  std::unique_lock lock(mutex_);
  const auto guest = guests_.extract(lane);
  if (!guest) return;
  if (!guest.mapped().hello.network.empty()) ++guest_changes_;
  lock.unlock();
  guest.mapped().connection->close();
  bell_.ring();
}

void Server::hang_up() {
  while (!guests_.empty()) drop(guests_.begin()->first);
  for (const auto& [address, connection] : std::exchange(keepers_, {})) connection->close();
}

void Server::serve_network() {
  std::map<int, Hello> callers;
  for (std::uint64_t changes = 0;;) try {
      if (const std::lock_guard lock(mutex_); stopping_) {
        return;
      } else if (std::exchange(changes, guest_changes_) != guest_changes_) {
        callers.clear();
        std::vector<MemberId> members;
        for (const auto& [lane, guest] : guests_) {
          if (guest.hello.network.empty()) continue;
          callers[lane] = guest.hello;
          members.push_back(static_cast<MemberId>(lane));
        }
        network_->begin(0, members);
      }
      bool moved = network_->progress();
      for (const auto& [lane, hello] : callers) moved = answer(lane, hello) || moved;
      if (!moved && network_->arm()) bell_.sleep(network_->event_fd(), std::nullopt);
    } catch (const std::bad_alloc&) {
      log::warning("no memory for a request for weights; its receiver will ask elsewhere");
    }
}

/// If the link fails, the receiver hears nothing more, hangs up and asks elsewhere.
bool Server::answer(int lane, const Hello& hello) {
  bool moved = false;
  for (transport::Inbox::Message& request : network_->inbox({}, lane).slots) {
    if (!request.present) continue;
    const auto stamp = static_cast<std::int64_t>(request.envelope.label[0]);
    std::uint32_t round = request.envelope.round;
    std::array<std::uint64_t, most_in_a_request> ids{};
    const std::size_t count = std::min(ids.size(), request.bytes / sizeof ids[0]);
    if (count != 0) std::memcpy(ids.data(), request.payload, count * sizeof ids[0]);
    network_->release(request);
    moved = true;

    struct Lease : transport::Backlog {
      std::shared_ptr<SharedRegion> snapshot;
    };
    const auto lease = std::make_shared<Lease>();
    {
      const std::lock_guard lock(mutex_);
      if (const auto kept = kept_.find(stamp); kept != kept_.end()) {
        kept->second.last_read = Clock::now();
        lease->snapshot = kept->second.snapshot;
      }
    }
    for (const std::uint64_t id : std::span(ids).first(count)) {
      transport::Envelope envelope{.job = settings_.id, .sender = hello.lane, .round = round++};
      std::optional<StoredBucket> bucket;
      if (const auto& kept = lease->snapshot)
        bucket = find_bucket({kept->data(), kept->size()}, id);
      if (bucket) envelope.label = {1, bucket->checksum};
      network_->send(network_->connect(static_cast<MemberId>(lane), hello.network), envelope,
                     bucket.value_or(StoredBucket{}).bytes, lease);
    }
  }
  return moved;
}

}  // namespace regroup::sync
