/* The threads that decode, and their queue. They start with the first job, and never end. */
#include "media/jobs.h"

#include "base/list.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/queue.h>

enum { CORES_PER_THREAD = 4, MOST_THREADS = 4 };

struct NppMediaJob {
    TAILQ_ENTRY(NppMediaJob) link;
    enum { IDLE, QUEUED, RUNNING, DONE } state; /* under the lock */
    NppRecipe recipe;
    float *values; /* NULL after a failure */
    NppError error;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t queued = PTHREAD_COND_INITIALIZER;
static pthread_cond_t finished = PTHREAD_COND_INITIALIZER;
static TAILQ_HEAD(, NppMediaJob) queue = TAILQ_HEAD_INITIALIZER(queue);

/* Called with the lock, which it lets go of meanwhile. */
static void run(NppMediaJob *job) {
    if (job->state == QUEUED) {
        TAILQ_REMOVE(&queue, job, link);
    }
    job->state = RUNNING;
    pthread_mutex_unlock(&lock);
    job->values = npp_zeroed(npp_recipe_count(&job->recipe), sizeof(float), &job->error);
    if (job->values && !npp_recipe_follow(&job->recipe, job->values, &job->error)) {
        free(job->values);
        job->values = NULL;
    }
    pthread_mutex_lock(&lock);
    job->state = DONE;
    pthread_cond_broadcast(&finished);
}

static void *serve(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        while (TAILQ_EMPTY(&queue)) {
            pthread_cond_wait(&queued, &lock);
        }
        run(TAILQ_FIRST(&queue));
    }
    return unused;
}

int npp_media_thread_count(void) {
    cpu_set_t cores;
    int count =
        sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores) / CORES_PER_THREAD;
    return 1 + (count < 1 ? 1 : count > MOST_THREADS ? MOST_THREADS : count);
}

/* If none starts, each job is done by the thread that waits for it. */
static void start_threads(void) {
    sigset_t all; /* signals must reach the thread that runs Lua */
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    for (int i = 1; i < npp_media_thread_count(); i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, NULL) == 0) {
            pthread_detach(thread);
        }
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool own(char **text) {
    bool is_absent = !*text;
    *text = is_absent ? NULL : strdup(*text);
    return is_absent || *text;
}

NppMediaJob *npp_media_job_new(const NppRecipe *recipe, bool in_background, NppError *error) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    NppMediaJob *job = npp_zeroed(1, sizeof *job, error);
    if (!job) {
        return NULL;
    }
    job->recipe = *recipe;
    if (own(&job->recipe.path) + own(&job->recipe.header) + own(&job->recipe.font) != 3) {
        npp_media_job_free(job);
        npp_error_set(error, "not enough memory");
        return NULL;
    }
    if (in_background) {
        pthread_once(&started, start_threads);
        pthread_mutex_lock(&lock);
        job->state = QUEUED;
        TAILQ_INSERT_TAIL(&queue, job, link);
        pthread_cond_signal(&queued);
        pthread_mutex_unlock(&lock);
    }
    return job;
}

const float *npp_media_job_wait(NppMediaJob *job, size_t *count, NppError *error) {
    pthread_mutex_lock(&lock);
    if (job->state == IDLE || job->state == QUEUED) {
        run(job);
    }
    while (job->state != DONE) {
        pthread_cond_wait(&finished, &lock);
    }
    pthread_mutex_unlock(&lock);
    *count = npp_recipe_count(&job->recipe);
    *error = job->error;
    return job->values;
}

bool npp_media_job_is_done(NppMediaJob *job) {
    pthread_mutex_lock(&lock);
    bool is_done = job->state == DONE;
    pthread_mutex_unlock(&lock);
    return is_done;
}

void npp_media_job_free(NppMediaJob *job) {
    pthread_mutex_lock(&lock);
    if (job->state == QUEUED) {
        TAILQ_REMOVE(&queue, job, link);
    }
    while (job->state == RUNNING) {
        pthread_cond_wait(&finished, &lock);
    }
    pthread_mutex_unlock(&lock);
    free(job->recipe.path);
    free(job->recipe.header);
    free(job->recipe.font);
    free(job->values);
    free(job);
}
