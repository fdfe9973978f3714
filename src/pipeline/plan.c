/* Checks a schedule by simulating it, and hands out slots by the simulated times.
 *
 * Every wait that is added points back in simulated time, so a run cannot deadlock. */
#include "pipeline/plan.h"

/* Ticks for which a slot rests before another device may take it. Real stages are less regular than
 * simulated ones, and with no rest a sender would often wait for its receiver. */
enum { SLOT_REST = 2 };

static int *place_of(const NppPlan *plan, int segment, int micro_batch) {
    return &plan->places[micro_batch * plan->program->segment_count + segment];
}

typedef struct {
    char text[64];
} Name;

static Name name_action(const NppPlan *plan, NppAction action) {
    Name name;
    bool backward = action.segment >= plan->program->stage_count;
    (void)snprintf(name.text, sizeof name.text, "%s of stage %d, micro-batch %d",
                   backward ? "backward" : "forward",
                   1 + npp_program_segment(plan->program, action.segment, backward),
                   1 + action.micro_batch);
    return name;
}

static bool index_actions(NppPlan *plan, const NppAction *actions, NppError *error) {
    int segments = plan->program->segment_count;
    for (int i = 0; i < plan->micro_batch_count * segments; i++) {
        plan->places[i] = -1;
    }
    for (int i = 0; i < plan->action_count; i++) {
        int *place = place_of(plan, actions[i].segment, actions[i].micro_batch);
        if (*place >= 0) {
            return npp_fail(error, "the schedule has the %s twice",
                            name_action(plan, actions[i]).text);
        }
        *place = i;
        plan->actions[i].action = actions[i];
        plan->actions[i].device = plan->program->segments[actions[i].segment].device;
        plan->actions[i].start = -1;
    }
    for (int i = 0; i < plan->micro_batch_count * segments; i++) {
        if (plan->places[i] < 0) {
            return npp_fail(error, "the schedule lacks the %s",
                            name_action(plan, (NppAction){i % segments, i / segments}).text);
        }
    }
    return true;
}

/* The action whose results this one needs, or -1. */
static int predecessor(const NppPlan *plan, NppAction action) {
    return plan->program->segments[action.segment].follows
               ? *place_of(plan, action.segment - 1, action.micro_batch)
               : -1;
}

static int rank_of(const NppPlan *plan, int action) {
    return plan->program->devices.items[plan->actions[action].device].device->rank;
}

static bool add_wait(NppPlan *plan, int waiter, int awaited, NppError *error) {
    if (awaited < 0 || plan->actions[awaited].device == plan->actions[waiter].device) {
        return true;
    }
    NppPlanned *earlier = &plan->actions[awaited];
    int rank = rank_of(plan, waiter);
    bool knows = rank == rank_of(plan, awaited);
    for (int i = 0; i < earlier->told.count; i++) {
        knows = knows || earlier->told.items[i] == rank;
    }
    return npp_list_push(&plan->actions[waiter].waits, awaited, error) &&
           (knows || npp_list_push(&earlier->told, rank, error));
}

/* Within a rank, an action that follows a sender's also follows its sends. Between ranks, news can
 * overtake data by way of a third, so a receiver waits for word from the sender itself. */
static bool await_senders(NppPlan *plan, NppError *error) {
    const NppProgram *program = plan->program;
    for (int sender = 0; sender < plan->action_count; sender++) {
        NppAction action = plan->actions[sender].action;
        const NppSegment *segment = &program->segments[action.segment];
        for (int i = 0, reader = action.segment, last = -1; i < segment->sends.count; i++) {
            while (program->segments[reader].end_step <= segment->sends.items[i]) {
                reader++;
            }
            int receiver = *place_of(plan, reader, action.micro_batch);
            if (receiver != last && rank_of(plan, receiver) != rank_of(plan, sender) &&
                !add_wait(plan, receiver, sender, error)) {
                return false;
            }
            last = receiver;
        }
    }
    return true;
}

/* Moves `*next` to the device's first action that has not started; false if there is none. */
static bool advance(const NppPlan *plan, int device, int *next) {
    while (*next < plan->action_count &&
           (plan->actions[*next].device != device || plan->actions[*next].start >= 0)) {
        ++*next;
    }
    return *next < plan->action_count;
}

static bool report_deadlock(const NppPlan *plan, const int *next, NppError *error) {
    npp_error_set(error, "the schedule would deadlock:");
    for (int d = 0; d < plan->program->devices.count; d++) {
        if (next[d] < plan->action_count) {
            NppAction stuck = plan->actions[next[d]].action;
            npp_error_set(error, "%s\n  %s: the %s waits for the %s", error->message,
                          plan->program->devices.items[d].device->name,
                          name_action(plan, stuck).text,
                          name_action(plan, plan->actions[predecessor(plan, stuck)].action).text);
        }
    }
    return false;
}

/* Sets every start, and lists the actions in that order. */
static bool simulate(NppPlan *plan, int *order, NppError *error) {
    int next[NPP_MAX_DEVICES] = {0};
    for (int started = 0, tick = 0; started < plan->action_count; tick++) {
        int before = started;
        for (int d = 0; d < plan->program->devices.count; d++) {
            if (!advance(plan, d, &next[d])) {
                continue;
            }
            int needed = predecessor(plan, plan->actions[next[d]].action);
            if (needed >= 0 &&
                (plan->actions[needed].start < 0 || plan->actions[needed].start == tick)) {
                continue;
            }
            plan->actions[next[d]].start = tick;
            order[started++] = next[d];
            if (!add_wait(plan, next[d], needed, error)) {
                return false;
            }
        }
        if (started == before) {
            return report_deadlock(plan, next, error);
        }
    }
    return true;
}

static bool may_follow(const NppPlanned *taker, const NppPlanned *leaver) {
    return taker->start > leaver->start + (taker->device == leaver->device ? 0 : SLOT_REST);
}

/* `leavers` is scratch: for each slot, the action after which it is free. */
static bool assign_slots(NppPlan *plan, int index, const int *order, int *leavers,
                         NppError *error) {
    const NppPool *pool = &plan->program->pools.items[index];
    size_t *arena = &plan->arena_bytes[pool->device];
    int slot_count = 0;
    for (int i = 0; i < plan->action_count; i++) {
        const NppPlanned *taker = &plan->actions[order[i]];
        if (taker->action.segment != pool->first_segment) {
            continue;
        }
        int slot = 0;
        while (slot < slot_count && !may_follow(taker, &plan->actions[leavers[slot]])) {
            slot++;
        }
        if (slot == slot_count) {
            slot_count++;
        } else if (!add_wait(plan, order[i], leavers[slot], error)) {
            return false;
        }
        int micro_batch = taker->action.micro_batch;
        leavers[slot] = *place_of(plan, pool->last_segment, micro_batch);
        plan->slots[micro_batch * plan->program->pools.count + index] =
            *arena + (size_t)slot * pool->bytes;
    }
    *arena += (size_t)slot_count * pool->bytes;
    return true;
}

NppPlan *npp_plan_new(const NppProgram *program, int micro_batch_count, const NppAction *actions,
                      int action_count, NppError *error) {
    NppPlan *plan = npp_zeroed(1, sizeof *plan, error);
    if (!plan) {
        return NULL;
    }
    size_t micro_batches = (size_t)micro_batch_count;
    *plan = (NppPlan){
        .program = program,
        .micro_batch_count = micro_batch_count,
        .action_count = action_count,
        .actions = npp_zeroed((size_t)action_count, sizeof(NppPlanned), error),
        .places = npp_zeroed(micro_batches * (size_t)program->segment_count, sizeof(int), error),
        .slots = npp_zeroed(micro_batches * (size_t)program->pools.count, sizeof(size_t), error)};
    for (int d = 0; d < program->devices.count; d++) {
        plan->arena_bytes[d] = program->devices.items[d].scratch_bytes;
    }
    int *order = npp_zeroed((size_t)action_count + micro_batches, sizeof *order, error);
    bool ok = plan->actions && plan->places && plan->slots && order &&
              index_actions(plan, actions, error) && simulate(plan, order, error) &&
              await_senders(plan, error);
    for (int pool = 0; ok && pool < program->pools.count; pool++) {
        ok = assign_slots(plan, pool, order, order + action_count, error);
    }
    free(order);
    if (!ok) {
        npp_plan_free(plan);
        return NULL;
    }
    return plan;
}

NppPlan *npp_plan_new_leg(const NppProgram *program, int action_count, NppError *error) {
    NppPlan *leg = npp_zeroed(1, sizeof *leg, error);
    if (!leg) {
        return NULL;
    }
    *leg = (NppPlan){.program = program,
                     .micro_batch_count = 1,
                     .action_count = action_count,
                     .actions = npp_zeroed((size_t)action_count, sizeof(NppPlanned), error),
                     .homes = npp_zeroed((size_t)program->pools.count + 1, sizeof(char *), error)};
    for (int d = 0; d < program->devices.count; d++) {
        leg->arena_bytes[d] = program->devices.items[d].scratch_bytes;
    }
    if (!leg->actions || !leg->homes) {
        npp_plan_free(leg);
        return NULL;
    }
    return leg;
}

bool npp_plan_house_pool(NppPlan *leg, int pool, const NppTensor *home, NppError *error) {
    const NppPool *wanted = &leg->program->pools.items[pool];
    leg->homes[pool] = home->data;
    return (home->data && home->device == leg->program->devices.items[wanted->device].device &&
            npp_tensor_bytes(home) >= wanted->bytes) ||
           npp_fail(error, "pool %d does not fit the tensor that it is given", pool + 1);
}

void npp_plan_free(NppPlan *plan) {
    for (int i = 0; plan->actions && i < plan->action_count; i++) {
        free(plan->actions[i].waits.items);
        free(plan->actions[i].told.items);
        free(plan->actions[i].awaited.items);
    }
    free(plan->actions);
    free(plan->places);
    free(plan->slots);
    free((void *)plan->homes);
    free(plan);
}
