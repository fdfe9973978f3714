/* Runs a plan. Workers never touch Lua and never allocate.
 *
 * An action counts as issued once its worker has handed all its steps to the device. On the host it
 * is then done; elsewhere its event says when, and the worker goes on without waiting. */
#include "pipeline/executor.h"

#include "base/clock.h"
#include "base/interrupt.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct {
    const NppPlan *plan;
    const NppProgram *program;
    const NppFeed *feeds;
    NppTiming *timings;
    bool interruptible;
    double started;

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t progress, idle;
    NppEvent **events; /* of each issued action; NULL on the host */
    bool *issued;
    int working;
    NppError *error;
    atomic_bool failed;
} Run;

/* One device's part in a run. Its events are used in order: one for the run's start, then two for
 * each action. */
typedef struct {
    Run *run;
    int index;
    NppDevice *device;
    int events_used;
    NppError error;
} Lane;

static NppDevice *device_at(const Run *run, int index) {
    return run->program->devices.items[index].device;
}

static char *buffer_address(const Run *run, int index, int micro_batch) {
    const NppBuffer *buffer = &run->program->buffers.items[index];
    size_t slot = buffer->pool < 0
                      ? 0
                      : run->plan->slots[micro_batch * run->program->pools.count + buffer->pool];
    char *address = device_at(run, buffer->device)->arena + slot + buffer->offset;
    return buffer->prefetched ? npp_next_block(address) : address;
}

static void *value_address(const Run *run, NppId value, int buffer, int micro_batch) {
    const NppGraph *graph = run->program->graph;
    return buffer ? buffer_address(run, buffer, micro_batch)
                  : npp_graph_value(graph, npp_graph_value(graph, value)->storage)->tensor->data;
}

static bool launch_node(Lane *lane, const NppStep *step, int micro_batch) {
    const Run *run = lane->run;
    const NppNode *node = &run->program->graph->nodes.items[step->node];
    NppLaunch launch =
        npp_program_launch(run->program, step->node, run->feeds[micro_batch].extents);
    for (int i = 0; i < NPP_MAX_INPUTS; i++) {
        if (node->in[i]) {
            launch.in[i].data = value_address(run, node->in[i], step->in[i], micro_batch);
        }
    }
    for (int i = 0; i < NPP_MAX_OUTPUTS && node->out[i]; i++) {
        launch.out[i].data = value_address(run, node->out[i], step->out[i], micro_batch);
    }
    if (step->workspace) {
        launch.workspace = buffer_address(run, step->workspace, micro_batch);
        launch.workspace_bytes = run->program->buffers.items[step->workspace].bytes;
    }
    return lane->device->backend->launch(lane->device->unit, &launch, &lane->error) ||
           npp_fail(&lane->error, "%s (%s): %s", npp_rules[node->op].name, node->where,
                    lane->error.message);
}

static size_t moved_bytes(const Run *run, const NppStep *step, int micro_batch) {
    return npp_type_bytes(&npp_graph_value(run->program->graph, step->value)->type,
                          run->feeds[micro_batch].extents);
}

/* The host memory that a step copies to its device; NULL if the sender has done the copying. */
static const void *host_source(const Run *run, const NppStep *step, int micro_batch) {
    const NppProgram *program = run->program;
    if (step->kind == NPP_STEP_RECEIVE) {
        const NppDevice *sender = device_at(run, program->segments[step->sender].device);
        return sender->backend->on_host ? buffer_address(run, step->in[0], micro_batch) : NULL;
    }
    for (int i = 0; i < program->inputs.count; i++) {
        if (program->inputs.items[i] == step->value) {
            return run->feeds[micro_batch].inputs[i];
        }
    }
    return npp_graph_value(program->graph, step->value)->tensor->data;
}

static bool run_step(Lane *lane, const NppStep *step, int micro_batch) {
    const Run *run = lane->run;
    const NppDevice *device = lane->device;
    if (step->kind == NPP_STEP_LAUNCH) {
        return launch_node(lane, step, micro_batch);
    }
    if (step->kind == NPP_STEP_PREFETCH) {
        const NppTensor *tensor = npp_graph_value(run->program->graph, step->value)->tensor;
        return npp_prefetcher_ask(device->prefetcher,
                                  buffer_address(run, step->out[0], micro_batch), tensor->offload,
                                  &lane->error);
    }
    if (step->kind == NPP_STEP_AWAIT) {
        return npp_prefetcher_await(device->prefetcher, &lane->error);
    }
    size_t bytes = moved_bytes(run, step, micro_batch);
    if (step->kind == NPP_STEP_OUTPUT) {
        return !bytes ||
               device->backend->read(device->unit, run->feeds[micro_batch].outputs[step->output],
                                     value_address(run, step->value, step->in[0], micro_batch),
                                     bytes, &lane->error);
    }
    const void *source = host_source(run, step, micro_batch);
    return !bytes || !source ||
           device->backend->write(device->unit, buffer_address(run, step->out[0], micro_batch),
                                  source, bytes, &lane->error);
}

static NppDevice *receiver_of(const Run *run, const NppStep *step) {
    return device_at(run, run->program->buffers.items[step->out[0]].device);
}

static bool send_value(Lane *lane, const NppStep *step, int micro_batch) {
    const Run *run = lane->run;
    size_t bytes = moved_bytes(run, step, micro_batch);
    return !bytes || lane->device->backend->send(lane->device->unit, receiver_of(run, step)->unit,
                                                 buffer_address(run, step->out[0], micro_batch),
                                                 buffer_address(run, step->in[0], micro_batch),
                                                 bytes, &lane->error);
}

/* Notes the time: at once on the host, and elsewhere as an event that is read after the run. */
static bool mark_time(Lane *lane, double *seconds) {
    const NppDevice *device = lane->device;
    *seconds = npp_clock_seconds() - lane->run->started;
    return device->backend->on_host ||
           device->backend->event_record(device->unit, device->events.items[lane->events_used++],
                                         &lane->error);
}

static bool may_go_on(Lane *lane) {
    if (lane->run->interruptible && npp_interrupt_pending()) {
        return npp_fail(&lane->error, NPP_INTERRUPTED);
    }
    return !atomic_load(&lane->run->failed);
}

static bool await_action(Lane *lane, int index) {
    Run *run = lane->run;
    pthread_mutex_lock(&run->lock);
    while (!run->issued[index] && !atomic_load(&run->failed)) {
        pthread_cond_wait(&run->progress, &run->lock);
    }
    NppEvent *event = run->events[index];
    pthread_mutex_unlock(&run->lock);
    if (!may_go_on(lane)) {
        return false;
    }
    const NppDevice *owner = device_at(run, run->plan->actions[index].device);
    const NppBackend *backend = owner->backend;
    return !event ||
           (backend == lane->device->backend
                ? backend->event_wait(lane->device->unit, event, &lane->error)
                : backend->event_sync(event, &lane->error)) ||
           npp_fail(&lane->error, "waiting for %s: %s", owner->name, lane->error.message);
}

static bool run_action(Lane *lane, int index) {
    Run *run = lane->run;
    const NppPlanned *planned = &run->plan->actions[index];
    const NppSegment *segment = &run->program->segments[planned->action.segment];
    const NppStep *steps = run->program->steps.items;
    int micro_batch = planned->action.micro_batch;
    bool ok = true;
    for (int i = 0; ok && i < planned->waits.count; i++) {
        ok = await_action(lane, planned->waits.items[i]);
    }
    ok = ok && mark_time(lane, &run->timings[index].start);
    for (int s = segment->first_step; ok && s < segment->end_step; s++) {
        ok = may_go_on(lane) && run_step(lane, &steps[s], micro_batch);
    }
    for (int i = 0; ok && i < segment->sends.count; i++) {
        ok = send_value(lane, &steps[segment->sends.items[i]], micro_batch);
    }
    if (!ok || !mark_time(lane, &run->timings[index].stop)) {
        return false;
    }
    pthread_mutex_lock(&run->lock);
    run->issued[index] = true;
    run->events[index] =
        lane->events_used ? lane->device->events.items[lane->events_used - 1] : NULL;
    pthread_cond_broadcast(&run->progress);
    pthread_mutex_unlock(&run->lock);
    return true;
}

/* Keeps the first failure's message, and wakes every worker that waits. */
static void fail_run(Lane *lane) {
    Run *run = lane->run;
    pthread_mutex_lock(&run->lock);
    if (!atomic_exchange(&run->failed, true)) {
        npp_error_set(run->error, "%s: %s", lane->device->name, lane->error.message);
    }
    pthread_cond_broadcast(&run->progress);
    pthread_mutex_unlock(&run->lock);
}

static void read_event_times(const Lane *lane) {
    const Run *run = lane->run;
    NppEvent **events = lane->device->events.items;
    double (*seconds)(NppEvent *, NppEvent *) = lane->device->backend->event_seconds;
    for (int i = 0, next = 1; i < run->plan->action_count; i++) {
        if (run->plan->actions[i].device == lane->index) {
            run->timings[i] =
                (NppTiming){seconds(events[0], events[next]), seconds(events[0], events[next + 1])};
            next += 2;
        }
    }
}

static void work(void *argument) {
    Lane *lane = argument;
    Run *run = lane->run;
    const NppDevice *device = lane->device;
    double unused = 0;
    NppShare share = run->program->devices.items[lane->index].share;
    bool ok = device->backend->begin(device->unit, share, &lane->error) && mark_time(lane, &unused);
    for (int i = 0; ok && i < run->plan->action_count; i++) {
        ok = run->plan->actions[i].device != lane->index || run_action(lane, i);
    }
    if (!ok) {
        fail_run(lane);
        npp_prefetcher_cancel(device->prefetcher);
    }
    if (!device->backend->finish(device->unit, &lane->error)) {
        fail_run(lane);
    } else if (ok && !device->backend->on_host) {
        read_event_times(lane);
    }
    pthread_mutex_lock(&run->lock);
    run->working--;
    pthread_cond_signal(&run->idle);
    pthread_mutex_unlock(&run->lock);
}

/* Everything that can be refused or must be allocated, before any worker starts. */
static bool prepare(const Run *run, NppError *error) {
    const NppProgram *program = run->program;
    for (int i = 0; i < program->bindings.count; i++) {
        const NppBinding *binding = &program->bindings.items[i];
        if (!npp_tensor_is_filled(binding->tensor) || binding->tensor->device != binding->device) {
            return npp_fail(error, "a tensor has been closed or moved, or is a weight that "
                                   "parameter:load() has not read");
        }
    }
    for (int s = 0; s < program->segment_count; s++) {
        const NppSegment *segment = &program->segments[s];
        for (int i = 0; i < segment->sends.count; i++) {
            NppDevice *receiver = receiver_of(run, &program->steps.items[segment->sends.items[i]]);
            if (!npp_device_connect(device_at(run, segment->device), receiver, error)) {
                return false;
            }
        }
    }
    for (int d = 0; d < program->devices.count; d++) {
        int events = 1;
        for (int i = 0; i < run->plan->action_count; i++) {
            events += run->plan->actions[i].device == d ? 2 : 0;
        }
        NppDevice *device = device_at(run, d);
        if (!npp_device_reserve(device, run->plan->arena_bytes[d], events, error)) {
            return false;
        }
        if (program->devices.items[d].prefetches && !device->prefetcher) {
            device->prefetcher = npp_prefetcher_new(device->unit, error);
            if (!device->prefetcher) {
                return npp_device_fail(device, error);
            }
        }
    }
    return true;
}

static void run_lanes(Run *run, Lane *lanes) {
    int count = run->program->devices.count;
    pthread_mutex_init(&run->lock, NULL);
    pthread_cond_init(&run->progress, NULL);
    pthread_cond_init(&run->idle, NULL);
    run->working = count;
    run->started = npp_clock_seconds();
    for (int d = 0; d < count; d++) {
        lanes[d] = (Lane){.run = run, .index = d, .device = device_at(run, d)};
        npp_worker_start(lanes[d].device->worker, work, &lanes[d]);
    }
    pthread_mutex_lock(&run->lock);
    while (run->working > 0) {
        pthread_cond_wait(&run->idle, &run->lock);
    }
    pthread_mutex_unlock(&run->lock);
    pthread_cond_destroy(&run->idle);
    pthread_cond_destroy(&run->progress);
    pthread_mutex_destroy(&run->lock);
}

bool npp_executor_run(const NppPlan *plan, const NppFeed *feeds, bool interruptible,
                      NppTiming *timings, NppError *error) {
    size_t actions = (size_t)plan->action_count;
    Run run = {.plan = plan,
               .program = plan->program,
               .feeds = feeds,
               .timings = timings,
               .interruptible = interruptible,
               .events = npp_zeroed(actions, sizeof(void *), error),
               .issued = npp_zeroed(actions, sizeof(bool), error),
               .error = error};
    Lane *lanes = npp_zeroed((size_t)plan->program->devices.count, sizeof *lanes, error);
    bool ok = run.events && run.issued && lanes && prepare(&run, error);
    if (ok) {
        run_lanes(&run, lanes);
        ok = !atomic_load(&run.failed);
    }
    free(lanes);
    free(run.issued);
    free(run.events);
    return ok;
}
