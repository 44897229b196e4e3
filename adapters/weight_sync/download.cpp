#include "adapters/weight_sync/download.hpp"

#include <algorithm>
#include <array>
#include <thread>

#include "adapters/weight_sync/parallel.hpp"
#include "adapters/weight_sync/snapshot.hpp"
#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/pages.hpp"
#include "src/base/units.hpp"
#include "src/kernels/checksum.hpp"

namespace regroup::sync {
namespace {

/// How many buckets of one sender's shared memory are verified before the other senders get a turn.
constexpr std::size_t most_in_a_turn = 512;

/// How many buckets may be requested from one sender and not yet received. Each request asks for
/// half of these, because a request costs both sides a good part of what a bucket costs.
constexpr std::uint32_t most_under_way = 2 * most_in_a_request;
static_assert(most_under_way <= transport::inbox_rounds);

/// How long the receiver polls for the next bucket before it sleeps. Waking a sleeping receiver
/// costs the sender time, and all receivers share the sender. Within one machine, the wake-up would
/// also draw both processes to the same core.
constexpr Duration time_to_poll = std::chrono::microseconds(300);

/// A sender cannot supply this version.
class SenderLost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace

Download::Download(SenderPool& pool, const ReceivePlan& plan, const Notice& notice,
                   Mapping& staging)
    : pool_(pool),
      plan_(plan),
      notice_(notice),
      staging_(staging),
      buckets_(plan.needs.size()),
      attempts_(plan.needs.size()) {}

Download::~Download() {
  for (auto& [rank, queue] : queues_) release(queue);
}

void Download::run(const Progress& progress) {
  std::uint64_t total = 0;
  for (std::size_t need = 0; need < plan_.needs.size(); ++need) {
    total += plan_.needs[need].bytes;
    assign(need, "");
  }
  while (done_bytes_ < total) {
    bool moved = false;
    for (auto& [rank, queue] : queues_) {
      if (queue.waiting.empty() && queue.asked_for.empty()) continue;
      const std::uint64_t before = done_bytes_;
      try {
        moved = advance(rank, queue) || moved;
      } catch (const SenderLost& error) {
        give_up(rank, queue, error.what());
        moved = true;
      }
      if (progress && done_bytes_ != before) progress(done_bytes_, total);
    }
    if (!moved && !poll()) pool_.wait(Clock::now() + pool_.settings().timeout / 4);
  }
  for (auto& [rank, queue] : queues_) {
    if (!queue.snapshot) release(queue);
  }
}

/// Polls the network briefly if any answer is due. Returns whether the network made progress.
bool Download::poll() const {
  const auto is_awaited = [](const auto& queue) { return !queue.second.asked_for.empty(); };
  if (std::ranges::none_of(queues_, is_awaited)) return false;
  for (const auto end = Clock::now() + time_to_poll; Clock::now() < end;
       std::this_thread::yield()) {
    if (pool_.network()->progress()) return true;
  }
  return false;
}

bool Download::is_local(Rank rank) const {
  const std::string& machine = pool_.settings().machine;
  return !machine.empty() && plan_.catalog.senders[rank].machine == machine;
}

/// Assigns a need to its next holder. Holders on this machine come first. `why` says why the
/// previous holder failed.
void Download::assign(std::size_t need, const std::string& why) {
  std::vector<Rank> holders = plan_.needs[need].bucket.holders;
  std::stable_partition(holders.begin(), holders.end(), [&](Rank rank) { return is_local(rank); });
  while (attempts_[need] < holders.size()) {
    const Rank rank = holders[attempts_[need]++];
    SenderQueue& queue = queues_[rank];
    if (queue.has_failed) continue;
    if (!queue.sender) queue.sender = pool_.open(plan_.catalog.senders[rank].endpoint);
    if (queue.waiting.empty() && queue.asked_for.empty()) queue.last_moved = Clock::now();
    return queue.waiting.push_back(need);
  }
  throw Unavailable(
      fmt::format("no sender is left for a bucket of {}: {}",
                  log::printable(plan_.catalog.tensors[plan_.needs[need].tensor].name), why));
}

/// Takes one step with one sender, and returns whether anything changed. Throws SenderLost.
bool Download::advance(Rank rank, SenderQueue& queue) {
  if (queue.snapshot) {
    read_memory(rank, queue);
    return true;
  }
  if (queue.received != 0) {
    for (; queue.received != 0; --queue.received) {
      const std::size_t need = queue.asked_for.front();
      queue.asked_for.pop_front();
      settle(rank, need);
    }
    queue.last_moved = Clock::now();
    return true;
  }
  const SenderConnection::State state = pool_.state(*queue.sender);
  if (!state.failure.empty()) throw SenderLost(state.failure);
  if (queue.has_hold ? read_network(rank, queue, *state.handshake) : open(rank, queue, state)) {
    queue.last_moved = Clock::now();
    return true;
  }
  const Duration timeout = pool_.settings().timeout;
  if (Clock::now() - queue.last_moved <= timeout) return false;
  // This thread may itself have been delayed, with the answer waiting unread in its socket.
  if (pool_.network() != nullptr && pool_.network()->progress()) return true;
  const std::string why = "it has sent nothing for " + format_duration(timeout);
  pool_.disconnect(queue.sender, why);
  throw SenderLost(why);
}

/// Obtains a hold on the sender's snapshot. Returns whether it has made progress towards that.
bool Download::open(Rank rank, SenderQueue& queue, const SenderConnection::State& state) {
  SenderConnection& sender = *queue.sender;
  if (queue.hold_id == 0) {
    if (state.notice.stamp < notice_.stamp) {
      // This sender has not announced the version. Its notice may merely be late. But once some
      // sender has announced an even later version, a fault must have cut this sender's publish()
      // short.
      const auto latest = pool_.latest();
      if (!state.has_notice || !latest || latest->notice.stamp <= notice_.stamp) return false;
      throw SenderLost("it has not offered this version, and the job has gone on");
    }
    queue.hold_id = pool_.next_hold_id();
    pool_.send(queue.sender, Hold{queue.hold_id, notice_.stamp});
    return true;
  }
  if (state.hold_reply.hold_id != queue.hold_id) return false;
  if (state.hold_reply.bytes == 0) throw SenderLost("it has moved on to a later version");

  if (is_local(rank)) {
    if (sender.mapped_inode != state.hold_reply.region.inode || !sender.mapping) {
      auto mapping = SharedRegion::map(state.hold_reply.region, state.hold_reply.bytes);
      if (!mapping) throw SenderLost("its shared memory is gone");
      sender.mapping = std::make_shared<const Mapping>(std::move(*mapping));
      sender.mapped_inode = state.hold_reply.region.inode;
    }
    queue.snapshot = sender.mapping;
  } else {
    require(pool_.network() != nullptr && !state.handshake->network.empty(),
            "training rank {} shares no memory with this process, and {} has not started UCX: "
            "give both sides REGROUP_TRANSPORT=ucx, or an address other than loopback",
            rank, pool_.network() != nullptr ? "it" : "this process");
    if (staging_.size() < plan_.staging_bytes) {
      staging_ = {};  // Free the old memory first, so that both never exist at once.
      staging_ = allocate_pages(plan_.staging_bytes);
    }
  }
  return queue.has_hold = true;
}

void Download::read_memory(Rank rank, SenderQueue& queue) {
  const std::size_t count = std::min(queue.waiting.size(), most_in_a_turn);
  in_parallel(count, [&](std::size_t index) {
    const std::size_t need = queue.waiting[index];
    const auto stored =
        find_bucket({queue.snapshot->data(), queue.snapshot->size()}, plan_.needs[need].bucket.id);
    if (stored && stored->bytes.size() == plan_.needs[need].bytes &&
        kernels::checksum_ahead(stored->bytes.data(), stored->bytes.size()) == stored->checksum) {
      buckets_[need] = stored->bytes.data();
    }
  });
  for (std::size_t i = 0; i < count; ++i) {
    settle(rank, queue.waiting.front());
    queue.waiting.pop_front();
  }
}

bool Download::read_network(Rank rank, SenderQueue& queue, const Handshake& handshake) {
  transport::Network& network = *pool_.network();
  SenderConnection& sender = *queue.sender;
  transport::Network::Link& link = network.connect(MemberId(sender.peer_id), handshake.network);
  if (!link.failure.empty()) {
    pool_.disconnect(queue.sender, link.failure);
    throw SenderLost(link.failure);
  }

  transport::Inbox& inbox = inbox_of(queue);
  inbox.consumer = this;
  inbox.member = rank;
  queue.is_consuming = true;
  bool moved = collect(queue);
  if (!moved && sender.answered != sender.asked && inbox[sender.answered].present) {
    throw SenderLost("it has moved on to a later version");
  }
  while (!queue.waiting.empty() &&
         sender.asked - sender.answered + most_in_a_request <= most_under_way) {
    std::array<std::uint64_t, most_in_a_request> ids{};
    std::uint32_t count = 0;
    for (; count < ids.size() && !queue.waiting.empty(); queue.waiting.pop_front()) {
      ids[count++] = plan_.needs[queue.asked_for.emplace_back(queue.waiting.front())].bucket.id;
    }
    const transport::Network::SendDescriptor request{&link,
                                                     std::as_bytes(std::span(ids).first(count))};
    network.hand_over({.job = pool_.settings().id,
                       .sender = handshake.peer_id,
                       .round = sender.asked,
                       .label = {static_cast<std::uint64_t>(notice_.stamp)}},
                      {&request, 1}, nullptr);
    sender.asked += count;
    moved = true;
  }
  return moved;
}

transport::Inbox& Download::inbox_of(const SenderQueue& queue) const {
  return pool_.network()->inbox({}, queue.sender->peer_id);
}

void Download::read(int rank) noexcept { collect(queues_.find(rank)->second); }

/// Copies the answers that have arrived into the staging memory, in order. Stops at an answer that
/// says that the sender no longer has the bucket.
bool Download::collect(SenderQueue& queue) noexcept {
  SenderConnection& sender = *queue.sender;
  const std::uint32_t before = sender.answered;
  for (transport::Inbox& inbox = inbox_of(queue); sender.answered != sender.asked;
       ++sender.answered) {
    transport::Inbox::Message& answer = inbox[sender.answered];
    if (!answer.present) break;
    // Answers to an abandoned download on this connection come first, and are dropped. An answer is
    // ours if the connection owes exactly as many as this download awaits.
    if (sender.asked - sender.answered == queue.asked_for.size() - queue.received) {
      if (answer.envelope.label[0] == 0) break;
      const std::size_t need = queue.asked_for[queue.received++];
      std::byte* const kept = staging_.data() + plan_.needs[need].offset;
      if (answer.bytes == plan_.needs[need].bytes &&
          kernels::Streamer().pack({answer.payload, answer.bytes}, kept) ==
              answer.envelope.label[1]) {
        buckets_[need] = kept;
      }
    }
    pool_.network()->release(answer);
  }
  return sender.answered != before;
}

/// Counts the need as done if its bucket passed verification, and otherwise tries the next holder.
void Download::settle(Rank rank, std::size_t need) {
  if (buckets_[need] != nullptr) {
    done_bytes_ += plan_.needs[need].bytes;
    return;
  }
  log::warning("version {}: a bucket of {} from training rank {} is damaged", notice_.version,
               log::printable(plan_.catalog.tensors[plan_.needs[need].tensor].name), rank);
  assign(need, fmt::format("that of rank {} is damaged", rank));
}

void Download::give_up(Rank rank, SenderQueue& queue, const std::string& why) {
  log::info("version {}: going on without training rank {}: {}", notice_.version, rank, why);
  queue.has_failed = true;
  release(queue);
  const std::string reason = fmt::format("rank {}: {}", rank, why);
  for (auto* needs : {&queue.asked_for, &queue.waiting}) {
    for (const std::size_t need : std::exchange(*needs, {})) assign(need, reason);
  }
}

void Download::release(SenderQueue& queue) {
  if (std::exchange(queue.is_consuming, false)) inbox_of(queue).consumer = nullptr;
  if (queue.hold_id != 0) pool_.send(queue.sender, Release{std::exchange(queue.hold_id, 0)});
}

}  // namespace regroup::sync
