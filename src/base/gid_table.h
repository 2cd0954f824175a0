/* The port's GID table: this host's addresses, as the verbs and the stand-in sysfs show them. */
#pragma once

#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

#define GID_TABLE_LEN 32

struct gid_entry {
	struct in6_addr address; /* IPv4 is ::ffff:a.b.c.d. All zero in an empty slot. */
	uint32_t ifindex;
	char ifname[IF_NAMESIZE];
};

/* Has no padding and no stale bytes, so two tables compare with memcmp(). */
struct gid_table {
	uint32_t count; /* Slots from 0 to count - 1 are filled. */
	struct gid_entry entries[GID_TABLE_LEN];
};

/*
 * People hard-code index 0, 1 or 3, so slots 0 to 3 all hold the main address: the default route's,
 * else the first other IPv4 address, else loopback. The host's other addresses follow.
 * Sends no packet. Returns 0 or a negative errno.
 */
int gid_table_read(struct gid_table *table);

/* The table of a device that has only @address. -EADDRNOTAVAIL if that is not this host's. */
int gid_table_read_for(const struct in6_addr *address, struct gid_table *table);

/* The first slot that holds @address, or -ENOENT. */
int gid_table_find(const struct gid_table *table, const struct in6_addr *address);

/* The device's node GUID in network order: never zero, and the same for every process of a host. */
uint64_t gid_table_node_guid(const struct gid_table *table);
