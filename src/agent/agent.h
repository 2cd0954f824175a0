/* The agent: kernel and firmware for one user's processes on one host and fabric. */
#pragma once

#include "base/settings.h"

/*
 * Serves until SIGINT or SIGTERM. With @listener -1 it binds the fabric's socket itself. Otherwise
 * it was started on demand with that socket, and also ends soon after the last process has left.
 * Returns 0, or a negative errno that it has logged.
 */
int agent_run(const struct settings *settings, int listener);
