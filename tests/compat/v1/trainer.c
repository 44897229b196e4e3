/* Frozen: every later release must compile and pass this file as it is. It has the state of
 * trainer.py, and resumes from the same checkpoint. */

#include <regroup/regroup.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MICROBATCHES = 6, STEPS = 20, MOST_RANKS = 8 };

#define TRY(call)                              \
  do {                                         \
    const regroup_status failure = (call);     \
    if (failure != REGROUP_OK) return failure; \
  } while (0)

#define EXPECT(holds) expect(holds, #holds)

typedef struct {
  regroup_job* job;
  regroup_group* dp;
  regroup_sharded* sharded;
  int64_t seeds, cursor, turns, doubled, sum, committed;
} Trainer;

static void expect(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "wrong: %s\n", what);
  abort();
}

static regroup_status check_operations(void* user) {
  regroup_group* group = user;
  const regroup_type type = REGROUP_INT32;
  void* const host = REGROUP_HOST;
  const int rank = regroup_group_rank(group), size = regroup_group_size(group);
  const size_t ones[MOST_RANKS] = {1, 1, 1, 1, 1, 1, 1, 1};
  int one = 0, all[MOST_RANKS], other[MOST_RANKS];
  regroup_work* work = NULL;
  EXPECT(size <= MOST_RANKS);

  TRY(regroup_barrier(group));
  TRY(regroup_reduce(&rank, &one, 1, type, REGROUP_MAX, 0, group, host));
  TRY(regroup_broadcast(&one, 1, type, 0, group, host));
  EXPECT(one == size - 1);
  TRY(regroup_all_gather(&rank, all, 1, type, group, host));
  TRY(regroup_reduce_scatter(all, &one, 1, type, REGROUP_SUM, group, host));
  EXPECT(one == size * rank);
  TRY(regroup_all_gather_v(&rank, all, ones, type, group, host));
  TRY(regroup_reduce_scatter_v(all, &one, ones, type, REGROUP_AVG, group, host));
  EXPECT(one == rank);
  TRY(regroup_all_to_all(all, other, 1, type, group, host));
  TRY(regroup_all_to_all_v(other, ones, all, ones, type, group, host));
  EXPECT(other[0] == rank && all[size - 1] == size - 1);
  TRY(regroup_gather(&size, all, 1, type, 0, group, host));
  TRY(regroup_scatter(all, &one, 1, type, 0, group, host));
  EXPECT(one == size);
  TRY(regroup_batch_begin(group));
  TRY(regroup_send(&rank, 1, type, (rank + 1) % size, group, host));
  TRY(regroup_recv(&one, 1, type, (rank + size - 1) % size, group, host));
  TRY(regroup_batch_end(group, &work));
  TRY(regroup_wait(work));
  EXPECT((one + 1) % size == rank);
  EXPECT(regroup_broadcast(&one, 1, type, size, group, host) == REGROUP_USAGE_ERROR);
  EXPECT(regroup_exit_status(REGROUP_USAGE_ERROR) == 2 && *regroup_last_error() != 0);
  return REGROUP_OK;
}

static void add_index(size_t offset, size_t count, void* const* values, void* user) {
  (void)user;
  for (size_t i = 0; i < count; ++i) ((int64_t*)values[0])[i] += (int64_t)(offset + i);
}

static regroup_status update(void* user) {
  Trainer* trainer = user;
  trainer->seeds += trainer->sum;
  return regroup_update_shards(&trainer->sharded, 1, add_index, NULL);
}

static regroup_status commit(void* user) {
  Trainer* trainer = user;
  trainer->committed = trainer->cursor;
  return regroup_log_scalar(trainer->job, "sum", (double)trainer->sum);
}

static regroup_status publish(void* user) {
  Trainer* trainer = user;
  trainer->doubled = 2 * trainer->seeds;
  return REGROUP_OK;
}

static void recovered(const regroup_recovery* recovery, void* user) {
  const Trainer* trainer = user;
  EXPECT(strcmp(recovery->fault->cause, "died") == 0 && recovery->fault->rank == 1);
  EXPECT(recovery->world_size == regroup_world_size(trainer->job) && !recovery->rolled_back);
  EXPECT(recovery->generation == regroup_generation(trainer->job) && recovery->seconds > 0);
}

static regroup_status compute(regroup_step* step, void* user) {
  Trainer* trainer = user;
  const int64_t number = regroup_step_number(step);
  EXPECT(++trainer->cursor == number && ++trainer->turns == number);
  int64_t before = 0;
  for (int64_t id = 0; id < (number - 1) * MICROBATCHES; ++id) {
    before += (int64_t)(regroup_step_seed(step, id) % 1000);
  }
  EXPECT(trainer->seeds == before && trainer->doubled == 2 * before);
  const regroup_shard_info* shard = NULL;
  TRY(regroup_get_shard(trainer->sharded, regroup_group_rank(trainer->dp), &shard));
  EXPECT(shard->count > 0 && shard->holders[0] == regroup_rank(trainer->job));
  for (size_t i = 0; i < shard->count; ++i) {
    EXPECT(((const int64_t*)shard->values)[i] == number * (int64_t)(shard->offset + i));
  }

  const int64_t* ids = NULL;
  const size_t count = regroup_step_microbatches(step, &ids);
  int64_t share = 0;
  for (size_t i = 0; i < count; ++i) share += (int64_t)(regroup_step_seed(step, ids[i]) % 1000);
  TRY(regroup_all_reduce(&share, &trainer->sum, 1, REGROUP_INT64, REGROUP_SUM, trainer->dp,
                         REGROUP_HOST));
  TRY(regroup_on_update(step, update, trainer));
  return regroup_on_commit(step, commit, trainer);
}

/* It has to compile and link. */
static void never_run(regroup_job* job) {
  const int ranks[] = {0};
  regroup_group* group = NULL;
  regroup_set_log_sink(NULL, NULL);
  regroup_list_group(job, ranks, 1, &group);
  regroup_on_start(job, publish, NULL);
  regroup_abort(job, regroup_last_fault()->evidence);
  regroup_report_damage(job, ranks, sizeof ranks, "why");
  if (regroup_roll_back(job, 0, "why") == REGROUP_ABORTED) regroup_recover(job);
  regroup_request_leave(job);
}

static regroup_status protect(Trainer* trainer, const char* name, int64_t* value,
                              regroup_protection protection) {
  return regroup_protect(trainer->job, name, value, 1, REGROUP_INT64, protection, trainer->dp,
                         REGROUP_HOST);
}

static regroup_status train(Trainer* trainer) {
  regroup_job* job = trainer->job;
  if (regroup_rank(job) < 0) never_run(job);
  TRY(regroup_set_mesh(job, 1, 1, 1, 1, NULL));
  TRY(regroup_set_batching(job, MICROBATCHES, 7));
  TRY(regroup_require_same(job, "program", "compat"));
  TRY(regroup_mesh_group(job, "dp", &trainer->dp));
  TRY(regroup_long_phase_begin(job, "start-up", 60));
  TRY(regroup_once(job, check_operations, trainer->dp, NULL));
  TRY(regroup_long_phase_end(job));

  TRY(protect(trainer, "seeds", &trainer->seeds, REGROUP_REPLICATED));
  TRY(protect(trainer, "cursor", &trainer->cursor, REGROUP_REWOUND));
  TRY(protect(trainer, "turns", &trainer->turns, REGROUP_PER_RANK));
  TRY(protect(trainer, "doubled", &trainer->doubled, REGROUP_DERIVED));
  TRY(regroup_shard(job, "sharded", 9, REGROUP_INT64, add_index, NULL, trainer->dp, REGROUP_HOST,
                    &trainer->sharded));
  TRY(regroup_on_publish(job, publish, trainer));
  TRY(regroup_on_recovery(job, NULL, recovered, trainer));
  TRY(regroup_run(job, STEPS, compute, trainer));
  EXPECT(regroup_committed_steps(job) == STEPS && trainer->committed == STEPS);
  return REGROUP_OK;
}

int main(void) {
  /* Bindings in other languages know the enumerators by their numbers. */
  const int numbers[] = {REGROUP_FAILED, REGROUP_LOG_ERROR, REGROUP_BFLOAT16,
                         REGROUP_INT64,  REGROUP_AVG,       REGROUP_DERIVED};
  const int first_numbers[] = {4, 3, 3, 7, 4, 3};
  EXPECT(memcmp(numbers, first_numbers, sizeof numbers) == 0);

  const char* const settings[] = {"REGROUP_OP_TIMEOUT=90s", NULL};
  Trainer trainer = {0};
  regroup_status status = regroup_join(settings, &trainer.job);
  if (status == REGROUP_OK) status = train(&trainer);
  puts(status == REGROUP_OK ? "passed" : regroup_last_error());
  regroup_leave(trainer.job, status);
  return regroup_exit_status(status);
}
