// Both sides of an RLHF loop: a tp=2, pp=2 trainer that publishes its weights after each step, and
// an inference replica of any tp that follows it. examples/sync/run starts them, and kills a
// sender.

#include <cstdio>
#include <regroup/regroup.hpp>
#include <string_view>

#include "model.hpp"

namespace {

using namespace std::chrono_literals;

constexpr std::int64_t steps = 5;
constexpr int inference_ranks = 1 + 4;

void train(const regroup::SyncOptions& options) {
  auto job = regroup::Job::join();
  job.set_mesh({.tp = 2, .pp = 2});
  const regroup::Coordinates coordinates = job.mesh().coordinates(job.rank());
  example::Model model({"module.", coordinates.tp, 2, coordinates.pp, 2});
  model.become(0);
  std::vector<regroup::Registration> state;
  for (const regroup::Weight& weight : model.weights()) {
    state.push_back(
        job.protect(weight.name, weight.data, regroup::Protection::replicated, job.group("dp")));
  }

  regroup::WeightSender sender(job, model.weights(), options);
  // The hook runs after each step, and again after each recovery.
  const regroup::Registration publishing = job.on_publish([&] { sender.publish(job.step()); });

  // On-policy training needs rollouts from the last weights. Otherwise, leave this out.
  const auto await_receivers = [&] {
    if (sender.await_receivers(inference_ranks, 30s) < inference_ranks) {
      std::fputs("a receiver has not switched within 30 s; going on without it\n", stderr);
    }
  };
  job.run(steps, [&](regroup::Step& step) {
    await_receivers();
    step.on_update([&model, number = step.number()] { model.become(number); });
  });
  job.once(await_receivers);
}

void infer(const regroup::SyncOptions& options) {
  auto replica = regroup::Job::join();  // A job of its own, unknown to the trainer.
  example::Model model({"model.", replica.rank(), replica.world_size()});
  regroup::WeightReceiver receiver(model.weights(), options);

  for (std::int64_t version = -1; version != steps;) {
    if (!receiver.update(60s, replica.world())) throw std::runtime_error("no new weights came");
    version = receiver.version().value_or(-1);
    if (!model.is(version)) throw std::runtime_error("the weights are wrong");
    std::printf("tp=%d, rank %d: version %d, every element right\n", replica.world_size(),
                replica.rank(), static_cast<int>(version));
    std::fflush(stdout);
  }
}

}  // namespace

int main(int argc, char** argv) {
  return regroup::guarded_main([&] {
    const std::string_view role = argc == 3 ? argv[1] : "";
    if (role != "train" && role != "infer") {
      throw regroup::UsageError("usage: regroup-sync-example train|infer HOST:PORT");
    }
    (role == "train" ? train : infer)({.address = argv[2]});
  });
}
