/* Regroup's C API. It mirrors the C++ API, whose headers give each contract in full.
 *
 * Every function that can fail returns a status, and leaves a message for regroup_last_error().
 *
 * The library owns all structures and passes them by pointer, so that a later release can add
 * members at their end. A later release may also add enumerators, but changes the value of none. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "regroup/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Status. */

typedef enum {
  REGROUP_OK = 0,
  REGROUP_ABORTED = 1,     /* A fault. Return it from a body, or call regroup_recover(). */
  REGROUP_USAGE_ERROR = 2, /* The caller's mistake. Nothing was sent. */
  REGROUP_TERMINATED = 3,  /* This member's part in the job is over. */
  REGROUP_FAILED = 4       /* Anything else: the system, or a callback of the program's. */
} regroup_status;

/* The message of this thread's last failure. Valid until the thread's next failure. */
REGROUP_API const char* regroup_last_error(void);

/* What main() should return after `status`, which is REGROUP_OK or this thread's last failure. */
REGROUP_API int regroup_exit_status(regroup_status status);

/* Describes a fault. The strings are valid for as long as the structure is. */
typedef struct {
  const char* cause; /* As in "died", "frozen" or "hung". */
  const char* evidence;
  uint32_t generation;
  uint32_t member;       /* The culprit, or 0. */
  int rank;              /* The culprit's rank in that generation, or -1. */
  const char* group;     /* Where this member noticed the fault; empty outside an operation. */
  const char* operation; /* Likewise. */
} regroup_fault;

/* The fault behind this thread's last REGROUP_ABORTED, or null. Valid until the thread's next
 * REGROUP_ABORTED. */
REGROUP_API const regroup_fault* regroup_last_fault(void);

/* Logging. */

typedef enum {
  REGROUP_LOG_DEBUG = 0,
  REGROUP_LOG_INFO = 1,
  REGROUP_LOG_WARNING = 2,
  REGROUP_LOG_ERROR = 3
} regroup_log_level;

typedef void (*regroup_log_sink)(regroup_log_level level, const char* line, void* user);

/* Sends this process's lines to `sink`, on any thread. Null restores standard error. */
REGROUP_API void regroup_set_log_sink(regroup_log_sink sink, void* user);

/* Memory. */

typedef enum {
  REGROUP_FLOAT32 = 0,
  REGROUP_FLOAT64 = 1,
  REGROUP_FLOAT16 = 2,
  REGROUP_BFLOAT16 = 3,
  REGROUP_INT8 = 4,
  REGROUP_UINT8 = 5,
  REGROUP_INT32 = 6,
  REGROUP_INT64 = 7
} regroup_type;

typedef enum {
  REGROUP_SUM = 0,
  REGROUP_PROD = 1,
  REGROUP_MIN = 2,
  REGROUP_MAX = 3,
  REGROUP_AVG = 4
} regroup_op;

/* A cudaStream_t for device memory, or REGROUP_HOST. */
typedef void* regroup_stream;
#define REGROUP_HOST ((regroup_stream)-1) /* NOLINT(performance-no-int-to-ptr) */

/* The job. It owns its groups, state and hooks. */

typedef struct regroup_job regroup_job;

/* Reads the options from the environment, as if `settings` were set there. `settings` is null, or a
 * null-terminated list of "VARIABLE=value". Blocks until this process has a rank. */
REGROUP_API regroup_status regroup_join(const char* const* settings, regroup_job** job);

/* Frees the job. With REGROUP_OK it first waits for the other ranks to finish. With any other
 * `status` it leaves as Job::fail() does, once the state that it holds is safe. `job` may be null.
 */
REGROUP_API void regroup_leave(regroup_job* job, regroup_status status);

REGROUP_API int regroup_rank(const regroup_job* job);
REGROUP_API int regroup_world_size(const regroup_job* job);
REGROUP_API uint32_t regroup_generation(const regroup_job* job);
REGROUP_API int64_t regroup_committed_steps(const regroup_job* job);

/* `order` may be null, for "tp-cp-ep-dp-pp". */
REGROUP_API regroup_status regroup_set_mesh(regroup_job* job, int tp, int cp, int ep, int pp,
                                            const char* order);
REGROUP_API regroup_status regroup_set_batching(regroup_job* job, int microbatches, uint64_t seed);
REGROUP_API regroup_status regroup_require_same(regroup_job* job, const char* name,
                                                const char* value);

/* Groups. */

typedef struct regroup_group regroup_group;

/* "world", or a group of the mesh such as "dp". */
REGROUP_API regroup_status regroup_mesh_group(regroup_job* job, const char* name,
                                              regroup_group** group);
REGROUP_API regroup_status regroup_list_group(regroup_job* job, const int* ranks, size_t count,
                                              regroup_group** group);

REGROUP_API int regroup_group_rank(const regroup_group* group);
REGROUP_API int regroup_group_size(const regroup_group* group);

/* Operations. As in NCCL, `count` is what one rank contributes or receives. */

REGROUP_API regroup_status regroup_barrier(regroup_group* group);
REGROUP_API regroup_status regroup_all_reduce(const void* input, void* output, size_t count,
                                              regroup_type type, regroup_op op,
                                              regroup_group* group, regroup_stream stream);
REGROUP_API regroup_status regroup_reduce(const void* input, void* output, size_t count,
                                          regroup_type type, regroup_op op, int root,
                                          regroup_group* group, regroup_stream stream);
REGROUP_API regroup_status regroup_broadcast(void* values, size_t count, regroup_type type,
                                             int root, regroup_group* group, regroup_stream stream);
REGROUP_API regroup_status regroup_all_gather(const void* input, void* output, size_t count,
                                              regroup_type type, regroup_group* group,
                                              regroup_stream stream);
REGROUP_API regroup_status regroup_reduce_scatter(const void* input, void* output, size_t count,
                                                  regroup_type type, regroup_op op,
                                                  regroup_group* group, regroup_stream stream);
REGROUP_API regroup_status regroup_gather(const void* input, void* output, size_t count,
                                          regroup_type type, int root, regroup_group* group,
                                          regroup_stream stream);
REGROUP_API regroup_status regroup_scatter(const void* input, void* output, size_t count,
                                           regroup_type type, int root, regroup_group* group,
                                           regroup_stream stream);
REGROUP_API regroup_status regroup_all_to_all(const void* input, void* output, size_t count,
                                              regroup_type type, regroup_group* group,
                                              regroup_stream stream);
REGROUP_API regroup_status regroup_send(const void* values, size_t count, regroup_type type,
                                        int peer, regroup_group* group, regroup_stream stream);
REGROUP_API regroup_status regroup_recv(void* values, size_t count, regroup_type type, int peer,
                                        regroup_group* group, regroup_stream stream);

/* Uneven forms. Each list has a count for every rank of the group. */
REGROUP_API regroup_status regroup_all_gather_v(const void* input, void* output,
                                                const size_t* counts, regroup_type type,
                                                regroup_group* group, regroup_stream stream);
REGROUP_API regroup_status regroup_reduce_scatter_v(const void* input, void* output,
                                                    const size_t* counts, regroup_type type,
                                                    regroup_op op, regroup_group* group,
                                                    regroup_stream stream);
REGROUP_API regroup_status regroup_all_to_all_v(const void* input, const size_t* input_counts,
                                                void* output, const size_t* output_counts,
                                                regroup_type type, regroup_group* group,
                                                regroup_stream stream);

/* Between begin and end, the group's operations are only collected. They then start together, so
 * sends and receives cannot deadlock. If `work` is null, the end waits for them. Otherwise call
 * regroup_wait(), which frees the work whatever it returns. An operation that fails discards the
 * batch. */
typedef struct regroup_work regroup_work;
REGROUP_API regroup_status regroup_batch_begin(regroup_group* group);
REGROUP_API regroup_status regroup_batch_end(regroup_group* group, regroup_work** work);
REGROUP_API regroup_status regroup_wait(regroup_work* work);

/* State. It stays registered, and its memory must stay valid, until regroup_leave(). */

typedef enum {
  REGROUP_REPLICATED = 0,
  REGROUP_REWOUND = 1,
  REGROUP_PER_RANK = 2,
  REGROUP_DERIVED = 3,
  REGROUP_INHERITED = 4
} regroup_protection;

REGROUP_API regroup_status regroup_protect(regroup_job* job, const char* name, void* memory,
                                           size_t count, regroup_type type,
                                           regroup_protection protection, regroup_group* group,
                                           regroup_stream stream);

typedef struct regroup_sharded regroup_sharded;

/* Receives `count` elements from `offset` on. `values` has one pointer for each state concerned. */
typedef void (*regroup_kernel)(size_t offset, size_t count, void* const* values, void* user);

/* `initialize` may be null, for zeros. */
REGROUP_API regroup_status regroup_shard(regroup_job* job, const char* name, size_t count,
                                         regroup_type type, regroup_kernel initialize, void* user,
                                         regroup_group* group, regroup_stream stream,
                                         regroup_sharded** state);

typedef struct {
  size_t offset;
  size_t count;
  const int* holders; /* Ranks in the group, the owner first. */
  size_t holder_count;
  const void* values; /* Null unless this member holds a copy. */
} regroup_shard_info;

/* Describes the shard that rank `owner` of the state's group owns. The description is valid
 * until the next recovery. */
REGROUP_API regroup_status regroup_get_shard(regroup_sharded* state, int owner,
                                             const regroup_shard_info** shard);

/* Rewrites every copy that this member holds of `states`. Call it in an update. */
REGROUP_API regroup_status regroup_update_shards(regroup_sharded* const* states, size_t count,
                                                 regroup_kernel kernel, void* user);

/* Steps. A callback returns REGROUP_OK, or the first other status that it got. */

typedef struct regroup_step regroup_step;
typedef regroup_status (*regroup_callback)(void* user);
typedef regroup_status (*regroup_step_body)(regroup_step* step, void* user);

/* Calls `body` until `last_step` has committed, recovering from faults on the way. */
REGROUP_API regroup_status regroup_run(regroup_job* job, int64_t last_step, regroup_step_body body,
                                       void* user);

/* For work that is not a step. A member that joins later skips it. Unless `ran` is null, it is set
 * to whether this member's call of `body` has committed. */
REGROUP_API regroup_status regroup_once(regroup_job* job, regroup_callback body, void* user,
                                        int* ran);

/* Between begin and end, but for `seconds` at most, no operation in the job times out and this
 * member is not taken for hung. Long phases nest. */
REGROUP_API regroup_status regroup_long_phase_begin(regroup_job* job, const char* name,
                                                    double seconds);
REGROUP_API regroup_status regroup_long_phase_end(regroup_job* job);

/* Adds a value, such as the loss, to the run folder's journal. */
REGROUP_API regroup_status regroup_log_scalar(regroup_job* job, const char* name, double value);

REGROUP_API int64_t regroup_step_number(const regroup_step* step);
REGROUP_API size_t regroup_step_microbatches(const regroup_step* step, const int64_t** ids);
REGROUP_API uint64_t regroup_step_seed(const regroup_step* step, int64_t id);
/* The commit point. After REGROUP_OK every survivor commits the step, and the rest of the body is
 * its update, which may not communicate. The body must return any other status at once. */
REGROUP_API regroup_status regroup_step_commit(regroup_step* step);

/* See Step::skip(), Step::alarm() and Step::skipped(). */
REGROUP_API regroup_status regroup_step_skip(regroup_step* step, const char* reason);
REGROUP_API regroup_status regroup_step_alarm(regroup_step* step, const char* reason);
REGROUP_API int regroup_step_skipped(const regroup_step* step);
REGROUP_API regroup_status regroup_on_update(regroup_step* step, regroup_callback update,
                                             void* user);
REGROUP_API regroup_status regroup_on_commit(regroup_step* step, regroup_callback committed,
                                             void* user);
REGROUP_API regroup_status regroup_on_start(regroup_job* job, regroup_callback hook, void* user);
REGROUP_API regroup_status regroup_on_publish(regroup_job* job, regroup_callback hook, void* user);

/* Recovery. */

typedef struct {
  const regroup_fault* fault;
  uint32_t generation; /* The new generation. */
  int previous_world_size;
  int world_size;
  int rolled_back;
  int64_t step; /* The last committed step. */
  uint64_t bytes_received;
  double seconds;
} regroup_recovery;

/* Either hook may be null. The structure that a hook gets is valid until the hook returns. */
REGROUP_API regroup_status regroup_on_recovery(regroup_job* job,
                                               void (*before)(const regroup_fault*, void* user),
                                               void (*after)(const regroup_recovery*, void* user),
                                               void* user);

/* Only for operations outside regroup_run() and regroup_once(), after REGROUP_ABORTED. The hooks of
 * regroup_on_recovery() learn what the recovery has done. */
REGROUP_API regroup_status regroup_recover(regroup_job* job);

/* Any thread may call these three. */
REGROUP_API regroup_status regroup_abort(regroup_job* job, const char* reason);
REGROUP_API regroup_status regroup_report_damage(regroup_job* job, const void* memory, size_t bytes,
                                                 const char* reason);
REGROUP_API void regroup_request_leave(regroup_job* job);

/* Call it from a step's body, and return its REGROUP_ABORTED from the body. */
REGROUP_API regroup_status regroup_roll_back(regroup_job* job, int64_t step, const char* reason);

#ifdef __cplusplus
}
#endif
