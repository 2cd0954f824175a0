/* Which device and which of its addresses lead where. All of this needs the lock. */
#pragma once

#include "api/rdmacm/cma.h"

struct cma_route {
	struct cma_device *device; /* NULL until it is chosen. */
	struct in6_addr source; /* A wildcard until it is chosen. */
	struct in6_addr destination;
	uint32_t scope; /* The interface of a link-local destination. */
	bool is_looped;
};

/* The device on which @address can be bound. -EADDRNOTAVAIL if there is none. */
int cma_find_owner(const struct in6_addr *address, struct cma_device **device);

/* Chooses what is still open, among the devices at which @id is bound, if it is. Sends nothing. */
int cma_find_route(const struct cma_id *id, struct cma_route *route);

/* The slot of the GID that stands for a local address. Not each loopback address has its own. */
uint8_t cma_gid_index(const struct gid_table *gids, const struct in6_addr *address);
