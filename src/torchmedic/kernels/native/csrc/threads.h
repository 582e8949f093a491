/* Runs a kernel's tasks on torch's thread pool, with scratch memory for each thread. */
#pragma once

#include "kernels.h"

/* Does the tasks from `begin` up to `end`. `scratch` is aligned to a cache line. */
typedef enum status task_function(const void *plan, int64_t begin, int64_t end, float *scratch);

/* How many threads are worth waking for so many multiply-adds. */
int64_t threads_for(int64_t multiply_adds);

/* Gives each of `threads` threads an equal, consecutive share of the tasks.
 * A task may call this in turn, but no deeper. */
enum status run_tasks(task_function *function, const void *plan, int64_t tasks, int64_t threads,
                      int64_t scratch_floats);

/* Into how many blocks to cut `items`, so that none has more than `block_limit`, and so that the
 * threads get nearly equal shares when each block makes `tasks_per_block` tasks. */
int64_t count_blocks(int64_t items, int64_t block_limit, int64_t tasks_per_block, int64_t threads);

/* Calls `function` with the pool's threads standing by, so that its jobs need not wake them. */
typedef enum status team_function(void *context);
enum status run_with_team(team_function *function, void *context);

/* How many times this thread has shared out tasks. */
int64_t shared_job_count(void);
