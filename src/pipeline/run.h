/* A run's state, as its three parts share it: run.c sets it up, executor.c does the devices' work,
 * and relay.c talks to the other ranks.
 *
 * An action counts as issued once its worker has handed all its steps to the device. On the host it
 * is then done; elsewhere its event says when, and the worker goes on without waiting. Another
 * rank's action counts as issued once word has come that it is done. */
#ifndef NPP_RUN_H
#define NPP_RUN_H

#include "pipeline/executor.h"
#include "pipeline/tasks.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct {
    NppJob job;
    const NppProgram *program;
    size_t *bases;     /* for each of the program's devices: where its part of the arena starts */
    bool *issued;      /* of each action; the run's lock guards it and the events */
    NppEvent **events; /* NULL on the host, and for other ranks */
} NppJobState;

typedef struct {
    int job, action;
    int start; /* on the job's simulated clock */
} NppTurn;

/* One device's part in a run. Its events are used in order: one for the run's start, then two for
 * each action, and one for each step that is timed. */
typedef struct {
    NppRun *run;
    NppDevice *device;
    NppShare share;
    size_t arena_bytes;
    NPP_LIST(NppTurn) turns;
    bool tells;     /* another rank waits for one of its actions */
    NppTasks tasks; /* of a GPU */
    int events_used;
    double **times; /* where each event's time goes, once the run is over */
    NppError error; /* of its worker */
} NppLane;

struct NppRun {
    int job_count;
    NppJobState *jobs;
    NPP_LIST(NppLane) lanes; /* of this rank's devices */
    bool with_ranks, interruptible;
    double started;

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t progress, idle;
    int working; /* threads */
    NppError failure;
    atomic_bool failed;
};

static inline NppDevice *npp_job_device(const NppJobState *state, int index) {
    return state->program->devices.items[index].device;
}

/* Of a step that receives. */
NppDevice *npp_job_sender(const NppJobState *state, const NppStep *step);
NppDevice *npp_job_receiver(const NppJobState *state, const NppStep *step);
size_t npp_job_moved_bytes(const NppJobState *state, const NppStep *step, int micro_batch);
char *npp_job_address(const NppJobState *state, int buffer, int micro_batch);

/* Calls `visit` on both ends of every value that is sent, in an order that all ranks share. */
bool npp_run_each_send(const NppRun *run, bool (*visit)(NppDevice *, NppDevice *, NppError *),
                       NppError *error);

void npp_run_note_issued(NppRun *run, NppTurn turn, NppEvent *event);
/* Waits until the action is issued, and gives its event. False if the run has failed. */
bool npp_run_await(NppRun *run, NppTurn turn, NppEvent **event);
/* Keeps the first failure's message, and wakes every thread that waits. `device` may be NULL. */
void npp_run_fail(NppRun *run, const NppDevice *device, const NppError *error);
/* The last thing that each of the run's threads does. */
void npp_run_leave(NppRun *run);

/* relay.c */

/* Connects the routes to other ranks. */
bool npp_relay_connect(const NppRun *run, NppError *error);
/* A courier's task, given a lane: sends off each action's results once it is done. */
void npp_relay_send(void *lane);
/* Tells the other ranks that this one will send no more, and whether it has failed. */
void npp_relay_sign_off(NppRun *run);
/* Takes in what they send, even after a failure, until they all have signed off. */
void npp_relay_receive(NppRun *run);

#endif
