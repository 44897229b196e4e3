#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "regroup/types.hpp"
#include "src/base/shared_region.hpp"
#include "src/transport/address.hpp"
#include "src/transport/wire.hpp"

namespace regroup::transport {

/// Where a member keeps its outbox for one channel.
struct OutboxEntry {
  ChannelKey key;
  std::uint32_t membership = 0;
  FdHandle region;
  std::uint32_t pool_version = 0;  ///< ControlBlock::list() fills it in.
};

struct ControlPage;

/// What a member shows its machine for all its life: whether it sleeps, a doorbell to wake it, a
/// directory of this generation's outboxes, and a pool of slots for their large payloads.
class ControlBlock {
 public:
  static constexpr std::size_t max_outboxes = 4096;
  static constexpr std::size_t pool_slots = 16;
  static constexpr std::size_t pool_slot_bytes = (std::size_t{1} << 20) + 64;

  /// Throws std::system_error.
  explicit ControlBlock(std::uint64_t job);

  const FdHandle& region() const noexcept { return region_.handle(); }
  FdHandle doorbell() const { return FdHandle::of(doorbell_read_end_); }

  std::byte* pool_slot(std::size_t index) const noexcept;

  /// Empties the directory, and voids what lies in the pool.
  void begin(Generation generation) noexcept;

  /// Throws std::length_error past max_listings.
  void add_outbox(OutboxEntry outbox_entry);

  /// Between these two, neighbours ring when they publish. Look for work once more after the first.
  void announce_sleep() noexcept;
  void announce_awake() noexcept;

  /// Blocks until the doorbell rings, `other_fd` (unless negative) is readable, or `limit` passes.
  void sleep(int other_fd, std::optional<Duration> limit) const noexcept;

  /// Any thread.
  void ring() const noexcept;

 private:
  SharedRegion region_;
  ControlPage* page_;
  Fd doorbell_read_end_;
  Fd doorbell_write_end_;
};

/// The home of another member on this machine.
class LocalPeer {
 public:
  /// Null if that member is gone or of another job. Throws std::system_error.
  static std::unique_ptr<LocalPeer> open(const Address& address, std::uint64_t job);

  LocalPeer(Mapping page, Fd doorbell) noexcept;

  /// Empty if it has not opened that channel yet, or is in another generation.
  std::optional<OutboxEntry> find(Generation generation, const ChannelKey& key) const noexcept;

  const std::byte* pool_slot(std::size_t index) const noexcept;

  /// Whether what has just been read from its pool can be trusted, for a listing of that epoch.
  bool has_pool_version(std::uint32_t pool_version) const noexcept;

  /// Rings if it sleeps. A sequentially consistent fence must follow the news and precede this.
  void wake() noexcept;

 private:
  const ControlPage& page() const noexcept;

  Mapping page_;
  Fd doorbell_;
  std::uint32_t last_woken_sleep_ = 0;
};

}  // namespace regroup::transport
