/* The agent's side of multicast groups. Senders read them from the directory, with no lock. */
#pragma once

#include "carrier/directory.h"

/* @qpn must be one of @process's. These return 0 or a negative errno. */
int groups_join(struct directory *directory, uint32_t process, const struct in6_addr *address,
		uint32_t qpn);
int groups_leave(struct directory *directory, uint32_t process, const struct in6_addr *address,
		 uint32_t qpn);

/* Removes the QPs of a process, which still leases their numbers. */
void groups_forget(struct directory *directory, uint32_t process);
