// Names, layouts and misuse, with the trainer's ranks as threads.

#include <atomic>
#include <cstring>
#include <numeric>

#include "adapters/weight_sync/names.hpp"
#include "adapters/weight_sync/wire.hpp"
#include "sync/model.hpp"
#include "tests/weight_sync/fixture.hpp"

namespace regroup {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

template <class Call>
std::string usage_error(const Call& call) {
  try {
    call();
  } catch (const UsageError& error) {
    return error.what();
  }
  return "nothing was thrown";
}

struct Trainer {
  int tp, pp, dp;
};

class Resharding : public Layouts, public testing::WithParamInterface<Trainer> {};

// Nothing divides evenly: the sections are 52, 13 and 104 long, and there are 5 layers.
TEST_P(Resharding, ReachesEveryTpAndPp) {
  const Trainer trainer = GetParam();
  std::list<example::Model> models;
  const auto weights_at = [&](Coordinates at) {
    const std::lock_guard lock(mutex_);
    models.emplace_back(
        example::Model::Partition{"module.module.", at.tp, trainer.tp, at.pp, trainer.pp, 52, 5});
    models.back().become(7);
    return models.back().weights();
  };
  publish(
      trainer.tp * trainer.pp * trainer.dp, {.tp = trainer.tp, .pp = trainer.pp}, weights_at, [&] {
        for (const auto& [tp, pp] : {std::pair{1, 1}, {2, 3}, {3, 2}, {4, 1}, {1, 5}, {14, 1}}) {
          for (int rank = 0; rank < tp * pp; ++rank) {
            example::Model model({"model.", rank % tp, tp, rank / tp, pp, 52, 5});
            SyncOptions options = options_;
            options.first_layer = model.first_layer();
            EXPECT_TRUE(WeightReceiver(model.weights(), options).update(50s));
            EXPECT_TRUE(model.is(7)) << "rank " << rank << " of tp=" << tp << ", pp=" << pp;
          }
        }
      });
}

INSTANTIATE_TEST_SUITE_P(, Resharding,
                         testing::Values(Trainer{1, 1, 1}, Trainer{2, 2, 1}, Trainer{3, 1, 3},
                                         Trainer{2, 3, 1}, Trainer{5, 1, 1}),
                         [](const auto& test) {
                           return fmt::format("tp{}_pp{}_dp{}", test.param.tp, test.param.pp,
                                              test.param.dp);
                         });

TEST_F(Layouts, AnyAxisBecomesAnyOtherWithRangesInAnyOrder) {
  // Large enough for several strips and buckets, also within one row.
  for (const std::vector<std::int64_t>& shape :
       {std::vector<std::int64_t>{5, 30, 1700}, {2, 3, 70000}}) {
    const auto part = [&](int axis, const std::vector<IndexRange>& ranges, bool filled) {
      Floats values;
      const std::int64_t inner =
          std::reduce(shape.begin() + axis + 1, shape.end(), 1L, std::multiplies());
      const std::int64_t outer =
          std::reduce(shape.begin(), shape.begin() + axis, 1L, std::multiplies());
      for (std::int64_t row = 0; row < outer; ++row) {
        for (const auto& [begin, end] : ranges) {
          values.resize(values.size() + (end - begin) * inner);
          if (!filled) continue;
          std::iota(values.end() - (end - begin) * inner, values.end(),
                    static_cast<float>(1 + (row * shape[axis] + begin) * inner));
        }
      }
      return Weight{"", keep(std::move(values)), shape, axis, ranges};
    };
    const auto weights_at = [&](Coordinates at) {
      std::vector<Weight> weights;
      for (int axis = 0; axis < 3; ++axis) {
        weights.push_back(part(axis, split_evenly({1, shape[axis] - 1}, at.tp, 2), true));
        weights.back().name = fmt::format("split{}", axis);
      }
      return weights;
    };
    publish(2, {.tp = 2}, weights_at, [&] {
      for (int axis = 0; axis < 3; ++axis) {
        const std::int64_t size = shape[axis];
        const std::vector<IndexRange> ranges{{size / 2, size}, {0, 1}, {size / 3, size / 2 + 1}};
        std::vector<Weight> weights;
        for (int theirs = 0; theirs < 3; ++theirs) {
          weights.push_back(part(axis, ranges, false));
          weights.back().name = fmt::format("split{}", theirs);
        }
        receive(weights);
        const Buffer right = part(axis, ranges, true).data;
        for (const Weight& weight : weights) {
          EXPECT_EQ(std::memcmp(weight.data.data(), right.data(), right.bytes()), 0)
              << weight.name << " to axis " << axis;
        }
      }
    });
  }
}

TEST_F(Layouts, ANarrowerReceiverGetsOnlyItsOwnColumns) {
  std::uint64_t received = 0;
  options_.progress = [&](std::uint64_t, std::uint64_t total) { received = total; };
  const Weight whole{"w", keep(Floats(64UL * 4096)), {64, 4096}, 1};
  publish(
      1, {}, [&](Coordinates) { return std::vector{whole}; },
      [&] {
        receive({{"w", keep(Floats(64UL * 512)), {64, 4096}, 1, split_evenly({4096}, 3, 8)}});
      });
  EXPECT_EQ(received, sizeof(float) * 64 * 512);
}

TEST(Buckets, AreDealtEvenlyOverAllCopies) {
  const sync::TensorCatalog catalog{
      .tensors = {{"w", DataType::float32, {1536, 1024}, 0, {{{0, 1536}}}}},
      .replica_sets = {{0, 1, 2, 3, 4, 5}},
      .copies = 2};
  std::vector<int> first(6);
  for (const sync::Bucket& bucket : sync::buckets_of(catalog, 0, catalog.tensors[0].shards[0])) {
    ++first[bucket.holders.at(0)];
    EXPECT_EQ(bucket.holders.at(1), (bucket.holders[0] + 3) % 6);
  }
  EXPECT_THAT(first, testing::Each(4));
}

TEST_F(Layouts, LayersAreNumberedThroughVirtualStagesUnlessTheyAlreadyAre) {
  const auto weights_at = [&](Coordinates at) {
    std::vector<Weight> weights{scalar(fmt::format("vision.blocks.{}.w", 3 * at.pp), 50.F + at.pp)};
    for (int chunk = 0; chunk < 2; ++chunk) {
      for (int layer = 0; layer < 2; ++layer) {
        weights.push_back(scalar(fmt::format("decoder.layers.{}.mlp.0.w", layer),
                                 static_cast<float>(4 * chunk + 2 * at.pp + layer), chunk));
      }
    }
    return weights;
  };
  publish(2, {.pp = 2, .virtual_stages = 2}, weights_at, [&] {
    std::vector<Weight> weights;
    weights.reserve(9);
    for (int i = 0; i < 8; ++i)
      weights.push_back(scalar(fmt::format("decoder.layers.{}.mlp.0.w", i)));
    weights.push_back(scalar("vision.blocks.3.w"));
    receive(weights);
    for (int layer = 0; layer < 8; ++layer) EXPECT_EQ(value_of(weights[layer]), layer);
    EXPECT_EQ(value_of(weights[8]), 51);
  });
}

TEST_F(Layouts, PrefixesAreAddedOrStrippedAndAnEqualNameWins) {
  const std::vector<Weight> theirs{
      scalar("module.a", 1), scalar("b", 2), scalar("module.model.c", 3),
      scalar("module.d", 4), scalar("d", 5), scalar("actor.\xff\xc3\n", 6)};
  const std::vector<Weight> ours{scalar("a"),        scalar("model.b"), scalar("model.c"),
                                 scalar("module.d"), scalar("d"),       scalar("\xff\xc3\n")};
  options_.prefixes.emplace_back("actor.");
  publish(
      1, {}, [&](Coordinates) { return std::vector(theirs); }, [&] { receive(ours); });
  for (std::size_t i = 0; i < ours.size(); ++i) EXPECT_EQ(value_of(ours[i]), i + 1);
}

TEST(Names, OnlyALayersOwnNumberIsShifted) {
  EXPECT_EQ(sync::shift_layer("transformer.h.9.experts.2.w", 3), "transformer.h.12.experts.2.w");
  EXPECT_EQ(sync::shift_layer("layers.0", 3), "layers.3");
  for (const char* name : {"head.0.w", "players.0.w", "layers.0a.w", "layers.-1.w", "layers.", "..",
                           "layers.99999999999999999999.w"}) {
    EXPECT_EQ(sync::shift_layer(name, 3), name);
  }
}

TEST_F(Layouts, EveryMismatchIsListedBeforeAnythingIsSent) {
  const std::vector<Weight> theirs{scalar("good", 1),
                                   scalar("module.twin"),
                                   scalar("model.twin"),
                                   scalar("actor.head"),
                                   scalar("one"),
                                   scalar("typed"),
                                   {"wide", keep(Floats(6)), {2, 3}}};
  std::array<BFloat16, 1> half{};
  const std::vector<Weight> ours{
      scalar("good"), scalar("absent"),    scalar("twin"),  scalar("head"),
      scalar("one"),  scalar("model.one"), {"typed", half}, {"wide", keep(Floats(6)), {3, 2}}};
  options_.progress = [](std::uint64_t, std::uint64_t) { ADD_FAILURE() << "something was sent"; };
  publish(
      1, {}, [&](Coordinates) { return std::vector(theirs); },
      [&] {
        WeightReceiver receiver(ours, options_);
        const std::string message = usage_error([&] { receiver.update(50s); });
        EXPECT_EQ(message, R"(this rank's weights do not match the trainer's (6 problems):
  missing: absent: the trainer has no such weight
  ambiguous: twin: the trainer has model.twin and module.twin
  missing: head: the trainer has no such weight; its actor.head differs by a prefix that is not listed
  ambiguous: model.one: one also matches the trainer's one
  misshapen: typed: the whole is bfloat16[] here, but the trainer's typed is float32[]
  misshapen: wide: the whole is float32[3, 2] here, but the trainer's wide is float32[2, 3])");
        EXPECT_EQ(usage_error([&] { receiver.fetch(0s); }), message);
        EXPECT_EQ(receiver.version(), std::nullopt);
      });
  EXPECT_EQ(value_of(ours[0]), 0);
}

TEST_F(Layouts, EveryRankOfTheTrainerReportsEveryConflict) {
  test::run_ranks(4, {}, [&](Job& job) {
    job.set_mesh({.ep = 2, .pp = 2});
    const Coordinates at = job.mesh().coordinates(job.rank());
    std::vector<Weight> weights{scalar("on_both_stages")};
    if (at.pp == 0) {
      weights.push_back(scalar("mlp.experts.0.w"));
      weights.push_back(scalar("mlp.shared_experts.w"));
      weights.push_back({"gap", keep(Floats(2)), {5}, 0, {{3L * at.ep, 3L * at.ep + 2}}});
      weights.push_back({"overlap", keep(Floats(2)), {3}, 0, {{at.ep, at.ep + 2}}});
      weights.push_back({"unequal", keep(Floats(1 + at.ep)), {1 + at.ep}});
      weights.insert(weights.end(), 2, scalar("twice"));
    }
    WeightSender sender(job, weights, options_);
    EXPECT_THAT(usage_error([&] { sender.publish(1); }),
                AllOf(HasSubstr("(6 problems)"), HasSubstr("ambiguous: on_both_stages"),
                      HasSubstr("ambiguous: mlp.experts.0.w"), HasSubstr("gap: no rank has 2:3"),
                      HasSubstr("ambiguous: overlap"), HasSubstr("misshapen: unequal"),
                      HasSubstr("twice: rank 0 has it twice")));
    EXPECT_THAT(usage_error([&] { sender.publish(job.rank()); }), HasSubstr("rank 1 version 1"));
  });
}

TEST_F(Layouts, APartWithNoRangesIsRefused) {
  options_.copies = 1;
  for (const int tp : {1, 2}) {
    test::run_ranks(4, {}, [&](Job& job) {
      job.set_mesh({.tp = tp});
      const auto own = static_cast<float>(job.rank() % 2);
      Floats sparse(10'000);
      Floats zeros(10'000);
      sparse[0] = own;
      WeightSender sender(job,
                          {{"sparse", sparse, {10'000}},
                           {"zeros", zeros, {10'000}},
                           {"statistics", keep({own}), {1}, 0, {{0, 1}}}},
                          options_);
      const auto refusal = [&] { return usage_error([&] { sender.publish(1); }); };
      EXPECT_THAT(refusal(),
                  AllOf(HasSubstr("(1 problem)"), HasSubstr("sparse: it has no ranges")));
      sparse[0] = 0;
      sender.publish(1);
      std::ranges::fill(zeros, own);
      EXPECT_THAT(refusal(), AllOf(HasSubstr("(1 problem)"), HasSubstr("zeros: it has no ranges")));
    });
  }
}

TEST_F(Layouts, BadWeightsAndOptionsAreRefusedAtOnce) {
  Floats four(4);
  const std::vector<Weight> weights{{"", four, {4}},
                                    {"short", four, {5}},
                                    {"negative", four, {-2, -2}},
                                    {"huge", four, {1L << 32, 1L << 32}},
                                    {"deep", four, {1, 1, 1, 1, 1, 1, 1, 1, 4}},
                                    {"axis", four, {4}, 1},
                                    {"range", four, {4}, 0, {{1, 5}}},
                                    {"null", Buffer(nullptr, 4, DataType::int8), {4}},
                                    {"fine", four, {4}}};
  EXPECT_THAT(
      usage_error([&] { WeightReceiver(weights, options_); }),
      AllOf(HasSubstr("(8 problems)"), Not(HasSubstr("fine")),
            HasSubstr("short: its part of float32[5] has 5 elements, but its buffer has 4")));

  const auto refusal = [](const SyncOptions& options) {
    return usage_error([&] { WeightReceiver({}, options); });
  };
  EXPECT_THAT(refusal({.address = "0.0.0.0:1", .key = ""}), HasSubstr("REGROUP_JOB_KEY"));
  EXPECT_THAT(refusal({.address = options_.address + ","}), HasSubstr("HOST:PORT"));
  EXPECT_THAT(refusal({.address = options_.address, .timeout = 0s}), HasSubstr("timeout"));
  EXPECT_THAT(refusal({.address = options_.address, .copies = 0}), HasSubstr("copies"));
  EXPECT_THAT(refusal({.address = options_.address, .prefixes = {""}}), HasSubstr("prefixes"));
  EXPECT_THAT(usage_error([] { split_evenly({4}, 2, 2); }), HasSubstr("no rank 2"));
}

TEST_F(Layouts, AnotherKeyGetsNothingButAnError) {
  publish(
      1, {}, [&](Coordinates) { return std::vector{scalar("w", 1)}; },
      [&] {
        WeightReceiver receiver({scalar("w")},
                                {.address = options_.address, .key = "the key of another job"});
        EXPECT_THAT(usage_error([&] { receiver.update(50s); }), HasSubstr("has another key"));
      });
}

TEST_F(Layouts, ATakenAddressIsAnError) {
  EventLoop other_listener;
  other_listener.listen(parse_address(options_.address), [](const auto&) {});
  options_.timeout = 100ms;
  EXPECT_THAT(usage_error([&] {
                publish(
                    2, {}, [](Coordinates) { return std::vector<Weight>(); }, [] {});
              }),
              HasSubstr("no training rank can listen at " + options_.address));
}

TEST_F(Layouts, TheLastPublicationCountsWhateverItsNumber) {
  test::run_ranks(1, {}, [&](Job& job) {
    Floats theirs{0};
    Floats ours{0};
    Floats moved{0};
    WeightReceiver receiver({{"w", ours}}, options_);
    EXPECT_FALSE(receiver.update(10ms));
    WeightSender sender(job, {{"w", theirs}}, options_);
    // A roll-back gives a lower number, and then an old number with new contents.
    for (const int version : {9, 4, 4}) {
      ++theirs[0];
      sender.publish(version);
      EXPECT_EQ(sender.await_receivers(1, 1ms), 0);
      EXPECT_TRUE(receiver.update(Duration::max()));
      EXPECT_EQ(receiver.version(), version);
      EXPECT_EQ(ours, theirs);
      EXPECT_EQ(sender.await_receivers(1, 50s), 1);
    }
    sender.publish(4);
    EXPECT_FALSE(receiver.update(50ms));

    EXPECT_THAT(usage_error([&] {
                  receiver.rebind(std::array{Buffer(keep({1, 2}))});
                }),
                HasSubstr("w: it had 1 float32, and now has 2"));
    receiver.rebind(std::array{Buffer(moved)});
    sender.rebind(std::array{Buffer(keep({42}))});
    sender.publish(5);
    EXPECT_TRUE(receiver.update(50s));
    EXPECT_EQ(moved[0], 42);
    EXPECT_EQ(ours[0], 3);
  });
}

TEST_F(Layouts, AReplicaSwitchesAsOne) {
  EventLoop silent_listener;
  const SyncOptions nowhere{
      .address = to_string(silent_listener.listen({"127.0.0.1"}, [](const auto&) {}))};
  test::run_ranks(2, {}, [&](Job& job) {
    const Group replica = job.world();
    Floats theirs{1};
    Floats ours{0};
    WeightSender sender(job, {{"w", theirs}}, options_);
    WeightReceiver receiver({{"w", ours}}, options_);

    // One rank has fetched a version that the other never sees.
    sender.publish(1);
    if (job.rank() == 0) {
      EXPECT_EQ(receiver.fetch(50s), 1);
    }
    theirs[0] = 2;
    sender.publish(2);
    replica.barrier();
    while (job.rank() == 1 && receiver.fetch(50s) != 2) continue;
    EXPECT_TRUE(receiver.update(50s, replica));
    EXPECT_EQ(ours[0], 2);
    EXPECT_FALSE(receiver.update(0s, replica));

    // A replacement joins the other on its version.
    if (job.rank() == 1) receiver = WeightReceiver({{"w", ours = {0}}}, options_);
    EXPECT_TRUE(receiver.update(50s, replica));
    EXPECT_EQ(receiver.version(), 2);
    EXPECT_EQ(ours[0], 2);

    // One rank cannot find the trainer, so the other stays behind too.
    theirs[0] = 3;
    sender.publish(3);
    if (job.rank() == 0) {
      EXPECT_EQ(receiver.fetch(50s), 3);
    }
    if (job.rank() == 1) receiver = WeightReceiver({{"w", ours}}, nowhere);
    EXPECT_FALSE(receiver.update(100ms, replica));
    EXPECT_EQ(ours[0], 2);

    if (job.rank() == 1) receiver = WeightReceiver({{"typo", ours}}, options_);
    EXPECT_THAT(usage_error([&] { receiver.update(50s, replica); }),
                HasSubstr(job.rank() == 0 ? "another rank" : "missing: typo"));
    EXPECT_EQ(ours[0], 2);
    replica.barrier();
  });
}

}  // namespace
}  // namespace regroup
