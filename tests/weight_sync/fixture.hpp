#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <list>
#include <mutex>

#include "regroup/weight_sync.hpp"
#include "tests/support/ports.hpp"
#include "tests/support/thread_job.hpp"

namespace regroup {

using namespace std::chrono_literals;
using Floats = std::vector<float>;

class Layouts : public testing::Test {
 protected:
  /// Publishes each rank's weights as version 7, and meanwhile runs `receive` once.
  void publish(int ranks, const MeshShape& shape,
               const std::function<std::vector<Weight>(Coordinates)>& weights_at,
               const std::function<void()>& receive) {
    test::run_ranks(ranks, {}, [&](Job& job) {
      job.set_mesh(shape);
      WeightSender sender(job, weights_at(job.mesh().coordinates(job.rank())), options_);
      sender.publish(7);
      if (job.rank() == 0) receive();
      job.world().barrier();
    });
  }

  void receive(const std::vector<Weight>& weights) {
    WeightReceiver receiver(weights, options_);
    EXPECT_TRUE(receiver.update(50s));
    EXPECT_EQ(receiver.version(), 7);
  }

  /// Memory that lasts as long as the test. Any thread.
  Floats& keep(Floats values) {
    const std::lock_guard lock(mutex_);
    return kept_.emplace_back(std::move(values));
  }

  Weight scalar(const std::string& name, float value = 0, int chunk = 0) {
    return {.name = name, .data = keep({value}), .chunk = chunk};
  }

  static float value_of(const Weight& weight) { return *static_cast<float*>(weight.data.data()); }

  SyncOptions options_{.address = fmt::format("127.0.0.1:{}", reserve_port()),
                       .key = "the key of this test"};
  std::mutex mutex_;
  std::list<Floats> kept_;
};

}  // namespace regroup
