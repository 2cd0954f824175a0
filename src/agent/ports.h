/* rdma_cm's port spaces. They have nothing to do with the host's TCP and UDP ports. */
#pragma once

#include "carrier/cm_line.h"

#define PORT_BUCKETS 1024

struct port_binding {
	struct list node; /* Empty while it is not bound. */
	struct cm_place place;
	bool is_listening;
	bool hears_network;
};

struct ports {
	struct list buckets[PORT_BUCKETS];
};

void ports_init(struct ports *ports);

/*
 * Takes binding->place, and picks its port if that is zero. As in Linux, a clash gives -EADDRINUSE,
 * or -EADDRNOTAVAIL if it is with or by a wildcard.
 */
int ports_bind(struct ports *ports, struct port_binding *binding);

/* A listener shares its place with no other binding, whatever their flags. */
int ports_listen(struct ports *ports, struct port_binding *binding);

/* The listener that gets a request, or NULL. */
struct port_binding *ports_find(struct ports *ports, uint64_t service,
				const struct in6_addr *address, bool from_network);
