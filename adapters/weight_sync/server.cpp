#include "adapters/weight_sync/server.hpp"

#include <fmt/core.h>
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

/// How many old versions are kept for receivers that are still fetching them.
constexpr std::size_t most_old_snapshots = 2;
constexpr std::size_t max_request_bytes = 64 << 10;
constexpr Duration bind_retry_interval = 50ms;

/// Receivers may use half of the process's descriptors. Each needs one for its connection, and is
/// allowed three more for UCX.
std::size_t room_for_receivers(bool has_network) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur / 2 / (has_network ? 4 : 1), 1 << 16);
}

}  // namespace

Server::Server(Settings settings)
    : settings_(std::move(settings)),
      network_(settings_.start_network()),
      most_receivers_(room_for_receivers(network_ != nullptr)),
      doorbell_(settings_.id),
      loop_(settings_.key),
      unbound_addresses_(settings_.public_addresses) {
  bind_public_addresses();
  endpoint_ = loop_.listen(
      {settings_.route ? settings_.route->ip : settings_.public_addresses.front().host},
      [this](const auto& connection) { admit(connection); });
  loop_.repeat([this] {
    bind_public_addresses();
    return bind_retry_interval;
  });
  loop_.start("regroup-sync");
  try {
    if (network_) network_thread_ = start_thread("regroup-serve", [this] { serve_network(); });
  } catch (const std::system_error&) {
    loop_.stop([this] { disconnect_all(); });
    throw;
  }
}

Server::~Server() {
  loop_.stop([this] {
    disconnect_all();
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  });
  doorbell_.ring();
  if (network_thread_.joinable()) network_thread_.join();
}

bool Server::has_public_address() const {
  const std::lock_guard lock(mutex_);
  return has_public_address_;
}

std::shared_ptr<SharedRegion> Server::next_snapshot(std::size_t bytes) {
  // Unmapping is slow, so these are destroyed after the lock is released.
  std::vector<std::shared_ptr<SharedRegion>> unwanted;
  std::shared_ptr<SharedRegion> free;
  {
    const std::lock_guard lock(mutex_);
    // Of the snapshots in use, the oldest are the ones that stay. A slow receiver can thus finish
    // its version however often the trainer publishes.
    std::size_t staying = 0;
    for (auto at = kept_.begin(); at != kept_.end();) {
      KeptSnapshot& kept = at->second;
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
  // A second reference means that the network is still sending from the snapshot, to a receiver
  // that has given up. Then the memory cannot be reused.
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
  loop_.post([this] { send_to_receivers(encode(last_notice())); });
}

void Server::redirect_receivers_here() {
  loop_.post([this] {
    const std::string referral = encode(Referral{last_notice().stamp, to_string(endpoint_)});
    for (const Address& address : unbound_addresses_) {
      const auto [owner, is_new] = address_owners_.try_emplace(to_string(address));
      if (is_new) {
        owner->second = loop_.dial(address);
        owner->second->start({[](std::string_view) {},
                              [this, owner = owner](Connection::Failure, const std::string&) {
                                address_owners_.erase(owner);
                              }});
      }
      owner->second->send(referral);
    }
  });
}

void Server::send_to_receivers(const std::string& text) {
  for (const auto& [peer_id, receiver] : receivers_) receiver.connection->send(text);
}

Notice Server::last_notice() const {
  const std::lock_guard lock(mutex_);
  return notice_;
}

std::vector<std::uint64_t> Server::switched() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::uint64_t> ids;
  for (const auto& [receiver_id, identity] : departed_) {
    if (identity == notice_.identity) ids.push_back(receiver_id);
  }
  const Clock::time_point now = Clock::now();
  for (const auto& [peer_id, receiver] : receivers_) {
    // A host that dies closes no connection, so only silence shows that its receivers are gone.
    const bool is_alive = now - receiver.last_received <= receiver.handshake.timeout;
    if (is_alive && receiver.identity != 0 && receiver.identity == notice_.identity) {
      ids.push_back(receiver.handshake.receiver_id);
    }
  }
  return ids;
}

void Server::bind_public_addresses() {
  std::erase_if(unbound_addresses_, [this](const Address& address) {
    try {
      loop_.listen(address, [this](const auto& connection) { admit(connection); });
    } catch (const std::system_error&) {
      return false;  // Another rank listens there, or it is another host's address.
    }
    const std::lock_guard lock(mutex_);
    return has_public_address_ = true;
  });
}

void Server::admit(const std::shared_ptr<Connection>& connection) {
  const int peer_id = ++last_peer_id_;
  connection->start({[this, peer_id](std::string_view text) { on_message(peer_id, text); },
                     [this, peer_id](Connection::Failure, const std::string&) { drop(peer_id); }});
  if (receivers_.size() >= most_receivers_) {
    if (!std::exchange(warned_of_limit_, true)) {
      log::warning("turning receivers of weights away: the limit on open files leaves room for {}",
                   most_receivers_);
    }
    return connection->close();
  }
  {
    const std::lock_guard lock(mutex_);
    receivers_[peer_id].connection = connection;
  }
  connection->send(
      encode(Handshake{.peer_id = peer_id, .network = network_ ? network_->address() : ""}));
  // A known later version is announced in place of this server's own. If the referral leads
  // nowhere, the receiver still learns of the old version from the reply to its next ping.
  const Notice notice = last_notice();
  connection->send(referral_.stamp > notice.stamp ? encode(referral_) : encode(notice));
}

void Server::on_message(int peer_id, std::string_view text) try {
  if (text.size() > max_request_bytes) {
    throw Malformed(
        fmt::format("its message has {} bytes; the limit is {}", text.size(), max_request_bytes));
  }
  const Message message = decode_message(text);
  std::unique_lock lock(mutex_);
  const std::optional<Message> reply = apply(peer_id, message);
  const std::shared_ptr<const std::string> catalog = catalog_;
  lock.unlock();

  Connection& connection = *receivers_.at(peer_id).connection;
  if (reply) {
    connection.send(encode(*reply));
  } else if (std::holds_alternative<AskCatalog>(message)) {
    if (!catalog) throw Malformed("it asks for a catalog before there is one");
    connection.send(*catalog);
  } else if (const auto* referral = std::get_if<Referral>(&message)) {
    if (referral->stamp > referral_.stamp) send_to_receivers(encode(referral_ = *referral));
  } else if (const auto* complaint = std::get_if<Complaint>(&message)) {
    if (std::exchange(last_complaint_, complaint->text) == complaint->text) return;
    std::istringstream lines(complaint->text);
    for (std::string line; std::getline(lines, line);) log::warning("a receiver says: {}", line);
  }
} catch (const Malformed& error) {
  log::warning("hanging up on a receiver of weights: {}", log::printable(error.what()));
  drop(peer_id);
}

/// Applies a message to the shared state. Returns the reply, for the messages that have a short
/// one.
std::optional<Message> Server::apply(int peer_id, const Message& message) {
  Receiver& receiver = receivers_.at(peer_id);
  receiver.last_received = Clock::now();
  if (std::holds_alternative<Ping>(message)) return notice_;
  if (const auto* hold = std::get_if<Hold>(&message)) return hold_snapshot(peer_id, *hold);
  if (const auto* handshake = std::get_if<Handshake>(&message)) {
    receiver.handshake = *handshake;
    ++receiver_changes_;
    doorbell_.ring();
  } else if (const auto* release = std::get_if<Release>(&message)) {
    for (auto& [stamp, kept] : kept_) kept.holds.erase({peer_id, release->hold_id});
  } else if (const auto* switched = std::get_if<Switched>(&message)) {
    receiver.identity = switched->identity;
  } else if (std::holds_alternative<Goodbye>(message)) {
    if (receiver.identity != 0)
      departed_[receiver.handshake.receiver_id] = std::exchange(receiver.identity, 0);
  } else if (!std::holds_alternative<AskCatalog>(message) &&
             !std::holds_alternative<Complaint>(message) &&
             !std::holds_alternative<Referral>(message)) {
    throw Malformed("its message is not a receiver's");
  }
  return std::nullopt;
}

HoldReply Server::hold_snapshot(int peer_id, const Hold& hold) {
  const auto found = kept_.find(hold.stamp);
  if (found == kept_.end()) return {hold.hold_id};
  KeptSnapshot& kept = found->second;
  kept.holds.emplace(peer_id, hold.hold_id);
  kept.last_read = Clock::now();
  return {hold.hold_id, kept.snapshot->handle(), kept.snapshot->size()};
}

void Server::drop(int peer_id) {
  std::unique_lock lock(mutex_);
  const auto receiver = receivers_.extract(peer_id);
  if (!receiver) return;
  if (!receiver.mapped().handshake.network.empty()) ++receiver_changes_;
  lock.unlock();
  receiver.mapped().connection->close();
  doorbell_.ring();
}

void Server::disconnect_all() {
  while (!receivers_.empty()) drop(receivers_.begin()->first);
  for (const auto& [address, connection] : std::exchange(address_owners_, {})) connection->close();
}

void Server::serve_network() {
  std::map<int, Handshake> remote_receivers;
  for (std::uint64_t changes = 0;;) {
    try {
      if (const std::lock_guard lock(mutex_); stopping_) {
        return;
      } else if (std::exchange(changes, receiver_changes_) != receiver_changes_) {
        remote_receivers.clear();
        std::vector<MemberId> members;
        for (const auto& [peer_id, receiver] : receivers_) {
          if (receiver.handshake.network.empty()) continue;
          remote_receivers[peer_id] = receiver.handshake;
          members.push_back(static_cast<MemberId>(peer_id));
        }
        network_->begin(0, members);
      }
      bool moved = network_->progress();
      for (const auto& [peer_id, handshake] : remote_receivers)
        moved = answer(peer_id, handshake) || moved;
      if (!moved && network_->arm()) doorbell_.sleep(network_->event_fd(), std::nullopt);
    } catch (const std::bad_alloc&) {
      log::warning("no memory for a request for weights; its receiver will ask elsewhere");
    }
  }
}

/// Answers one receiver's requests for buckets, and returns whether there were any. A failed link
/// needs no handling here: the receiver times out, disconnects and asks another sender.
bool Server::answer(int peer_id, const Handshake& handshake) {
  bool moved = false;
  for (transport::Inbox::Message& request : network_->inbox({}, peer_id).slots) {
    if (!request.present) continue;
    const auto stamp = static_cast<std::int64_t>(request.envelope.label[0]);
    std::uint32_t round = request.envelope.round;
    std::array<std::uint64_t, most_in_a_request> ids{};
    const std::size_t count = std::min(ids.size(), request.bytes / sizeof ids[0]);
    if (count != 0) std::memcpy(ids.data(), request.payload, count * sizeof ids[0]);
    network_->release(request);
    moved = true;

    // Keeps the snapshot mapped until the network has finished sending from it.
    struct SnapshotBacklog : transport::Backlog {
      std::shared_ptr<SharedRegion> snapshot;
    };
    const auto backlog = std::make_shared<SnapshotBacklog>();
    {
      const std::lock_guard lock(mutex_);
      if (const auto kept = kept_.find(stamp); kept != kept_.end()) {
        kept->second.last_read = Clock::now();
        backlog->snapshot = kept->second.snapshot;
      }
    }
    for (const std::uint64_t id : std::span(ids).first(count)) {
      transport::Envelope envelope{
          .job = settings_.id, .sender = handshake.peer_id, .round = round++};
      std::optional<StoredBucket> bucket;
      if (const auto& kept = backlog->snapshot)
        bucket = find_bucket({kept->data(), kept->size()}, id);
      if (bucket) envelope.label = {1, bucket->checksum};
      network_->send(network_->connect(static_cast<MemberId>(peer_id), handshake.network), envelope,
                     bucket.value_or(StoredBucket{}).bytes, backlog);
    }
  }
  return moved;
}

}  // namespace regroup::sync
