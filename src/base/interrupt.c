/* The Ctrl-C flag. */
#include "base/interrupt.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

static atomic_bool pending, held, terminated;

bool npp_interrupt_raise(void) {
    return atomic_exchange(&pending, true);
}

bool npp_interrupt_pending(void) {
    return atomic_load(&pending) && !atomic_load(&held);
}

bool npp_interrupt_take(void) {
    return !atomic_load(&held) && atomic_exchange(&pending, false);
}

bool npp_interrupt_hold(bool hold) {
    return atomic_exchange(&held, hold);
}

bool npp_interrupt_waiting(void) {
    return atomic_load(&pending);
}

/* Launchers and job schedulers often send it twice, so a second one does no more than the first. */
static void on_termination(int number) {
    (void)number;
    atomic_store(&terminated, true);
    atomic_store(&pending, true);
}

/* The Ctrl-C that stops a run also ends the `tee` that it writes to, and the run has yet to save.
 * Unlike SIG_IGN, a handler is not passed on to the programs that a script starts. */
static void on_closed_pipe(int number) {
    (void)number;
}

void npp_interrupt_catch_termination(bool wanted) {
    static int depth;
    static struct sigaction before, pipe_before;
    struct sigaction action = {.sa_handler = on_termination, .sa_flags = SA_RESTART};
    if (wanted && depth++ == 0) {
        sigaction(SIGTERM, &action, &before);
        action.sa_handler = on_closed_pipe;
        sigaction(SIGPIPE, &action, &pipe_before);
    } else if (!wanted && --depth == 0) {
        sigaction(SIGTERM, &before, NULL);
        sigaction(SIGPIPE, &pipe_before, NULL);
    }
}

bool npp_interrupt_terminated(void) {
    return atomic_load(&terminated);
}
