// Either side of weight sync, for tests that kill and freeze it:
//
//   sync_worker train|infer ADDRESS [NAME=NUMBER...]
//
// A trainer takes step N once the file "N" exists in its folder. Both end once "stop" does.

#include <fmt/core.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "regroup/regroup.hpp"
#include "sync/model.hpp"

namespace {

using namespace regroup;
using namespace std::chrono_literals;
using std::filesystem::exists;

std::map<std::string, int> settings{{"tp", 1},      {"copies", 2}, {"hidden", 128}, {"device", 0},
                                    {"damage", -1}, {"at", -1},    {"signal", 0}};

template <class... Args>
void say(fmt::format_string<Args...> format, Args&&... args) {
  fmt::print("{}\n", fmt::format(format, std::forward<Args>(args)...));
  std::fflush(stdout);
}

/// The model's weights, or copies of them on the device.
struct Placed {
  explicit Placed(const example::Model& model) : host(model.weights()), weights(host) {
    if (settings["device"] == 0) return;
    for (Weight& weight : weights) {
      weight.data = arrays.emplace_back(weight.data.count(), weight.data.type()).buffer();
    }
  }

  void upload() const {
    for (std::size_t i = 0; i < arrays.size(); ++i) cuda::copy(host[i].data, weights[i].data);
  }
  void download() const {
    for (std::size_t i = 0; i < arrays.size(); ++i) cuda::copy(weights[i].data, host[i].data);
  }

  std::vector<Weight> host;
  std::vector<Weight> weights;
  std::vector<cuda::Array> arrays;
};

/// The first address and the size of each snapshot that this process has.
std::vector<std::pair<std::uintptr_t, std::size_t>> snapshots() {
  std::vector<std::pair<std::uintptr_t, std::size_t>> found;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("regroup-weights") == std::string::npos) continue;
    const std::uintptr_t begin = std::stoull(line, nullptr, 16);
    found.emplace_back(begin, std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - begin);
  }
  return found;
}

void train(const SyncOptions& options) {
  Job job = Job::join();
  job.set_mesh({.tp = settings["tp"]});
  example::Model model({.prefix = "module.",
                        .tp_rank = job.mesh().coordinates(job.rank()).tp,
                        .tp = settings["tp"],
                        .hidden = settings["hidden"]});
  const Placed placed(model);
  WeightSender sender(job, placed.weights, options);
  const Registration publishing = job.on_publish([&] {
    model.become(job.step());
    placed.upload();
    sender.publish(job.step());
    if (job.step() == settings["damage"] && job.rank() == 0) {
      for (const auto& [begin, bytes] : snapshots()) {
        // NOLINTBEGIN(performance-no-int-to-ptr)
        for (auto at = bytes / 2; at < bytes - 8192; at += bytes / 16) {
          *reinterpret_cast<char*>(begin + at) ^= 1;
        }
        // NOLINTEND(performance-no-int-to-ptr)
      }
    }
    say("published {} as rank {} of {}, pid {}, with {} snapshots", job.step(), job.rank(),
        job.world_size(), ::getpid(), snapshots().size());
  });

  // The trainer polls inside sections, whose operations let it notice a fault while it waits.
  for (std::array<std::int32_t, 2> requests{}; requests[1] == 0;) {
    job.run(job.step() + requests[0], [](Step&) {});
    job.once([&] {
      std::this_thread::sleep_for(5ms);
      requests = {exists(std::to_string(job.step() + 1)) ? 1 : 0, exists("stop") ? 1 : 0};
      job.world().all_reduce(requests, ReduceOp::min);
    });
  }
}

void infer(SyncOptions options) {
  Job replica = Job::join();
  replica.set_mesh({.tp = replica.world_size()});
  example::Model model({.prefix = "model.",
                        .tp_rank = replica.rank(),
                        .tp = replica.world_size(),
                        .hidden = settings["hidden"]});
  const Placed placed(model);
  std::int64_t version = -1;
  options.progress = [&](std::uint64_t done, std::uint64_t total) {
    if (settings["signal"] == 0 || version + 1 != settings["at"] || done == total) return;
    if (replica.member() != MemberId{1}) return;
    say("signalling itself with {} of {} bytes", done, total);
    std::raise(std::exchange(settings["signal"], 0));
  };
  WeightReceiver receiver(placed.weights, options);

  for (std::array<std::int32_t, 1> stop{}; stop[0] == 0;) {
    replica.once([&] {
      if (receiver.update(20ms, replica.world())) {
        version = receiver.version().value_or(-1);
        placed.download();
        if (!model.is(version)) throw std::runtime_error("the weights are wrong");
        say("rank {} is on version {}", replica.rank(), version);
      }
      stop[0] = exists("stop") ? 1 : 0;
      replica.world().all_reduce(stop, ReduceOp::min);
    });
  }
}

}  // namespace

int main(int argc, char** argv) {
  return guarded_main([&] {
    const std::vector<std::string> words(argv, argv + argc);
    for (const std::string& word : std::span(words).subspan(3)) {
      const std::size_t sign = word.find('=');
      settings.at(word.substr(0, sign)) = std::stoi(word.substr(sign + 1));
    }
    const SyncOptions options{.address = words.at(2), .copies = settings["copies"]};
    words[1] == "train" ? train(options) : infer(options);
  });
}
