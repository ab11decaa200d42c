/* The thread pool. A job wakes it once; each thread then walks the job's steps by itself.
 *
 * A step's tasks are cut into one contiguous share for each thread. The owner takes from the front, so that it
 * meets the same data in one kernel after another; whoever runs out takes from the back of another share. The
 * only barrier is the count of finished tasks, so nobody waits for a thread that holds no task.
 *
 * Shares are grouped in clusters, so that no cache line is fought over by every thread. One word tells thieves that
 * a cluster is empty, and a cluster's finished tasks are added to the pool's count all at once. */
#include "internal.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>

#define SPIN_NANOSECONDS 300000 /* longer than most tasks, and than the gap between runs in a loop */
#define STACK_BYTES ((size_t)8 << 20)
#define APART 128 /* two cache lines, which processors fetch together */
#define CLUSTER 8 /* shares */

/* A cursor packs a step's number with how many grains have gone from the front and from the back of a share.
 * A cursor from an earlier step stands for an untouched share, so nothing is reset between steps. */
#define GRAIN_BITS 20
#define GRAIN_MASK (((uint64_t)1 << GRAIN_BITS) - 1)

/* A number that only rises while anyone waits on it. */
typedef struct {
    _Alignas(APART) _Atomic uint64_t value;
    _Atomic uint32_t sleepers, wakes;
} Counter;

typedef struct {
    _Alignas(APART) _Atomic uint64_t cursor;
    /* These two are the cluster's, in its first member. */
    _Alignas(APART) _Atomic uint64_t emptied; /* the steps before this one have no task left here */
    _Atomic int64_t finished; /* tasks of the current step */
    _Alignas(APART) sketchfuse_pool *pool;
    pthread_t thread;
} Member;

/* Packages from different releases may be handed one pool. Raise this with any change to how they would use it:
 * to the code here, or to Job, Step or Launch. */
#define LAYOUT 2

struct sketchfuse_pool {
    int layout;
    void *(*serve)(void *); /* the owner's copy of the code, since a borrower's library may be unloaded first */
    Counter gate; /* odd while a job is open */
    Counter finished;
    _Alignas(APART) _Atomic int inside; /* workers that may be reading the job */
    _Alignas(APART) Job job;
    int threads, started;
    bool is_crowded; /* with more threads than processors */
    _Atomic bool stopping;
    _Atomic pid_t process; /* that owns the workers; negative while a child of fork() takes over */
    pthread_mutex_t lock;
    Member members[];
};

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

static uint64_t wait_until(const sketchfuse_pool *pool, Counter *counter, uint64_t target) {
    for (int64_t start = 0;;) {
        for (int spin = 0; spin < 16; spin++) {
            uint64_t value = atomic_load(&counter->value);
            if (value >= target) return value;
            relax();
        }
        int64_t now = nanoseconds();
        if (!start) start = now;
        if (now - start >= SPIN_NANOSECONDS) {
            uint32_t wakes = atomic_load(&counter->wakes);
            atomic_fetch_add(&counter->sleepers, 1);
            if (atomic_load(&counter->value) < target)
                syscall(SYS_futex, &counter->wakes, FUTEX_WAIT_PRIVATE, wakes, NULL, NULL, 0);
            atomic_fetch_sub(&counter->sleepers, 1);
        } else if (pool->is_crowded) {
            /* Only then: yielding to another program gives it a whole time slice. */
            sched_yield();
        }
    }
}

static void wake_sleepers(Counter *counter) {
    if (!atomic_load(&counter->sleepers)) return;
    atomic_fetch_add(&counter->wakes, 1);
    syscall(SYS_futex, &counter->wakes, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* Takes a quarter of what is left of a share, so that early claims are few and late ones are fine. */
static int64_t claim(Member *owner, uint64_t step, int64_t grains, bool from_front, int64_t *first) {
    uint64_t cursor = atomic_load_explicit(&owner->cursor, memory_order_relaxed);
    while (cursor >> 2 * GRAIN_BITS <= step) {
        uint64_t current = cursor >> 2 * GRAIN_BITS == step ? cursor : step << 2 * GRAIN_BITS;
        int64_t front = current >> GRAIN_BITS & GRAIN_MASK, back = current & GRAIN_MASK;
        int64_t taken = (grains - front - back + 3) / 4;
        if (!taken) break;
        uint64_t next = current + ((uint64_t)taken << (from_front ? GRAIN_BITS : 0));
        if (atomic_compare_exchange_weak_explicit(&owner->cursor, &cursor, next, memory_order_relaxed,
                                                  memory_order_relaxed)) {
            *first = from_front ? front : grains - back - taken;
            return taken;
        }
    }
    return 0;
}

static void run_tasks(const Job *job, Step *step, int thread, int64_t begin, int64_t end, int64_t *previous) {
    void *scratch = job->scratch + thread * job->scratch_stride;
    for (int64_t task = begin; task < end; *previous = task++)
        step->launch->caller(step->launch->function, step->tensors, job->sizes, task, *previous, scratch,
                             step->status);
}

/* Each thread times its own tasks, since any other may be asleep or preempted when a step begins or ends. */
static void record_times(Step *step, int64_t start) {
    int64_t end = nanoseconds(), first = atomic_load(&step->started_at), last = atomic_load(&step->finished_at);
    while ((!first || start < first) && !atomic_compare_exchange_weak(&step->started_at, &first, start)) continue;
    while (end > last && !atomic_compare_exchange_weak(&step->finished_at, &last, end)) continue;
}

/* How a step's tasks are cut: into grains, which a cursor can count, and those into shares. */
typedef struct {
    size_t step;
    int64_t tasks, grain, grains, shares;
} Cut;

static int64_t first_grain(const Cut *cut, int64_t share) { return cut->grains * share / cut->shares; }

static int64_t first_task(const Cut *cut, int64_t share) {
    return least(first_grain(cut, share) * cut->grain, cut->tasks);
}

/* Takes tasks until a share has none left. Returns how many this thread ran. */
static int64_t run_share(sketchfuse_pool *pool, const Cut *cut, int64_t share, int thread, int64_t *previous) {
    int64_t low = first_grain(cut, share), grains = first_grain(cut, share + 1) - low, ran = 0, first, taken;
    while ((taken = claim(&pool->members[share], cut->step, grains, share == thread, &first))) {
        int64_t begin = (low + first) * cut->grain, end = least(begin + taken * cut->grain, cut->tasks);
        run_tasks(&pool->job, &pool->job.steps[cut->step], thread, begin, end, previous);
        ran += end - begin;
    }
    return ran;
}

/* Returns what to add to the pool's count: with several clusters, all of this one's tasks or nothing. */
static int64_t run_cluster(sketchfuse_pool *pool, const Cut *cut, int64_t cluster, int thread, int64_t *previous) {
    int64_t low = cluster * CLUSTER, count = least(CLUSTER, cut->shares - low), ran = 0;
    Member *leader = &pool->members[low];
    bool is_alone = count == cut->shares;
    if (!is_alone && atomic_load_explicit(&leader->emptied, memory_order_relaxed) > cut->step) return 0;
    int64_t start = pool->job.timed ? nanoseconds() : 0;
    for (int64_t turn = 0; turn < count; turn++)
        ran += run_share(pool, cut, low + (thread % CLUSTER + turn) % count, thread, previous);
    if (ran && pool->job.timed) record_times(&pool->job.steps[cut->step], start);
    if (is_alone || !ran) return ran;
    atomic_store_explicit(&leader->emptied, cut->step + 1, memory_order_relaxed);
    int64_t tasks = first_task(cut, low + count) - first_task(cut, low);
    if (atomic_fetch_add(&leader->finished, ran) + ran < tasks) return 0;
    atomic_store_explicit(&leader->finished, 0, memory_order_relaxed);
    return tasks;
}

/* Returns what to add to the pool's count. */
static int64_t run_step(sketchfuse_pool *pool, size_t number, int thread) {
    int64_t tasks = pool->job.steps[number].tasks, finished = 0, previous = -1;
    /* A lone task stays with the caller, whose cache holds what the last such one wrote. */
    if (tasks == 1 && thread != 0) return 0;
    int64_t grain = 1 + (tasks >> (GRAIN_BITS - 1)), grains = (tasks + grain - 1) / grain;
    Cut cut = {number, tasks, grain, grains, least(pool->threads, grains)};
    int64_t clusters = (cut.shares + CLUSTER - 1) / CLUSTER;
    for (int64_t turn = 0; turn < clusters; turn++)
        finished += run_cluster(pool, &cut, (thread / CLUSTER + turn) % clusters, thread, &previous);
    return finished;
}

static void work(sketchfuse_pool *pool, int thread) {
    uint64_t target = 0, finished = 0;
    for (size_t number = 0; number < pool->job.step_count; number++) {
        target += pool->job.steps[number].tasks;
        if (finished < target) {
            uint64_t own = run_step(pool, number, thread);
            if (own) finished = atomic_fetch_add(&pool->finished.value, own) + own;
            if (finished == target) wake_sleepers(&pool->finished);
            else if (thread == 0 || number + 1 < pool->job.step_count)
                finished = wait_until(pool, &pool->finished, target);
        }
    }
}

static void *serve(void *argument) {
    Member *member = argument;
    sketchfuse_pool *pool = member->pool;
    enter_default_float_mode();
    for (uint64_t next = 1;;) {
        uint64_t gate = wait_until(pool, &pool->gate, next);
        if (atomic_load(&pool->stopping)) return NULL;
        next = (gate + 1) | 1;
        if (!(gate & 1)) continue;
        atomic_fetch_add(&pool->inside, 1);
        if (atomic_load(&pool->gate.value) == gate) work(pool, (int)(member - pool->members));
        atomic_fetch_sub(&pool->inside, 1);
    }
}

/* Returns pthread_create's error. The pool works with however many threads did start. */
static int start_workers(sketchfuse_pool *pool) {
    pthread_mutex_init(&pool->lock, NULL);
    pool->gate.value = pool->gate.sleepers = pool->finished.sleepers = pool->inside = 0;
    /* After fork(), a cluster may still hold the count of a step that the parent was running. */
    for (int leader = 0; leader < pool->threads; leader += CLUSTER) pool->members[leader].finished = 0;
    /* Workers inherit this mask, so that the host's signals go to the host's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int problem = 0;
    for (pool->started = 1; pool->started < pool->threads; pool->started++) {
        Member *member = &pool->members[pool->started];
        member->pool = pool;
        if ((problem = pthread_create(&member->thread, &attributes, pool->serve, member))) break;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    atomic_store(&pool->process, getpid());
    return problem;
}

sketchfuse_status pool_create(int threads, sketchfuse_pool **result, sketchfuse_error *error) {
    int processors = usable_processors();
    if (!threads) threads = processors;
    size_t bytes = sizeof(sketchfuse_pool) + threads * sizeof(Member);
    sketchfuse_pool *pool = *result = aligned_alloc(APART, bytes);
    if (!pool) return out_of_memory(error);
    memset(pool, 0, bytes);
    pool->layout = LAYOUT;
    pool->serve = serve;
    pool->threads = threads;
    pool->is_crowded = threads > processors;
    int problem = start_workers(pool);
    if (!problem) return SKETCHFUSE_OK;
    return fail(error, SKETCHFUSE_NO_RESOURCES, "cannot start %d threads (%s); ask for fewer", threads,
                strerror(problem));
}

void pool_destroy(sketchfuse_pool *pool) {
    if (pool && atomic_load(&pool->process) == getpid()) {
        atomic_store(&pool->stopping, true);
        atomic_fetch_add(&pool->gate.value, 2);
        wake_sleepers(&pool->gate);
        for (int thread = 1; thread < pool->started; thread++) pthread_join(pool->members[thread].thread, NULL);
        pthread_mutex_destroy(&pool->lock);
    }
    free(pool);
}

int pool_threads(const sketchfuse_pool *pool) { return pool->layout == LAYOUT ? pool->threads : 0; }

void pool_acquire(sketchfuse_pool *pool) {
    /* fork() copies the pool but not its workers, and perhaps a held lock. One caller in the child starts anew. */
    for (pid_t self = getpid(), owner; (owner = atomic_load(&pool->process)) != self; sched_yield())
        if (owner != -self && atomic_compare_exchange_strong(&pool->process, &owner, -self)) start_workers(pool);
    pthread_mutex_lock(&pool->lock);
    pool_settle(pool);
}

void pool_settle(sketchfuse_pool *pool) {
    for (int spin = 0; atomic_load(&pool->inside); spin++) {
        if (spin < 64) relax();
        else sched_yield();
    }
}

void pool_release(sketchfuse_pool *pool) { pthread_mutex_unlock(&pool->lock); }

static void run_alone(const Job *job) {
    for (Step *step = job->steps; step < job->steps + job->step_count; step++) {
        int64_t previous = -1, start = job->timed ? nanoseconds() : 0;
        run_tasks(job, step, 0, 0, step->tasks, &previous);
        if (job->timed) record_times(step, start);
    }
}

static void run_together(sketchfuse_pool *pool, const Job *job) {
    pool->job = *job;
    atomic_store_explicit(&pool->finished.value, 0, memory_order_relaxed);
    for (int thread = 0; thread < pool->threads; thread++)
        atomic_store_explicit(&pool->members[thread].cursor, 0, memory_order_relaxed);
    for (int leader = 0; leader < pool->threads; leader += CLUSTER)
        atomic_store_explicit(&pool->members[leader].emptied, 0, memory_order_relaxed);
    atomic_fetch_add(&pool->gate.value, 1);
    wake_sleepers(&pool->gate);
    work(pool, 0);
    atomic_fetch_add(&pool->gate.value, 1);
}

void pool_run(sketchfuse_pool *pool, const Job *job) {
    bool shared = false;
    for (size_t number = 0; number < job->step_count && !shared && pool->threads > 1; number++)
        shared = job->steps[number].tasks > 1;
    uint64_t callers_mode = enter_default_float_mode();
    if (shared) run_together(pool, job);
    else run_alone(job);
    set_float_mode(callers_mode);
}
