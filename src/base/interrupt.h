/* Ctrl-C. The launcher's signal handler raises the flag, long waits in the engine poll it and
 * fail with NPP_INTERRUPTED, and whoever turns it into a Lua error takes it down. */
#ifndef NPP_INTERRUPT_H
#define NPP_INTERRUPT_H

#include <stdbool.h>

#define NPP_INTERRUPTED "interrupted"

/* Safe in a signal handler. Returns whether the flag was already up. */
bool npp_interrupt_raise(void);
bool npp_interrupt_pending(void);
/* Takes the flag down, and returns whether it was up. */
bool npp_interrupt_take(void);

/* While it is held, the flag stays as it is, and seems down to the two calls above. Returns whether
 * it was held before. */
bool npp_interrupt_hold(bool hold);
/* Whether the flag is up, held or not. */
bool npp_interrupt_waiting(void);

/* Makes SIGTERM raise the flag too and SIGPIPE do nothing, or gives them back the actions that they
 * had. Calls nest. */
void npp_interrupt_catch_termination(bool wanted);
/* Whether a SIGTERM has been caught. */
bool npp_interrupt_terminated(void);

#endif
