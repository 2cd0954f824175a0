/* Starting the agent from inside someone else's process, without that process noticing. */
#pragma once

/* Starts `uroce agent` on @listener, detached. Returns 0, or a negative errno that it has logged.
 */
int spawn_agent(const char *fabric, int listener);
