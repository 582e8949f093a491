/* There are no locks and no threads of our own here, so a fork leaves nothing half done. */
#include "threads.h"

#include <pthread.h>
#include <sched.h>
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
    atomic_int status;
};

static void run_shares(int64_t first_share, int64_t end_share, void *context) {
    struct job *job = context;
    float *scratch = thread_scratch(job->scratch_floats);
    if (!scratch) {
        job->status = OUT_OF_MEMORY;
        return;
    }
    int64_t begin = job->tasks * first_share / job->threads;
    int64_t end = job->tasks * end_share / job->threads;
    int was_sharing_work = is_sharing_work;
    is_sharing_work |= job->threads > 1;
    level++;
    enum status status = job->function(job->plan, begin, end, scratch);
    if (status != OK)
        job->status = status;
    level--;
    is_sharing_work = was_sharing_work;
}

/* Threads that stay in the pool's parallel region while the first of them hands out jobs.
 *
 * The pool may give fewer threads than were asked for, and one may be descheduled. So no share
 * belongs to a thread: whoever comes first takes it. */
struct team {
    team_function *function;
    void *context;
    enum status status;
    struct job *job;
    _Alignas(CACHE_LINE) atomic_long unclaimed, unfinished;
    atomic_bool dismissed;
};

static _Thread_local struct team *led_team;
static _Thread_local int64_t shared_jobs;

/* After this many turns, a waiting thread lets others have its core. */
static const int64_t PATIENT_TURNS = 4096;

static void wait_a_moment(int64_t turns) {
    if (turns > PATIENT_TURNS)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static int take_share(struct team *team) {
    long share = team->unclaimed;
    if (share == 0 || !atomic_compare_exchange_strong(&team->unclaimed, &share, share - 1))
        return 0;
    run_shares(share, share + 1, team->job);
    team->unfinished--;
    return 1;
}

static void join_team(int64_t first_member, int64_t end_member, void *context) {
    (void)end_member;
    struct team *team = context;
    if (first_member == 0) {
        led_team = team;
        team->status = team->function(team->context);
        led_team = NULL;
        team->dismissed = 1;
    }
    for (int64_t turns = 0; !team->dismissed; turns = take_share(team) ? 0 : turns + 1)
        wait_a_moment(turns);
}

enum status run_with_team(team_function *function, void *context) {
    int64_t threads = threads_for(INT64_MAX);
    if (threads == 1)
        return function(context);
    struct team team = {.function = function, .context = context};
    return pool_parallel_for(0, threads, 1, join_team, &team) == 0 ? team.status : OUT_OF_MEMORY;
}

static void share_with_team(struct team *team, struct job *job) {
    team->job = job;
    team->unfinished = job->threads - 1;
    team->unclaimed = job->threads - 1;
    run_shares(0, 1, job);
    for (int64_t turns = 0; team->unfinished; turns++) {
        if (!take_share(team))
            wait_a_moment(turns);
    }
}

int64_t shared_job_count(void) {
    return shared_jobs;
}

enum status run_tasks(task_function *function, const void *plan, int64_t tasks, int64_t threads,
                      int64_t scratch_floats) {
    struct job job = {function, plan, tasks, min(threads, tasks), scratch_floats, OK};
    shared_jobs += job.threads > 1;
    if (job.threads == 1)
        run_shares(0, 1, &job);
    else if (led_team)
        share_with_team(led_team, &job);
    else if (pool_parallel_for(0, job.threads, 1, run_shares, &job) != 0)
        return OUT_OF_MEMORY;
    return (enum status)job.status;
}
