/* Binding an id, listening, and resolving its address and route. All of this needs the lock. */
#pragma once

#include "api/rdmacm/cma.h"

/* An AF_INET or AF_INET6 address in the form of a GID. Returns its port, or a negative errno. */
int cma_parse_address(const struct sockaddr *socket, struct in6_addr *address);

/* Tells the agents a bound id's options for its address. */
int cma_set_place_flags(struct cma_id *id);

/* Gives an id that was made for a request the device, addresses and route of that request. */
void cma_adopt_route(struct cma_id *id, struct cma_device *device, const struct cm_notice *request);

/* The attributes of an address handle for the id's route. */
struct ibv_ah_attr cma_ah_attr(const struct cma_id *id);
