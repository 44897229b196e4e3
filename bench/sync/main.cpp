// Times weight sync against a plain broadcast that gives every receiver as many bytes. The two
// alternate in one job. bench/sync/run starts it for several layouts.

#include <fmt/core.h>

#include <algorithm>
#include <optional>

#include "regroup/regroup.hpp"
#include "src/base/check.hpp"
#include "src/base/network_interface.hpp"
#include "src/base/units.hpp"
#include "sync/model.hpp"

namespace {

using namespace regroup;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int warm_ups = 2;
constexpr int rounds = 11;

struct Setup {
  int tp, pp, dp, copies, receiver_tp, replicas, layers;

  int senders() const { return tp * pp * dp; }
};

template <class Work>
double milliseconds(const Work& work) {
  const Clock::time_point start = Clock::now();
  work();
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

double median(std::vector<double> times) {
  times.erase(times.begin(), times.begin() + warm_ups);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

std::size_t bytes_of(const example::Model& model) {
  std::size_t bytes = 0;
  for (const Weight& weight : model.weights()) bytes += weight.data.bytes();
  return bytes;
}

/// The baseline: rank 0 broadcasts one buffer to the receivers of each tp rank.
class Broadcast {
 public:
  Broadcast(Job& job, const Setup& setup, std::size_t own_bytes) {
    const Group world = job.world();
    std::vector<std::int64_t> bytes(world.size());
    world.all_gather(std::array{static_cast<std::int64_t>(own_bytes)}, bytes);
    for (Rank first = setup.senders(); first < setup.senders() + setup.receiver_tp; ++first) {
      std::vector<Rank> ranks{0};
      for (Rank rank = first; rank < world.size(); rank += setup.receiver_tp) ranks.push_back(rank);
      const Group group = job.group(ranks);
      if (group.is_member()) parts_.emplace_back(group, std::vector<char>(bytes[first], 1));
    }
  }

  void run() {
    if (parts_.size() == 1) return parts_[0].first.broadcast(parts_[0].second, 0);
    std::vector<Work> works;
    works.reserve(parts_.size());
    for (auto& [group, data] : parts_) works.push_back(group.batch().broadcast(data, 0).start());
    for (Work& work : works) work.wait();
  }

 private:
  std::vector<std::pair<Group, std::vector<char>>> parts_;
};

void measure(const Setup& setup) {
  Job job = Job::join();
  const Group world = job.world();
  const int needed = setup.senders() + setup.receiver_tp * setup.replicas;
  require(world.size() == needed, "this layout needs {} ranks", needed);
  std::vector<Rank> senders(setup.senders());
  for (Rank rank = 0; rank < setup.senders(); ++rank) senders[rank] = rank;
  const Group trainer = job.group(senders);

  const bool sends = trainer.is_member();
  const Coordinates coordinates{.tp = job.rank() % setup.tp,
                                .pp = job.rank() / (setup.tp * setup.dp)};
  example::Model::Partition part{"module.", coordinates.tp, setup.tp,    coordinates.pp,
                                 setup.pp,  1024,           setup.layers};
  if (!sends) {
    const int tp_rank = (job.rank() - setup.senders()) % setup.receiver_tp;
    part = {"model.", tp_rank, setup.receiver_tp, 0, 1, part.hidden, part.layers};
  }
  example::Model model(part);
  Broadcast broadcast(job, setup, bytes_of(model));

  const ReservedPort port;
  const SyncOptions options{
      .address = world.broadcast_bytes(fmt::format("127.0.0.1:{}", port.number()), 0),
      .copies = setup.copies};
  std::optional<WeightSender> sender;
  std::optional<WeightReceiver> receiver;
  if (sends) sender.emplace(trainer, coordinates, model.weights(), options);
  if (!sends) receiver.emplace(model.weights(), options);

  // The time from a barrier until the slowest rank has finished `work`.
  const auto slowest = [&](const auto& work) {
    world.barrier();
    std::array time{milliseconds(work)};
    world.all_reduce(time, ReduceOp::max);
    return time[0];
  };
  std::vector<double> plain, synced, pauses;
  for (int version = 0; version < warm_ups + rounds; ++version) {
    if (sends) model.become(version);
    plain.push_back(slowest([&] { broadcast.run(); }));
    synced.push_back(slowest([&] {
      if (sender) pauses.push_back(milliseconds([&] { sender->publish(version); }));
      if (receiver) receiver->update(60s);
    }));
    if (!model.is(version)) throw std::runtime_error("a receiver has the wrong weights");
  }

  std::array received{static_cast<std::int64_t>(sends ? 0 : bytes_of(model))};
  world.all_reduce(received);
  if (job.rank() != 0) return;
  fmt::print(
      "| tp={} pp={} dp={}, copies={} | {} x tp={} | {} | {:.1f} | {:.1f} | {:.1f} | {:.2f} |\n",
      setup.tp, setup.pp, setup.dp, std::min(setup.copies, setup.dp), setup.replicas,
      setup.receiver_tp, format_size(received[0]), median(plain), median(synced), median(pauses),
      median(synced) / median(plain));
}

}  // namespace

int main(int argc, char** argv) {
  return guarded_main([&] {
    require(argc == 8, "usage: regroup-sync-bench TP PP DP COPIES RECEIVER_TP REPLICAS LAYERS");
    const auto at = [&](int index) { return static_cast<int>(parse_integer(argv[index], 1, 128)); };
    measure({at(1), at(2), at(3), at(4), at(5), at(6), at(7)});
  });
}
