/* Kernels for two threads that take known times on a clock of their own. The caller's thread is held up, as if
 * preempted, from the middle of `first` until `second` is over.
 *
 * The package writer renames a symbol in all of a package's objects, so the runtime reads this clock too. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

static _Atomic long seconds = 1;
static _Atomic int arrived, second_tasks;
static _Atomic bool is_stalled, may_go_on;
static _Atomic pthread_t caller;

#define AWAIT(condition) \
    while (!(condition)) sched_yield()

int clock_gettime(clockid_t clock, struct timespec *time) {
    static int callers_readings;
    /* Only a thread that is waiting for the others reads the clock so often. */
    if (caller == pthread_self() && arrived == 2 && ++callers_readings == 20) {
        is_stalled = true;
        AWAIT(may_go_on);
        seconds += 100;
    }
    *time = (struct timespec){seconds, 0};
    if (second_tasks == 2) may_go_on = true;
    return 0;
}

void model_opening(void) { caller = pthread_self(), seconds += 1; }

void model_first(void) {
    arrived++;
    AWAIT(arrived == 2);
    if (caller == pthread_self()) return;
    AWAIT(is_stalled);
    seconds += 2;
}

void model_second(void) { seconds += 4, second_tasks++; }

void model_closing(void) { seconds += 16; }
