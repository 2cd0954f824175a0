#include "agent/ports.h"

#include <errno.h>

#include "base/ip.h"
#include "base/random.h"

/* Linux's default range. */
#define EPHEMERAL_FIRST 32768
#define EPHEMERAL_COUNT 28232

void ports_init(struct ports *ports)
{
	for (size_t i = 0; i < PORT_BUCKETS; i++)
		list_init(&ports->buckets[i]);
}

static struct list *bucket_of(struct ports *ports, uint16_t port)
{
	return &ports->buckets[port % PORT_BUCKETS];
}

static int clash(const struct cm_place *a, const struct cm_place *b)
{
	uint32_t shared_flags = a->flags & b->flags;

	if (a->space != b->space || a->port != b->port || (shared_flags & CM_PLACE_REUSES))
		return 0;
	if ((shared_flags & CM_PLACE_ONE_FAMILY) && ip_is_v4(&a->address) != ip_is_v4(&b->address))
		return 0;
	if (ip_is_wildcard(&a->address) || ip_is_wildcard(&b->address))
		return -EADDRNOTAVAIL;
	return ip_equal(&a->address, &b->address) ? -EADDRINUSE : 0;
}

/* Checks the binding's place, as if it had only @flags of its own. */
static int check(struct ports *ports, const struct port_binding *binding, uint32_t flags)
{
	struct cm_place place = binding->place;

	place.flags &= flags;
	list_for_each(struct port_binding, other, bucket_of(ports, place.port), node) {
		int error = other == binding ? 0 : clash(&place, &other->place);

		if (error)
			return error;
	}
	return 0;
}

static int pick_port(struct ports *ports, struct port_binding *binding)
{
	uint32_t start = random_u64() % EPHEMERAL_COUNT;

	for (uint32_t i = 0; i < EPHEMERAL_COUNT; i++) {
		binding->place.port = EPHEMERAL_FIRST + (start + i) % EPHEMERAL_COUNT;
		if (!check(ports, binding, 0))
			return 0;
	}
	return -EADDRNOTAVAIL;
}

int ports_bind(struct ports *ports, struct port_binding *binding)
{
	int error =
		binding->place.port ? check(ports, binding, UINT32_MAX) : pick_port(ports, binding);

	if (!error)
		list_append(bucket_of(ports, binding->place.port), &binding->node);
	return error;
}

int ports_listen(struct ports *ports, struct port_binding *binding)
{
	int error = check(ports, binding, ~CM_PLACE_REUSES);

	if (error)
		return error;
	binding->place.flags &= ~CM_PLACE_REUSES;
	binding->is_listening = true;
	return 0;
}

static bool covers(const struct cm_place *place, const struct in6_addr *address)
{
	if (!ip_is_wildcard(&place->address))
		return ip_equal(&place->address, address);
	return !(place->flags & CM_PLACE_ONE_FAMILY) ||
	       ip_is_v4(&place->address) == ip_is_v4(address);
}

struct port_binding *ports_find(struct ports *ports, uint64_t service,
				const struct in6_addr *address, bool from_network)
{
	list_for_each(struct port_binding, binding, bucket_of(ports, (uint16_t)service), node) {
		if (binding->is_listening && (binding->hears_network || !from_network) &&
		    cm_service(binding->place.space, binding->place.port) == service &&
		    covers(&binding->place, address))
			return binding;
	}
	return NULL;
}
