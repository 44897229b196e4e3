#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <filesystem>
#include <functional>
#include <thread>

#include "recovery/control/service.hpp"
#include "regroup/regroup.h"

#define EXPECT_OK(call) EXPECT_EQ(call, REGROUP_OK) << regroup_last_error()

namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Ints = std::vector<std::int32_t>;

constexpr regroup_type int32 = REGROUP_INT32;

/// Two ranks, as threads.
void run_pair(const std::function<void(regroup_job*, regroup_group* world, int rank)>& program) {
  const regroup::Service service({"127.0.0.1"}, "the key of this test");
  const std::string coordinator = "REGROUP_COORDINATOR=" + to_string(service.address());
  const auto member = [&](int rank) {
    const std::array<const char*, 5> settings{coordinator.c_str(),
                                              "REGROUP_JOB_KEY=the key of this test",
                                              "WORLD_SIZE=2", rank == 0 ? "RANK=0" : "RANK=1"};
    regroup_job* job = nullptr;
    regroup_group* world = nullptr;
    ASSERT_EQ(regroup_join(settings.data(), &job), REGROUP_OK) << regroup_last_error();
    EXPECT_OK(regroup_mesh_group(job, "world", &world));
    program(job, world, rank);
    regroup_leave(job, REGROUP_OK);
  };
  const std::jthread other(member, 1);
  member(0);
}

/// Passes a lambda where C takes a function and a pointer.
template <class Lambda, class... Args>
regroup_status call(Args... args, void* lambda) {
  return (*static_cast<Lambda*>(lambda))(args...);
}

TEST(CApi, MarksLongPhasesAndLogs) {
  run_pair([](regroup_job* job, regroup_group*, int) {
    EXPECT_OK(regroup_long_phase_begin(job, "evaluation", 60));
    EXPECT_EQ(regroup_long_phase_begin(job, "inner", NAN), REGROUP_USAGE_ERROR);
    EXPECT_EQ(regroup_long_phase_begin(job, nullptr, 1), REGROUP_USAGE_ERROR);
    EXPECT_OK(regroup_long_phase_end(job));
    EXPECT_EQ(regroup_long_phase_end(job), REGROUP_USAGE_ERROR);
    EXPECT_OK(regroup_log_scalar(job, "loss", 2.5));
    EXPECT_EQ(regroup_log_scalar(job, "", 2.5), REGROUP_USAGE_ERROR);
  });
}

TEST(CApi, SendsTheLogToASink) {
  std::string logged;
  const auto sink = [](regroup_log_level level, const char* line, void* user) {
    if (level == REGROUP_LOG_ERROR) *static_cast<std::string*>(user) += line;
  };
  const auto log_an_error = [] { regroup::guarded_main([] { throw regroup::UsageError("no"); }); };
  regroup_set_log_sink(sink, &logged);
  log_an_error();
  regroup_set_log_sink(nullptr, nullptr);
  log_an_error();
  EXPECT_EQ(logged, "no");
}

TEST(CApi, RunsEveryOperation) {
  run_pair([](regroup_job*, regroup_group* world, int rank) {
    const Ints in{10 * rank + 1, 10 * rank + 2};
    const auto result = [&](std::size_t count,
                            const std::function<regroup_status(void*)>& operation) {
      Ints out(count);
      EXPECT_OK(operation(out.data()));
      return out;
    };
    const auto by_rank = [&](const Ints& first, const Ints& second) {
      return rank == 0 ? first : second;
    };
    void* const host = REGROUP_HOST;
    const void* from = in.data();
    const std::array<std::size_t, 2> uneven{0, 2};
    const std::array<std::size_t, 2> arriving{uneven[rank], uneven[rank]};

    EXPECT_OK(regroup_barrier(world));
    EXPECT_EQ(result(2,
                     [&](void* to) {
                       return regroup_all_reduce(from, to, 2, int32, REGROUP_SUM, world, host);
                     }),
              (Ints{12, 14}));
    EXPECT_EQ(result(2,
                     [&](void* to) {
                       return regroup_reduce(from, to, 2, int32, REGROUP_MAX, 0, world, host);
                     }),
              by_rank({11, 12}, {0, 0}));
    EXPECT_EQ(
        result(4, [&](void* to) { return regroup_all_gather(from, to, 2, int32, world, host); }),
        (Ints{1, 2, 11, 12}));
    EXPECT_EQ(result(1,
                     [&](void* to) {
                       return regroup_reduce_scatter(from, to, 1, int32, REGROUP_PROD, world, host);
                     }),
              by_rank({11}, {24}));
    EXPECT_EQ(
        result(2, [&](void* to) { return regroup_gather(from, to, 1, int32, 1, world, host); }),
        by_rank({0, 0}, {1, 11}));
    EXPECT_EQ(
        result(1, [&](void* to) { return regroup_scatter(from, to, 1, int32, 1, world, host); }),
        by_rank({11}, {12}));
    EXPECT_EQ(
        result(2, [&](void* to) { return regroup_all_to_all(from, to, 1, int32, world, host); }),
        by_rank({1, 11}, {2, 12}));
    EXPECT_EQ(result(2,
                     [&](void* to) {
                       return regroup_all_gather_v(from, to, uneven.data(), int32, world, host);
                     }),
              (Ints{11, 12}));
    EXPECT_EQ(result(2,
                     [&](void* to) {
                       return regroup_reduce_scatter_v(from, to, uneven.data(), int32, REGROUP_MIN,
                                                       world, host);
                     }),
              by_rank({0, 0}, {1, 2}));
    EXPECT_EQ(result(4,
                     [&](void* to) {
                       return regroup_all_to_all_v(from, uneven.data(), to, arriving.data(), int32,
                                                   world, host);
                     }),
              by_rank({0, 0, 0, 0}, {1, 2, 11, 12}));

    Ints shared = in;
    Ints swapped(2);
    regroup_work* work = nullptr;
    EXPECT_OK(regroup_batch_begin(world));
    EXPECT_OK(regroup_recv(swapped.data(), 2, int32, 1 - rank, world, host));
    EXPECT_OK(regroup_send(from, 2, int32, 1 - rank, world, host));
    EXPECT_OK(regroup_broadcast(shared.data(), 2, int32, 1, world, host));
    EXPECT_OK(regroup_batch_end(world, &work));
    EXPECT_OK(regroup_wait(work));
    EXPECT_EQ(swapped, by_rank({11, 12}, {1, 2}));
    EXPECT_THAT(shared, ElementsAre(11, 12));
  });
}

TEST(CApi, AFaultIsAStatusAndRecoverClearsIt) {
  run_pair([](regroup_job* job, regroup_group* world, int rank) {
    if (rank == 1) {
      EXPECT_OK(regroup_abort(job, "a bad batch"));
    }
    EXPECT_EQ(regroup_barrier(world), REGROUP_ABORTED);
    EXPECT_STREQ(regroup_last_fault()->cause, "application");
    EXPECT_STREQ(regroup_last_fault()->evidence, "a bad batch");
    EXPECT_EQ(regroup_last_fault()->rank, 1);
    EXPECT_OK(regroup_recover(job));
    EXPECT_EQ(regroup_generation(job), 1);
    EXPECT_OK(regroup_barrier(world));
  });
}

TEST(CApi, AnAbortedStepIsRedoneAndUpdatesShardsOnce) {
  run_pair([](regroup_job* job, regroup_group* world, int rank) {
    const regroup_kernel add_index = [](std::size_t offset, std::size_t count, void* const* values,
                                        void*) {
      for (std::size_t i = 0; i < count; ++i)
        static_cast<int*>(values[0])[i] += static_cast<int>(offset + i);
    };
    regroup_sharded* state = nullptr;
    EXPECT_OK(
        regroup_shard(job, "state", 4, int32, add_index, nullptr, world, REGROUP_HOST, &state));
    std::int64_t recovered_at = -1;
    const auto after = [](const regroup_recovery* done, void* user) {
      *static_cast<std::int64_t*>(user) = done->step;
    };
    EXPECT_OK(regroup_on_recovery(job, nullptr, after, &recovered_at));

    auto update = [&] { return regroup_update_shards(&state, 1, add_index, nullptr); };
    auto body = [&](regroup_step* step) {
      if (rank == 0 && regroup_step_number(step) == 2 && regroup_generation(job) == 0)
        regroup_abort(job, "once");
      const regroup_status status = regroup_barrier(world);
      return status != REGROUP_OK ? status
                                  : regroup_on_update(step, call<decltype(update)>, &update);
    };
    EXPECT_OK(regroup_run(job, 3, call<decltype(body), regroup_step*>, &body));
    EXPECT_EQ(recovered_at, 1);

    const regroup_shard_info* shard = nullptr;
    ASSERT_EQ(regroup_get_shard(state, 1, &shard), REGROUP_OK);
    const auto* values = static_cast<const int*>(shard->values);
    EXPECT_THAT(Ints(values, values + shard->count), ElementsAre(8, 12));
    EXPECT_THAT(Ints(shard->holders, shard->holders + shard->holder_count), ElementsAre(1, 0));
  });
}

TEST(CApi, WhatFollowsTheCommitPointRunsOnce) {
  run_pair([](regroup_job* job, regroup_group* world, int rank) {
    Ints updates;
    auto body = [&](regroup_step* step) {
      if (rank == 0 && regroup_step_number(step) == 2 && regroup_generation(job) == 0)
        regroup_abort(job, "once");
      if (const regroup_status status = regroup_step_commit(step); status != REGROUP_OK)
        return status;
      updates.push_back(static_cast<int>(regroup_step_number(step)));
      EXPECT_EQ(regroup_barrier(world), REGROUP_USAGE_ERROR);
      return REGROUP_OK;
    };
    EXPECT_OK(regroup_run(job, 3, call<decltype(body), regroup_step*>, &body));
    EXPECT_THAT(updates, ElementsAre(1, 2, 3));
    EXPECT_EQ(regroup_generation(job), 1U);
  });
}

TEST(CApi, ABodyThatFailsLeavesItsLastStepSaved) {
  const std::string folder = testing::TempDir() + "regroup-c-api-" + std::to_string(::getpid());
  const std::string saving = "REGROUP_CHECKPOINT_DIR=" + folder;
  Ints begun;
  for (const std::int32_t bad_step : {4, 0}) {
    const std::array<const char*, 2> settings{saving.c_str()};
    regroup_job* job = nullptr;
    regroup_group* world = nullptr;
    std::int32_t sum = 0;
    ASSERT_EQ(regroup_join(settings.data(), &job), REGROUP_OK) << regroup_last_error();
    EXPECT_OK(regroup_mesh_group(job, "world", &world));
    EXPECT_OK(regroup_protect(job, "sum", &sum, 1, int32, REGROUP_REWOUND, world, REGROUP_HOST));
    auto body = [&](regroup_step* step) {
      sum += begun.emplace_back(regroup_step_number(step));
      return begun.back() == bad_step ? REGROUP_FAILED : REGROUP_OK;
    };
    regroup_leave(job, regroup_run(job, 5, call<decltype(body), regroup_step*>, &body));
    EXPECT_EQ(sum, bad_step == 0 ? 15 : 6);
  }
  EXPECT_THAT(begun, ElementsAre(1, 2, 3, 4, 4, 5));
  std::filesystem::remove_all(folder);
}

TEST(CApi, ASectionSaysThatItRan) {
  run_pair([](regroup_job* job, regroup_group*, int) {
    int ran = 0;
    EXPECT_OK(regroup_once(
        job, [](void*) { return REGROUP_OK; }, nullptr, &ran));
    EXPECT_EQ(ran, 1);
  });
}

TEST(CApi, SettingsCountInAnyOrder) {
  regroup_job* job = nullptr;
  const std::array<const char*, 4> settings{"MASTER_PORT=none", "RANK=0", "WORLD_SIZE=1"};
  EXPECT_EQ(regroup_join(settings.data(), &job), REGROUP_USAGE_ERROR);
  EXPECT_THAT(regroup_last_error(), HasSubstr("MASTER_PORT"));
}

TEST(CApi, MistakesAreNamed) {
  regroup_job* job = nullptr;
  const std::array<const char*, 2> mistyped{"REGROUP_REPLICA=3"};
  EXPECT_EQ(regroup_join(mistyped.data(), &job), REGROUP_USAGE_ERROR);
  EXPECT_THAT(regroup_last_error(), HasSubstr("REGROUP_REPLICA"));
  EXPECT_EQ(regroup_exit_status(REGROUP_USAGE_ERROR), 2);
  EXPECT_EQ(regroup_barrier(nullptr), REGROUP_USAGE_ERROR);
  EXPECT_STREQ(regroup_last_error(), "the group is null");

  ASSERT_EQ(regroup_join(nullptr, &job), REGROUP_OK);
  EXPECT_EQ(regroup_set_mesh(job, 2, 1, 1, 1, nullptr), REGROUP_USAGE_ERROR);
  EXPECT_EQ(regroup_once(
                job, [](void*) { return REGROUP_FAILED; }, nullptr, nullptr),
            REGROUP_FAILED);
  regroup_leave(job, REGROUP_FAILED);
}

}  // namespace
