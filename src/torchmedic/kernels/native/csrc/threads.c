/* There are no locks and no threads of our own here, so a fork leaves nothing half done. */
#include "threads.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "shapes.h"

/* Waking a thread takes about as long as this many multiply-adds do. */
static const int64_t MIN_WORK_PER_THREAD = 32 * 1024;
/* With this many tasks each, one task more or less does not matter to a thread. */
static const int64_t AMPLE_TASKS_PER_THREAD = 8;
/* Each block reads all the weights. For smaller blocks that costs more than uneven shares do. */
static const int64_t MIN_BLOCK_ITEMS = 24;

static parallel_for_function *pool_parallel_for;
static thread_count_function *pool_thread_count;

/* A thread keeps its scratch memory until it ends. It holds one block of work and never a whole
 * large input, and it only grows, so varying shapes leave no holes in the heap. */
struct scratch {
    int64_t capacity;
    _Alignas(CACHE_LINE) float floats[];
};

/* A chain's tasks run its layers' tasks, and each level needs scratch memory of its own. */
#define LEVELS 2
static pthread_key_t scratch_keys[LEVELS];
static int has_scratch_keys;
static _Thread_local int level;
static _Thread_local int is_sharing_work;

__attribute__((constructor)) static void create_scratch_keys(void) {
    has_scratch_keys = 1;
    for (int i = 0; i < LEVELS; i++)
        has_scratch_keys &= pthread_key_create(&scratch_keys[i], free) == 0;
}

static float *thread_scratch(int64_t floats) {
    if (!has_scratch_keys)
        return NULL;
    pthread_key_t scratch_key = scratch_keys[level];
    struct scratch *old = pthread_getspecific(scratch_key);
    if (old && old->capacity >= floats)
        return old->floats;

    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, sizeof *old + (size_t)floats * sizeof(float)) != 0)
        return NULL;
    if (pthread_setspecific(scratch_key, memory) != 0) {
        free(memory);
        return NULL;
    }
    free(old);
    struct scratch *grown = memory;
    grown->capacity = floats;
    return grown->floats;
}

void tm_use_pool(parallel_for_function *parallel_for, thread_count_function *thread_count) {
    pool_parallel_for = parallel_for;
    pool_thread_count = thread_count;
}

int64_t threads_for(int64_t multiply_adds) {
    uint32_t available;
    if (is_sharing_work || pool_thread_count(&available) != 0)
        return 1;
    return max(1, min(available, multiply_adds / MIN_WORK_PER_THREAD));
}

int64_t count_blocks(int64_t items, int64_t block_limit, int64_t tasks_per_block, int64_t threads) {
    int64_t blocks = divide_up(items, block_limit);
    for (; blocks < items; blocks++) {
        int64_t tasks = blocks * tasks_per_block;
        if (tasks % threads == 0 || tasks >= AMPLE_TASKS_PER_THREAD * threads)
            break;
        if (tasks >= threads && items < (blocks + 1) * MIN_BLOCK_ITEMS)
            break;
    }
    return blocks;
}

struct job {
    task_function *function;
    const void *plan;
    int64_t tasks, threads, scratch_floats;
    atomic_bool failed;
};

static void run_shares(int64_t first_share, int64_t end_share, void *context) {
    struct job *job = context;
    float *scratch = thread_scratch(job->scratch_floats);
    if (!scratch) {
        job->failed = 1;
        return;
    }
    int64_t begin = job->tasks * first_share / job->threads;
    int64_t end = job->tasks * end_share / job->threads;
    int was_sharing_work = is_sharing_work;
    is_sharing_work |= job->threads > 1;
    level++;
    if (job->function(job->plan, begin, end, scratch) != OK)
        job->failed = 1;
    level--;
    is_sharing_work = was_sharing_work;
}

enum status run_tasks(task_function *function, const void *plan, int64_t tasks, int64_t threads,
                      int64_t scratch_floats) {
    struct job job = {function, plan, tasks, min(threads, tasks), scratch_floats, 0};
    if (job.threads == 1)
        run_shares(0, 1, &job);
    else if (pool_parallel_for(0, job.threads, 1, run_shares, &job) != 0)
        return OUT_OF_MEMORY;
    return job.failed ? OUT_OF_MEMORY : OK;
}
