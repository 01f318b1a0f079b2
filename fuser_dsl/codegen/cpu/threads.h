/* Runs a kernel's parallel loop on an OpenMP pool that the loader of the library names. */

struct team { void *unused; int size; };
typedef int (*task_function)(int member, struct team *, void *data);
struct job { task_function task; void *data; };

struct {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread_num)(void), (*num_threads)(void), (*max_threads)(void);
} fuser_dsl_openmp;

static void do_share(const struct job *job, int member, int size) {
    struct team team = {0, size};
    job->task(member, &team, job->data);
    __sync_synchronize(); /* publishes non-temporal stores */
}

static void openmp_member(void *job) {
    do_share(job, fuser_dsl_openmp.thread_num(), fuser_dsl_openmp.num_threads());
}

static int launch_on_openmp(task_function task, void *data, int tasks) {
    struct job job = {task, data};
    if (fuser_dsl_openmp.max_threads() == 1) do_share(&job, 0, 1); /* safe in a forked worker */
    else fuser_dsl_openmp.parallel(openmp_member, &job, 0, 0);
    return 0;
}
