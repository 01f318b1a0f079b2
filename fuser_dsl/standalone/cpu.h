/* The host for the CPU: scratch memory from the C library, and a pool of threads. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "threads.h"

enum { MOST_THREADS = 256, SPINS = 2000 };

struct session { int unused; };

static int open_session(struct session *session, int device) {
    if (IS_SUPPORTED) return 0;
    return fail("RuntimeError", "it was exported for " ARCH ", whose instructions this CPU lacks.");
}

static void close_session(struct session *session) {}

static int allocate(struct session *session, integer bytes, int zeroed, char **memory) {
    if (posix_memalign((void **)memory, 64, greatest(1, bytes)))
        return fail("MemoryError", "cannot allocate %lld bytes of scratch memory.", bytes);
    if (zeroed) memset(*memory, 0, bytes);
    return 0;
}

static void release(struct session *session, char **memory) {
    free(*memory);
    *memory = NULL;
}

/* The caller is member 0. Others look for the next job for a moment, and then sleep. */
static struct pool {
    pthread_mutex_t in_use, sleeping;
    pthread_cond_t changed;
    pthread_t members[MOST_THREADS];
    int size;
    struct job job; /* one with no task ends the members */
    atomic_uint begun, finished; /* jobs */
    atomic_int working;
} pool;

static void wait_for(atomic_uint *counter, unsigned value) {
    for (int spin = 0; spin < SPINS && *counter != value; spin++) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    if (*counter == value) return;
    pthread_mutex_lock(&pool.sleeping);
    while (*counter != value) pthread_cond_wait(&pool.changed, &pool.sleeping);
    pthread_mutex_unlock(&pool.sleeping);
}

static unsigned advance(atomic_uint *counter) {
    pthread_mutex_lock(&pool.sleeping);
    unsigned value = ++*counter;
    pthread_mutex_unlock(&pool.sleeping);
    pthread_cond_broadcast(&pool.changed);
    return value;
}

static void finish_share(int member) {
    do_share(&pool.job, member, pool.size);
    if (--pool.working == 0) advance(&pool.finished);
}

static void *serve(void *member) {
    for (unsigned job = 1;; job++) {
        wait_for(&pool.begun, job);
        if (!pool.job.task) return NULL;
        finish_share((intptr_t)member);
    }
}

static void start_pool(void) {
    const char *asked = getenv("OMP_NUM_THREADS");
    int wanted = asked ? atoi(asked) : 0;
    cpu_set_t cores;
    if (wanted < 1 && !sched_getaffinity(0, sizeof cores, &cores)) wanted = CPU_COUNT(&cores);
    for (pool.size = 1; pool.size < least(wanted, MOST_THREADS); pool.size++)
        if (pthread_create(&pool.members[pool.size], NULL, serve, (void *)(intptr_t)pool.size)) break;
}

/* A forked process has none of the threads, and starts its own. */
static void forget_pool(void) {
    pool = (struct pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void prepare_pool(void) {
    forget_pool();
    pthread_atfork(NULL, NULL, forget_pool);
}

__attribute__((destructor)) static void stop_pool(void) {
    if (pthread_mutex_trylock(&pool.in_use)) return; /* the process is exiting during a call */
    pool.job.task = NULL;
    advance(&pool.begun);
    for (int member = 1; member < pool.size; member++) pthread_join(pool.members[member], NULL);
}

static int launch(task_function task, void *data, int tasks) {
    struct job job = {task, data};
    if (fuser_dsl_openmp.parallel) return launch_on_openmp(task, data, tasks);
    if (pthread_mutex_trylock(&pool.in_use)) { /* another call has the other cores */
        do_share(&job, 0, 1);
        return 0;
    }
    if (!pool.size) start_pool();
    pool.job = job;
    pool.working = pool.size;
    unsigned number = advance(&pool.begun);
    finish_share(0);
    wait_for(&pool.finished, number);
    pthread_mutex_unlock(&pool.in_use);
    return 0;
}

PRIVATE int (*__TVMBackendParallelLaunch)(task_function, void *, int) = launch;
