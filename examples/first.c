/* The C API: fits a straight line by gradient descent, and goes on if workers are killed.
 *
 *   REGROUP_INJECT=kill@rank=1,step=150 regroup run -n 3 -- regroup-first-c */

#include <regroup/regroup.h>
#include <stdio.h>

enum { MICROBATCHES = 12, STEPS = 300 };

#define TRY(call)                              \
  do {                                         \
    const regroup_status failure = (call);     \
    if (failure != REGROUP_OK) return failure; \
  } while (0)

typedef struct {
  regroup_group* dp;
  double line[2]; /* Slope and intercept. */
  double gradient[2];
} Model;

/* After a fault it is called again, with this rank's new share of the microbatches. */
static regroup_status train(regroup_step* step, void* user) {
  Model* model = user;
  model->gradient[0] = model->gradient[1] = 0;
  const int64_t* ids = NULL;
  const size_t count = regroup_step_microbatches(step, &ids);
  for (size_t i = 0; i < count; ++i) {
    const double x = (double)(regroup_step_seed(step, ids[i]) % 2001) / 1000 - 1;
    const double error = model->line[0] * x + model->line[1] - (3 * x - 2);
    model->gradient[0] += 2 * error * x;
    model->gradient[1] += 2 * error;
  }
  TRY(regroup_all_reduce(model->gradient, model->gradient, 2, REGROUP_FLOAT64, REGROUP_SUM,
                         model->dp, REGROUP_HOST));
  TRY(regroup_step_commit(step)); /* The rest runs once on every survivor, or on none. */
  for (int i = 0; i < 2; ++i) model->line[i] -= 0.2 * model->gradient[i] / MICROBATCHES;
  return REGROUP_OK;
}

static regroup_status fit(regroup_job* job, Model* model) {
  TRY(regroup_mesh_group(job, "dp", &model->dp));
  TRY(regroup_set_batching(job, MICROBATCHES, 1));
  TRY(regroup_protect(job, "line", model->line, 2, REGROUP_FLOAT64, REGROUP_REPLICATED, model->dp,
                      REGROUP_HOST));
  TRY(regroup_run(job, STEPS, train, model));
  if (regroup_rank(job) == 0) {
    printf("y = %.6f x %+.6f on %d ranks\n", model->line[0], model->line[1],
           regroup_world_size(job));
  }
  return REGROUP_OK;
}

int main(void) {
  Model model = {0};
  regroup_job* job = NULL;
  regroup_status status = regroup_join(NULL, &job);
  if (status == REGROUP_OK) status = fit(job, &model);
  if (status != REGROUP_OK) fprintf(stderr, "%s\n", regroup_last_error());
  regroup_leave(job, status);
  return regroup_exit_status(status);
}
