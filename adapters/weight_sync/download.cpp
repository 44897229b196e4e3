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

/// Buckets that are verified in shared memory before the other senders get their turn.
constexpr std::size_t most_in_a_turn = 512;

/// Buckets that one sender may have under way. They are asked for half of these at a time, as a
/// request costs both sides a good part of what a bucket does.
constexpr std::uint32_t most_under_way = 2 * most_in_a_request;
static_assert(most_under_way <= transport::inbox_rounds);

/// How long it polls for the next bucket before it sleeps. Waking it would cost the sender, whom
/// all receivers share, and within a machine would draw both to one core.
constexpr Duration time_to_poll = std::chrono::microseconds(300);

/// A sender cannot be used for this version.
class Lost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace

Download::Download(Sources& sources, const Plan& plan, const Notice& notice, Mapping& staging)
    : sources_(sources),
      plan_(plan),
      notice_(notice),
      staging_(staging),
      buckets_(plan.needs.size()),
      attempts_(plan.needs.size()) {}

Download::~Download() {
  for (auto& [rank, line] : lines_) release(line);
}

void Download::run(const Progress& progress) {
  std::uint64_t total = 0;
  for (std::size_t need = 0; need < plan_.needs.size(); ++need) {
    total += plan_.needs[need].bytes;
    assign(need, "");
  }
  while (done_bytes_ < total) {
    bool moved = false;
    for (auto& [rank, line] : lines_) {
      if (line.waiting.empty() && line.asked_for.empty()) continue;
      const std::uint64_t before = done_bytes_;
      try {
        moved = advance(rank, line) || moved;
      } catch (const Lost& lost) {
        give_up(rank, line, lost.what());
        moved = true;
      }
      if (progress && done_bytes_ != before) progress(done_bytes_, total);
    }
    if (!moved && !poll()) sources_.wait(Clock::now() + sources_.settings().timeout / 4);
  }
  for (auto& [rank, line] : lines_) {
    if (!line.snapshot) release(line);
  }
}

/// Returns whether the network has had news.
bool Download::poll() const {
  const auto is_awaited = [](const auto& line) { return !line.second.asked_for.empty(); };
  if (std::ranges::none_of(lines_, is_awaited)) return false;
  for (const auto end = Clock::now() + time_to_poll; Clock::now() < end;
       std::this_thread::yield()) {
    if (sources_.network()->progress()) return true;
  }
  return false;
}

bool Download::is_local(Rank rank) const {
  const std::string& machine = sources_.settings().machine;
  return !machine.empty() && plan_.catalog.senders[rank].machine == machine;
}

/// Gives a need to its next holder. Those on this machine come first.
void Download::assign(std::size_t need, const std::string& why) {
  std::vector<Rank> holders = plan_.needs[need].bucket.holders;
  std::stable_partition(holders.begin(), holders.end(), [&](Rank rank) { return is_local(rank); });
  while (attempts_[need] < holders.size()) {
    const Rank rank = holders[attempts_[need]++];
    Line& line = lines_[rank];
    if (line.has_failed) continue;
    if (!line.source) line.source = sources_.open(plan_.catalog.senders[rank].endpoint);
    if (line.waiting.empty() && line.asked_for.empty()) line.last_moved = Clock::now();
    return line.waiting.push_back(need);
  }
  throw Unavailable(
      fmt::format("no sender is left for a bucket of {}: {}",
                  log::printable(plan_.catalog.tensors[plan_.needs[need].tensor].name), why));
}

bool Download::advance(Rank rank, Line& line) {
  if (line.snapshot) {
    read_memory(rank, line);
    return true;
  }
  if (line.received != 0) {
    for (; line.received != 0; --line.received) {
      const std::size_t need = line.asked_for.front();
      line.asked_for.pop_front();
      settle(rank, need);
    }
    line.last_moved = Clock::now();
    return true;
  }
  const Source::News news = sources_.news(*line.source);
  if (!news.failure.empty()) throw Lost(news.failure);
  if (line.is_granted ? read_network(rank, line, *news.hello) : open(rank, line, news)) {
    line.last_moved = Clock::now();
    return true;
  }
  const Duration timeout = sources_.settings().timeout;
  if (Clock::now() - line.last_moved <= timeout) return false;
  // The wait may have been this thread's own, with the answer still in its socket.
  if (sources_.network() != nullptr && sources_.network()->progress()) return true;
  const std::string why = "it has sent nothing for " + format_duration(timeout);
  sources_.hang_up(line.source, why);
  throw Lost(why);
}

bool Download::open(Rank rank, Line& line, const Source::News& news) {
  Source& source = *line.source;
  if (line.ticket == 0) {
    if (news.notice.stamp < notice_.stamp) {
      // Another rank's notice may have come first. Or a fault has cut this one's publish() short.
      const auto latest = sources_.latest();
      if (!news.has_notice || !latest || latest->notice.stamp <= notice_.stamp) return false;
      throw Lost("it has not offered this version, and the job has gone on");
    }
    line.ticket = sources_.next_ticket();
    sources_.send(line.source, Hold{line.ticket, notice_.stamp});
    return true;
  }
  if (news.grant.ticket != line.ticket) return false;
  if (news.grant.bytes == 0) throw Lost("it has moved on to a later version");

  if (is_local(rank)) {
    if (source.mapped_inode != news.grant.region.inode || !source.mapping) {
      auto mapping = SharedRegion::map(news.grant.region, news.grant.bytes);
      if (!mapping) throw Lost("its shared memory is gone");
      source.mapping = std::make_shared<const Mapping>(std::move(*mapping));
      source.mapped_inode = news.grant.region.inode;
    }
    line.snapshot = source.mapping;
  } else {
    require(sources_.network() != nullptr && !news.hello->network.empty(),
            "training rank {} shares no memory with this process, and {} has not started UCX: "
            "give both sides REGROUP_TRANSPORT=ucx, or an address other than loopback",
            rank, sources_.network() != nullptr ? "it" : "this process");
    if (staging_.size() < plan_.staging_bytes) {
      staging_ = {};  // First, so that the old and the new never exist together.
      staging_ = allocate_pages(plan_.staging_bytes);
    }
  }
  return line.is_granted = true;
}

void Download::read_memory(Rank rank, Line& line) {
  const std::size_t count = std::min(line.waiting.size(), most_in_a_turn);
  in_parallel(count, [&](std::size_t index) {
    const std::size_t need = line.waiting[index];
    const auto stored =
        find_bucket({line.snapshot->data(), line.snapshot->size()}, plan_.needs[need].bucket.id);
    if (stored && stored->bytes.size() == plan_.needs[need].bytes &&
        kernels::checksum_ahead(stored->bytes.data(), stored->bytes.size()) == stored->checksum) {
      buckets_[need] = stored->bytes.data();
    }
  });
  for (std::size_t i = 0; i < count; ++i) {
    settle(rank, line.waiting.front());
    line.waiting.pop_front();
  }
}

bool Download::read_network(Rank rank, Line& line, const Hello& hello) {
  transport::Network& network = *sources_.network();
  Source& source = *line.source;
  transport::Network::Link& link = network.connect(MemberId(source.lane), hello.network);
  if (!link.failure.empty()) {
    sources_.hang_up(line.source, link.failure);
    throw Lost(link.failure);
  }

  transport::Inbox& inbox = inbox_of(line);
  inbox.consumer = this;
  inbox.member = rank;
  line.is_consumed = true;
  bool moved = collect(line);
  if (!moved && source.answered != source.asked && inbox[source.answered].present) {
    throw Lost("it has moved on to a later version");
  }
  while (!line.waiting.empty() &&
         source.asked - source.answered + most_in_a_request <= most_under_way) {
    std::array<std::uint64_t, most_in_a_request> ids{};
    std::uint32_t count = 0;
    for (; count < ids.size() && !line.waiting.empty(); line.waiting.pop_front()) {
      ids[count++] = plan_.needs[line.asked_for.emplace_back(line.waiting.front())].bucket.id;
    }
    const transport::Network::SendDescriptor request{&link,
                                                     std::as_bytes(std::span(ids).first(count))};
    network.hand_over({.job = sources_.settings().id,
                       .sender = hello.lane,
                       .round = source.asked,
                       .label = {static_cast<std::uint64_t>(notice_.stamp)}},
                      {&request, 1}, nullptr);
    source.asked += count;
    moved = true;
  }
  return moved;
}

transport::Inbox& Download::inbox_of(const Line& line) const {
  return sources_.network()->inbox({}, line.source->lane);
}

void Download::read(int rank) noexcept { collect(lines_.find(rank)->second); }

/// Stages the answers that have come, in order, up to one that has no bucket.
bool Download::collect(Line& line) noexcept {
  Source& source = *line.source;
  const std::uint32_t before = source.answered;
  for (transport::Inbox& inbox = inbox_of(line); source.answered != source.asked;
       ++source.answered) {
    transport::Inbox::Message& answer = inbox[source.answered];
    if (!answer.present) break;
    // The others are answers to a download that was given up.
    if (source.asked - source.answered == line.asked_for.size() - line.received) {
      if (answer.envelope.label[0] == 0) break;
      const std::size_t need = line.asked_for[line.received++];
      std::byte* const kept = staging_.data() + plan_.needs[need].offset;
      if (answer.bytes == plan_.needs[need].bytes &&
          kernels::Streamer().pack({answer.payload, answer.bytes}, kept) ==
              answer.envelope.label[1]) {
        buckets_[need] = kept;
      }
    }
    sources_.network()->release(answer);
  }
  return source.answered != before;
}

/// Counts a bucket that has been verified, and asks elsewhere for one that has not.
void Download::settle(Rank rank, std::size_t need) {
  if (buckets_[need] != nullptr) {
    done_bytes_ += plan_.needs[need].bytes;
    return;
  }
  log::warning("version {}: a bucket of {} from training rank {} is damaged", notice_.version,
               log::printable(plan_.catalog.tensors[plan_.needs[need].tensor].name), rank);
  assign(need, fmt::format("that of rank {} is damaged", rank));
}

void Download::give_up(Rank rank, Line& line, const std::string& why) {
  log::info("version {}: going on without training rank {}: {}", notice_.version, rank, why);
  line.has_failed = true;
  release(line);
  const std::string reason = fmt::format("rank {}: {}", rank, why);
  for (auto* needs : {&line.asked_for, &line.waiting}) {
    for (const std::size_t need : std::exchange(*needs, {})) assign(need, reason);
  }
}

void Download::release(Line& line) {
  if (std::exchange(line.is_consumed, false)) inbox_of(line).consumer = nullptr;
  if (line.ticket != 0) sources_.send(line.source, Release{std::exchange(line.ticket, 0)});
}

}  // namespace regroup::sync
