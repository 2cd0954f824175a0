/* Connecting and disconnecting. */
#pragma once

#include "api/rdmacm/cma.h"

/*
 * Needs the lock. Turns the event's notice into what the program sees, and does what goes with it:
 * makes an id for a request, or moves the QP. False if the program is not to see it.
 */
bool cma_interpret_notice(struct cma_event *event);
