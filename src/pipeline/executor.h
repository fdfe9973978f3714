/* The one executor: training, evaluation, generation, the optimizer and the REPL all run here. */
#ifndef NPP_EXECUTOR_H
#define NPP_EXECUTOR_H

#include "pipeline/plan.h"

/* The host's side of one micro-batch. The caller owns the memory. */
typedef struct {
    int64_t extents[NPP_MAX_EXTENTS + 1]; /* from 1; none above its capacity */
    const void **inputs;                  /* as the program lists them */
    void **outputs; /* likewise; those of other ranks' devices stay unwritten */
} NppFeed;

/* When an action ran, in seconds since the run began. */
typedef struct {
    double start, stop;
} NppTiming;

/* One of the plans that a run runs at once. All is borrowed. Jobs that share a device take turns on
 * it, by their simulated clocks, and each has a part of its arena. */
typedef struct {
    const NppPlan *plan; /* NULL for a job that other ranks run without this one */
    const NppFeed *feeds;
    NppTiming *timings; /* one for each action */
    double *step_stops; /* [micro-batch][step], on the same clock; NULL to leave steps untimed */
} NppJob;

typedef struct NppRun NppRun;

/* The message of a run that another rank's failure has stopped. */
#define NPP_FAILED_ELSEWHERE "another rank has failed"

/* Does all that can be refused or must be allocated. With `with_ranks`, every rank makes the same
 * run, and they must have made sure of that before it is executed. */
NppRun *npp_run_new(const NppJob *jobs, int count, bool with_ranks, NppError *error);
void npp_run_free(NppRun *run);

/* Runs it, once, with one worker for each device, and returns when all are idle again. The first
 * failure stops them all, on all ranks, and so does Ctrl-C if `interruptible`. */
bool npp_run_execute(NppRun *run, bool interruptible, NppError *error);
/* When it was executed, by npp_clock_seconds. */
double npp_run_started(const NppRun *run);

#endif
