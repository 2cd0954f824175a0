/* Keeps a nic's GID table and MTU in step with the host's addresses. */
#pragma once

#include "device/nic.h"

/* Reads the table for the first time. Returns a descriptor to poll, or a negative errno. */
int address_watch_open(struct nic *nic);

/* Raises IBV_EVENT_GID_CHANGE if the table has changed. Says whether anything may have. Needs
 * nic->lock. */
bool address_watch_refresh(int fd, struct nic *nic);
