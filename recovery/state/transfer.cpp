#include "recovery/state/transfer.hpp"

#include <algorithm>
#include <list>
#include <map>

#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

using namespace protocol;

/// Small enough to stay in the cache from being verified until it is sent, and from being received
/// until it is sealed.
constexpr std::size_t chunk_bytes = std::size_t{2} << 20;

/// A range of a piece that is to be sent or received.
struct Flow {
  StateEntry* entry = nullptr;
  ReplicaRange* piece = nullptr;
  Range range;
  /// Device memory travels through the host, which still works when the device's communicators
  /// are wedged. A lodged piece has no slice to send.
  std::vector<std::byte> staging = {};

  Buffer on_host() {
    const Buffer values = piece->outline(range);
    if (piece->is_plain()) return values;
    staging.resize(values.bytes());
    return {staging.data(), values.count(), values.type()};
  }
  std::uint64_t sum() {
    const Buffer values = on_host();
    return checksum(values.data(), values.bytes());
  }
};

/// The transfers to or from one member, which go a chunk at a time.
struct Stream {
  std::list<Flow> flows;
  std::vector<Flow> chunk;  // The one that is under way.
  std::vector<std::uint64_t> sums;

  bool next_chunk() {
    chunk.clear();
    for (std::size_t room = chunk_bytes; !flows.empty() && room >= sizeof(std::int64_t);) {
      Flow& rest = flows.front();
      const std::size_t size = size_of(rest.entry->declaration.type);
      const std::uint64_t end = std::min(rest.range.end, rest.range.begin + room / size);
      chunk.push_back({rest.entry, rest.piece, {std::exchange(rest.range.begin, end), end}});
      room -= chunk.back().range.size() * size;
      if (rest.range.empty()) flows.pop_front();
    }
    sums.resize(chunk.size());
    return !chunk.empty();
  }

  Buffer sums_buffer() { return {sums.data(), sums.size(), DataType::int64}; }
};

/// Damage that turns up now has voided the plan, so this throws StepAborted.
void require_good(const StateEntry& entry, ReplicaRange& piece, Range range) {
  if (!piece.verify(range)) entry.raise_damage();
  REGROUP_CHECK(piece.bad(range).empty());
}

/// Makes sure of a piece for each wanted extent. Returns their holes.
std::vector<Flow> open_holes(StateEntry& entry) {
  std::vector<Flow> holes;
  for (const Extent& extent : entry.wanted) {
    ReplicaRange* piece = entry.find(extent);
    if (piece == nullptr) {
      piece = entry.declaration.resizable ? &entry.renew(entry.memory.count())
                                          : &entry.pieces.emplace_back(entry.make_piece(extent));
      // A new seat starts from its member's own values. For any other, a transfer overwrites them.
      if (entry.is(StateKind::per_rank)) copy(entry.memory, piece->values());
    }
    for (const Range hole : piece->bad(piece->range())) holes.push_back({&entry, piece, hole});
  }
  return holes;
}

/// Copies a good range of `from`, and seals the blocks that this completes. A shard that is no
/// longer wanted gives those up as it goes: the member holds no less, and needs no room for them
/// twice.
void move_range(const StateEntry& entry, ReplicaRange& from, ReplicaRange& to, Range range) {
  constexpr std::uint64_t host_run =
      16 * ReplicaRange::block;  // It stays in the cache until it is sealed.
  constexpr std::uint64_t stretch = 32 * host_run;
  const std::uint64_t length = to.on_device() ? max_state_count : host_run;
  const bool is_leaving = entry.is(StateKind::sharded) && from.is_plain() &&
                          std::ranges::count(entry.wanted, from.extent()) == 0;
  for (Range run{range.begin, range.begin}; run.end < range.end;) {
    run = next_run(run, range, length);
    require_good(entry, from, run);
    to.copy_from(from, run);
    require_good(entry, from, run);  // The copy may be the first to touch a lost page.
    to.seal(to.whole_blocks_in(run));
    if (is_leaving && (run.end % stretch == 0 || run.end == range.end)) {
      from.give_back(to.whole_blocks_in({range.begin, run.end}));
    }
  }
}

/// Fills what no transfer has, from the member's other pieces.
void close_hole(const Flow& hole) {
  ReplicaRange& piece = *hole.piece;
  for (ReplicaRange& other : hole.entry->pieces) {
    if (other.extent().stable_id != piece.extent().stable_id) continue;
    for (const Range rest : piece.bad(hole.range)) {
      for (const Range range : other.good(rest)) move_range(*hole.entry, other, piece, range);
    }
  }
  for (const Range range : piece.bad(hole.range)) piece.seal(range);  // These came in parts.
}

Flow source_of(StateEntry& entry, const Transfer& transfer) {
  if (entry.declaration.resizable) {
    ReplicaRange* whole = entry.find({transfer.stable_id});
    REGROUP_CHECK(whole != nullptr);
    return {&entry, whole, whole->range()};
  }
  const auto piece = std::ranges::find_if(entry.pieces, [&](const ReplicaRange& candidate) {
    return candidate.extent().stable_id == transfer.stable_id &&
           candidate.good(transfer.range) == std::vector{transfer.range};
  });
  REGROUP_CHECK(piece != entry.pieces.end());
  return {&entry, &*piece, transfer.range};
}

Flow target_of(StateEntry& entry, const Transfer& transfer) {
  if (entry.declaration.resizable) return {&entry, entry.held(0), entry.held(0)->range()};
  const auto extent = std::ranges::find_if(entry.wanted, [&](const Extent& candidate) {
    return overlap(candidate.range, transfer.range) == transfer.range;
  });
  REGROUP_CHECK(extent != entry.wanted.end());
  return {&entry, entry.find(*extent), transfer.range};
}

/// The plan knows nothing of a resizable state's size, so its donor says that first. The receiver
/// makes room.
void exchange_sizes(StateTable& table, std::span<const Transfer> transfers, const Group& lane) {
  std::list<std::int64_t> sent;
  std::list<std::pair<StateEntry*, std::int64_t>> received;
  Batch batch = lane.batch();
  for (const Transfer& transfer : transfers) {
    const bool sends = transfer.from == lane.rank();
    StateEntry& entry = *table.entries().at(sends ? transfer.from_state : transfer.to_state);
    if (!entry.declaration.resizable) continue;
    if (sends) {
      batch.send({&sent.emplace_back(source_of(entry, transfer).range.size()), 1}, transfer.to);
    } else {
      batch.recv({&received.emplace_back(&entry, 0).second, 1}, transfer.from);
    }
  }
  if (!sent.empty() || !received.empty()) batch.run();
  for (const auto& [entry, size] : received) entry->renew(size);
}

/// Moves one chunk of every stream. Returns false once all have run dry.
bool run_round(std::map<Rank, Stream>& outgoing, std::map<Rank, Stream>& incoming,
               const Group& lane) {
  Batch batch = lane.batch();
  bool any = false;
  for (auto& [peer, stream] : outgoing) {
    if (!stream.next_chunk()) continue;
    for (std::size_t i = 0; i < stream.chunk.size(); ++i) {
      Flow& flow = stream.chunk[i];
      if (!flow.piece->is_plain()) flow.piece->read(flow.range, flow.on_host());
      // In this order, damage at any instant fails one check or the other.
      stream.sums[i] = flow.sum();
      require_good(*flow.entry, *flow.piece, flow.range);
      batch.send(flow.on_host(), peer);
    }
    batch.send(stream.sums_buffer(), peer);
    any = true;
  }
  for (auto& [peer, stream] : incoming) {
    if (!stream.next_chunk()) continue;
    for (Flow& flow : stream.chunk) batch.recv(flow.on_host(), peer);
    batch.recv(stream.sums_buffer(), peer);
    any = true;
  }
  if (any) batch.run();
  return any;
}

}  // namespace

std::uint64_t transfer_state(StateTable& table, std::span<const Transfer> transfers,
                             const View& view, const Group& lane, FaultLatch& latch) {
  exchange_sizes(table, transfers, lane);
  const auto& entries = table.entries();
  std::vector<Flow> holes;
  for (const auto& entry : entries)
    std::ranges::move(open_holes(*entry), std::back_inserter(holes));

  std::map<Rank, Stream> outgoing;
  std::map<Rank, Stream> incoming;
  for (const Transfer& transfer : transfers) {
    const bool sends = transfer.from == lane.rank();
    const Flow flow = sends ? source_of(*entries.at(transfer.from_state), transfer)
                            : target_of(*entries.at(transfer.to_state), transfer);
    if (flow.range.empty()) continue;
    (sends ? outgoing[transfer.to] : incoming[transfer.from]).flows.push_back(flow);
  }

  std::uint64_t received = 0;
  while (run_round(outgoing, incoming, lane)) {
    for (auto& [peer, stream] : incoming) {
      for (std::size_t i = 0; i < stream.chunk.size(); ++i) {
        Flow& flow = stream.chunk[i];
        if (flow.sum() != stream.sums[i]) {
          latch.raise(
              {Cause::link, view.generation, view.peer(peer).member,
               peer < view.world() ? peer : -1,
               fmt::format("its copy of {} arrived damaged", quote(flow.entry->declaration.name))});
          latch.check();
        }
        if (!flow.piece->is_plain()) flow.piece->write(flow.range, flow.on_host());
        flow.piece->seal(flow.piece->whole_blocks_in(flow.range));
        received += flow.on_host().bytes();
      }
    }
  }
  for (const Flow& hole : holes) close_hole(hole);  // Last, as sends read the old pieces.
  return received;
}

}  // namespace regroup
