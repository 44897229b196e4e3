// What the device path costs a healthy job, and a recovery, in counts that need no GPU. Members are
// threads, so each reads its own doubles::Counts.

#include <fmt/core.h>

#include <atomic>
#include <cmath>
#include <filesystem>
#include <future>

#include "recovery/control/client.hpp"
#include "regroup/regroup.hpp"
#include "src/base/posix.hpp"
#include "src/device/kernels.hpp"
#include "tests/doubles/fixture.hpp"
#include "tests/support/thread_job.hpp"

namespace regroup::test {
namespace {

using doubles::Counts;

constexpr int tensors = 300;

class Overlap : public DeviceOperations {
 protected:
  /// A model of 300 tensors with `length` elements each, with gaps between them.
  std::vector<Buffer> make_model(std::size_t length, float value) {
    const Buffer all = upload(Floats(tensors * (length + 4), value));
    std::vector<Buffer> model;
    model.reserve(tensors);
    for (int i = 0; i < tensors; ++i) model.push_back(all.slice(i * (length + 4), length));
    return model;
  }

  static std::vector<Registration> protect(Job& job, const std::vector<Buffer>& model) {
    std::vector<Registration> kept;
    kept.reserve(model.size());
    for (const Buffer tensor : model) {
      kept.push_back(job.protect(fmt::format("tensor{}", kept.size()), tensor,
                                 Protection::replicated, job.world()));
    }
    return kept;
  }

  /// Runs eight steps, and checks the cost of each from the fourth to the seventh.
  static void expect_cheap_steps(Job& job, const std::function<void(Step&)>& body) {
    std::vector<Counts> at_start;
    job.run(8, [&](Step& step) {
      at_start.push_back(counts());
      body(step);
    });
    ASSERT_EQ(at_start.size(), 8);
    for (std::size_t i = 4; i < at_start.size(); ++i) {
      const auto waits = at_start[i].waits - at_start[i - 1].waits;
      const auto launches = at_start[i].checksum_launches - at_start[i - 1].checksum_launches;
      EXPECT_TRUE(waits >= 1 && waits <= 2) << waits << " waits in step " << i;
      EXPECT_TRUE(launches >= 2 && launches <= 4) << launches << " launches in step " << i;
    }
  }

  /// Uses three groups' communicators and two pairs', on four ranks with tp=2.
  static void communicate(Job& job, Buffer values) {
    for (const char* name : {"tp", "dp", "world"}) job.group(name).all_reduce(values.slice(0, 1));
    const Rank next = (job.rank() + 1) % 4;
    const Rank previous = (job.rank() + 3) % 4;
    job.world().batch().send(values.slice(1, 1), next).recv(values.slice(2, 1), previous).run();
  }

  /// Exchanges a first message, so that later ones need not wait for a communicator.
  void connect_pair(Cluster& cluster) {
    cluster.run([&](Member& member, Rank rank) {
      const Buffer values = upload({1});
      rank == 0 ? member.world.send(values, 1) : member.world.recv(values, 0);
      member.comm.drain();
    });
  }
};

// A healthy step.

TEST_F(Overlap, AStepOfAReplicatedModelWaitsAtMostTwiceAndLaunchesAtMostFourChecksums) {
  run_ranks(2, {}, [&](Job& job) {
    const std::vector<Buffer> model = make_model(5000, 1);
    const Buffer gradients = upload(Floats(5000, 1), model[0].stream());
    const auto kept = protect(job, model);
    expect_cheap_steps(job, [&](Step& step) {
      job.world().batch().all_reduce(gradients).start().wait(gradients.stream());
      step.on_update([&] {
        for (const Buffer tensor : model) device::convert(gradients, tensor);
      });
    });
    EXPECT_EQ(download(model.back()), Floats(5000, 256));
  });
}

TEST_F(Overlap, AStepOfTheShardedOptimizerWaitsAtMostTwiceAndLaunchesAtMostFourChecksums) {
  for (const bool exact : {false, true}) {
    run_ranks(3, {}, [&](Job& job) {
      std::vector<Parameter> parameters;
      for (const Buffer tensor : make_model(100, 1)) {
        parameters.push_back({fmt::format("tensor{}", parameters.size()), tensor});
      }
      const Buffer gradient = upload(Floats(100, 1), parameters[0].values.stream());
      ReplicaOptimizer optimizer(job, job.world(), parameters, {.lr = 0.01, .weight_decay = 0},
                                 {.exact = exact, .bucket_bytes = 40'000});
      job.set_batching({.microbatches = 3});
      expect_cheap_steps(job, [&](Step& step) {
        for (std::size_t i = tensors; i-- > 0;) {
          optimizer.accumulate(step, i, gradient);
          optimizer.finish(step, i);
        }
        EXPECT_NEAR(optimizer.step(step).gradient_norm, std::sqrt(tensors * 100.0), 1e-6);
      });
      for (const int i : {0, tensors / 2, tensors - 1}) {
        EXPECT_NEAR(download(parameters[i].values).back(), 1 - 8 * 0.01, 1e-4);
      }
    });
  }
}

// Streams.

TEST_F(Overlap, ComputeAfterAnAsynchronousOperationFinishesWhileThatWaitsForItsPeer) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  const std::array values{upload({1}), upload({2})};
  const CudaStream stream = values[0].stream();
  std::atomic<int> computed = 0;

  Work work = cluster[0].world.batch().all_reduce(values[0]).start();
  enqueue(stream, [&] { computed = 1; });
  ASSERT_TRUE(eventually([&] { return computed == 1; }));
  const auto waits = counts().waits;
  work.wait(stream);
  EXPECT_EQ(counts().waits, waits);
  const Buffer copy = upload({0}).on(stream);
  device::convert(values[0], copy);
  EXPECT_FALSE(work.done());

  cluster[1].world.all_reduce(values[1]);
  EXPECT_EQ(download(copy), Floats{3});
}

TEST_F(Overlap, AnOperationFollowsItsBuffersStreamAndAnyStreamCanWaitForIt) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  const std::array values{upload({0}), upload({2})};
  const Buffer later = upload({5}).on(values[0].stream());
  const Buffer copy = upload({0});
  std::promise<void> go;
  enqueue(values[0].stream(), [ready = go.get_future().share()] { ready.wait(); });
  device::convert(later, values[0]);

  Work work = cluster[0].world.batch().all_reduce(values[0]).start();
  cluster[1].world.all_reduce(values[1]);
  work.wait(copy.stream());
  device::convert(values[0].on(copy.stream()), copy);
  go.set_value();
  EXPECT_EQ(download(copy), Floats{7});
}

TEST_F(Overlap, DroppingAHandleMakesTheBuffersStreamWait) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  const std::array values{upload({1}), upload({2})};
  const Buffer copy = upload({0}).on(values[0].stream());
  static_cast<void>(cluster[0].world.batch().all_reduce(values[0]).start());
  device::convert(values[0], copy);
  cluster[1].world.all_reduce(values[1]);
  EXPECT_EQ(download(copy), Floats{3});
}

TEST_F(Overlap, AnEarlyReceiveHoldsUpNeitherComputeNorACollective) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  connect_pair(cluster);
  cluster.run([&](Member& member, Rank rank) {
    const Buffer sum = upload({1});
    const Buffer received = upload({0}, sum.stream());
    Work work = rank == 0 ? member.world.batch().recv(received, 1).start() : Work();
    member.world.batch().all_reduce(sum).start().wait(sum.stream());
    if (rank == 1) member.world.send(sum, 0);
    work.wait(sum.stream());
    member.comm.drain();
    EXPECT_EQ(download(received), Floats{rank == 0 ? 2.0F : 0.0F});
  });
}

TEST_F(Overlap, OnePeerOfABatchDoesNotWaitForAnother) {
  Cluster cluster(Wiring::shared_memory, 3);
  cluster.run([&](Member& member, Rank rank) {
    const Buffer values = upload({static_cast<float>(rank + 1), 0, 0});
    const auto at = [&](std::size_t i) { return values.slice(i, 1); };
    if (rank == 0) member.world.batch().send(at(0), 1).recv(at(1), 2).run();
    if (rank == 1) member.world.recv(at(1), 2);
    if (rank == 1) member.world.recv(at(2), 0);
    if (rank == 2) member.world.send(at(0), 0);
    if (rank == 2) member.world.send(at(0), 1);
    member.comm.drain();
    EXPECT_EQ(download(values), (std::vector<Floats>{{1, 3, 0}, {2, 3, 1}, {3, 0, 0}}.at(rank)));
  });
}

TEST_F(Overlap, AFaultFreesAStreamThatWaitsAndTheNextWaitThrowsIt) {
  Cluster cluster(Wiring::shared_memory, 2);
  expect_working(cluster);
  const Buffer values = upload({1});
  Work work = cluster[0].world.batch().all_reduce(values).start();
  work.wait(values.stream());
  raise_alone(cluster[0]);
  cuda::synchronize(values.stream());
  EXPECT_EQ(fault_of([&] { work.wait(values.stream()); }).evidence, "a test");
}

TEST_F(Overlap, AGatherOfAPublishGoesOnUnderTheNextStepAndIsStillChecked) {
  std::promise<void> has_computed;
  const std::shared_future<void> computed = has_computed.get_future();
  Options options;
  options.inject = "bitflip@rank=1,step=5,state=whole";
  run_ranks(2, options, [&](Job& job) {
    const Buffer own = upload({static_cast<float>(job.rank() + 1)});
    const Buffer whole = upload({0, 0}, own.stream());
    Work gather;
    const auto kept = job.protect("whole", whole, Protection::derived, job.world());
    const auto hook = job.on_publish([&] {
      if (job.step() == 3 && job.rank() == 1) {
        EXPECT_EQ(computed.wait_for(std::chrono::minutes(1)), std::future_status::ready);
      }
      device::zero(whole);
      gather = job.world().batch().all_gather(own, whole).start();
    });
    job.run(6, [&](Step& step) {
      if (step.number() == 4 && job.rank() == 0) {
        enqueue(own.stream(), [&] { has_computed.set_value(); });
      }
      gather.wait(own.stream());
      const Floats seen = download(whole);
      step.on_commit([seen] { EXPECT_EQ(seen, (Floats{1, 2})); });
    });
    EXPECT_EQ(job.generation(), 1);
  });
}

TEST_F(Overlap, TheGathersOfManyTensorsShareALaunch) {
  Cluster cluster(Wiring::shared_memory, 2);
  cluster.run([&](Member& member, Rank rank) {
    const std::vector<Buffer> model = make_model(3, static_cast<float>(rank + 1));
    const std::array<std::size_t, 2> shares{2, 1};
    Batch reductions = member.world.batch();
    Batch gathers = member.world.batch();
    for (const Buffer tensor : model) {
      const Buffer own = tensor.slice(rank == 0 ? 0 : 2, shares.at(rank));
      reductions.reduce_scatter(tensor, own, shares);
      gathers.all_gather(own, tensor, shares);
    }
    reductions.run();
    gathers.run();
    EXPECT_EQ(counts().nccl_launches, 10);  // Each takes 64 tensors.
    for (const Buffer tensor : model) EXPECT_EQ(download(tensor), Floats(3, 3));
  });
}

TEST_F(Overlap, AGroupsTuningReachesItsStreamAndItsCommunicator) {
  Cluster cluster(Wiring::shared_memory, 2);
  cluster.run([&](Member& member, Rank /*rank*/) {
    EXPECT_THROW(member.world.tune({.min_ctas = 9, .max_ctas = 8}), UsageError);
    member.world.tune({.high_priority = true, .max_ctas = 8});
    member.world.batch().all_reduce(upload({1})).start().wait();
    EXPECT_EQ(counts().high_priority_streams, 1);
    EXPECT_EQ(counts().max_ctas, 8);
  });
}

// A recovery.

TEST_F(Overlap, ARecoveryBuildsAllCommunicatorsInOneRound) {
  run_ranks(4, {}, [&](Job& job) {
    job.set_mesh({.tp = 2});
    const auto kept = protect(job, make_model(100, 1));
    const Buffer values = upload({0, 0, 0});
    Counts before;
    job.run(4, [&](Step& step) {
      communicate(job, values);
      if (step.number() == 2) before = counts();
      if (step.number() == 3 && job.generation() == 0 && job.rank() == 1) job.abort("a test");
    });
    EXPECT_EQ(job.generation(), 1);
    EXPECT_EQ(before.communicators, 5);
    EXPECT_EQ(counts().communicators - before.communicators, 5);
    EXPECT_EQ(counts().communicator_rounds - before.communicator_rounds, 1);
  });
}

TEST_F(Overlap, ACheckpointOnRequestRebuildsNoCommunicator) {
  const std::filesystem::path folder = testing::TempDir() + "regroup-" + random_key();
  Options options;
  options.checkpoint_dir = folder;
  options.abort_timeout = std::chrono::minutes(10);
  run_ranks(4, options, [&](Job& job) {
    job.set_mesh({.tp = 2});
    const auto kept = protect(job, make_model(100, 1));
    const Buffer values = upload({0, 0, 0});
    const auto body = [&](Step& step) {
      communicate(job, values);
      if (step.number() != 2 || job.rank() != 0) return;
      EXPECT_TRUE(
          send_command(job.options(), {.verb = protocol::Command::Verb::checkpoint}).granted);
    };
    while (job.generation() == 0 && job.step() < 1000) job.run(job.step() + 4, body);
    job.run(job.step() + 1, body);
    EXPECT_EQ(job.generation(), 1);
    EXPECT_EQ(counts().communicators, 5);
  });
  EXPECT_GT(std::filesystem::remove_all(folder), 1);
}

TEST_F(Overlap, UnderOnePercentOfALargeRepairPassesThroughTheHost) {
  constexpr std::size_t length = 57'000;
  constexpr std::int64_t bytes = tensors * length * sizeof(float);
  run_ranks(2, {}, [&](Job& job) {
    const std::vector<Buffer> model = make_model(length, 3);
    const Buffer values = upload({1});
    const auto kept = protect(job, model);
    Counts before;
    std::uint64_t received = 0;
    const auto hook = job.after_recovery([&](const Recovery& recovery) {
      received = recovery.bytes_received;
      EXPECT_LT(counts().bytes_through_host - before.bytes_through_host, bytes / 100);
      EXPECT_EQ(counts().communicator_rounds - before.communicator_rounds, 1);
    });
    job.run(2, [&](Step& step) {
      if (job.generation() == 0) before = counts();
      job.world().all_reduce(values);
      if (step.number() == 1) return;
      if (job.generation() != 0 || job.rank() != 1) return;
      for (const Buffer tensor : model) device::zero(tensor);
    });
    EXPECT_EQ(job.generation(), 1);
    EXPECT_EQ(received, job.rank() == 1 ? bytes : 0);
    for (const int i : {0, tensors - 1}) EXPECT_EQ(download(model[i]), Floats(length, 3));
  });
}

TEST_F(Overlap, AStreamThatWaitsForAPeersLongPhaseIsNoFailedDevice) {
  Options options;
  options.op_timeout = options.abort_timeout = std::chrono::seconds(2);
  run_ranks(2, options, [&](Job& job) {
    const Buffer values = upload({1});
    job.run(2, [&](Step& step) {
      if (step.number() == 2 && job.rank() == 1) {
        const Registration phase = job.long_phase("a test", std::chrono::minutes(1));
        std::this_thread::sleep_for(options.op_timeout + options.abort_timeout * 5 / 4);
      }
      job.world().all_reduce(values);
      cuda::synchronize(values.stream());
    });
    EXPECT_EQ(job.generation(), 0);
  });
}

// Garbage.

TEST_F(Overlap, ABodyThatThrowsOnGarbageIsRunAgain) {
  std::atomic<int> launched = 0;
  std::atomic<int> thrown = 0;
  run_ranks(3, {}, [&](Job& job) {
    const Buffer count = upload({0});
    job.run(3, [&](Step& step) {
      if (step.number() == 2 && job.generation() == 0 && job.rank() == 0) {
        // The others must be in their kernels first, or they would meet the fault in their calls.
        EXPECT_TRUE(eventually([&] { return launched == 2; }));
        job.abort("a test");
      }
      cuda::copy(Floats{1}, count);
      job.world().all_reduce(count);
      if (step.number() == 2) ++launched;
      if (download(count) == Floats{3}) return;
      ++thrown;
      throw std::length_error("cannot make a tensor of that size");
    });
    EXPECT_EQ(job.world_size(), 3);
    EXPECT_EQ(job.step(), 3);
  });
  EXPECT_EQ(thrown, 2);
}

TEST_F(Overlap, ABodysOwnExceptionStillReachesItsCaller) {
  Options options;
  options.heartbeat_timeout = std::chrono::seconds(3);
  const auto program = [&](Job& job) {
    const Buffer values = upload({1});
    job.run(1, [&](Step& /*step*/) {
      job.world().all_reduce(values);
      if (job.rank() == 0) throw std::length_error("a bug");
    });
  };
  EXPECT_THROW(run_ranks(2, options, program), std::length_error);
}

}  // namespace
}  // namespace regroup::test
