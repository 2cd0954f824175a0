/* What the agent publishes to all the processes of a fabric, so that sending needs no round trip.
 */
#pragma once

#include "base/ip.h"
#include "device/peer.h"
#include "packet/drop.h"

/* A process's slot is the low bits of its id. */
#define PROCESS_SLOTS 4096
#define ATOMIC_LOCKS 64

struct directory_group {
	_Atomic uint32_t version; /* Odd while the group has members. */
	struct in6_addr address;
	_Atomic uint32_t qpns[MAX_MCAST_QPS]; /* Zero where vacant. */
};

/* Shared. Only the agent writes it, apart from the locks and counters. */
struct directory {
	_Atomic uint32_t departures;
	_Atomic uint32_t processes[PROCESS_SLOTS];
	_Atomic bool needs_wire[PROCESS_SLOTS]; /* The local carrier must not be used with it. */
	_Atomic uint32_t block_owners[QPN_BLOCKS];
	_Atomic uint32_t groups_used; /* No group from here on has ever had members. */
	struct directory_group groups[MAX_MCAST_GROUPS];
	struct {
		cache_aligned _Atomic uint32_t holder;
	} atomic_locks[ATOMIC_LOCKS];
	_Atomic uint64_t drops[DROP_REASONS];
};

static inline void directory_count_drop(struct directory *directory, enum drop_reason reason)
{
	if (unlikely(reason))
		directory->drops[reason]++;
}

/* A process that has left runs no more of the device's code under that id. */
static inline bool directory_has_left(const struct directory *directory, uint32_t process)
{
	return directory->processes[process % PROCESS_SLOTS] != process;
}

static inline struct directory_group *
directory_find_group(struct directory *directory, const struct in6_addr *address, uint32_t *version)
{
	for (uint32_t i = 0; i < directory->groups_used; i++) {
		struct directory_group *group = &directory->groups[i];

		*version = group->version;
		if (*version % 2 && ip_equal(&group->address, address))
			return group;
	}
	return NULL;
}

/* Lists the QPs that are attached to a group, and returns their count. */
static inline unsigned int directory_list_group(struct directory *directory,
						const struct in6_addr *address,
						uint32_t qpns[MAX_MCAST_QPS])
{
	uint32_t version;
	struct directory_group *group = directory_find_group(directory, address, &version);
	unsigned int count = 0;

	for (unsigned int i = 0; group && i < MAX_MCAST_QPS; i++) {
		qpns[count] = group->qpns[i];
		count += !!qpns[count];
	}
	/* If it changed, the group was empty at some moment of this call. */
	return group && group->version == version ? count : 0;
}
