/* What /proc says that a process holds. One that has gone holds nothing. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct holdings {
	long descriptors;
	long shared_mappings; /* But those of fast memory. */
	long fast_mappings; /* Of its own moved pages, and of its peers'. */
	long threads;
	long memory_kib; /* Resident, and not of a file; or in a file of fast memory. */
};

struct holdings holdings_of(pid_t pid);

/* Whether fast memory has put this page of the caller on shared memory. */
bool is_moved(const void *address);

/* The number in a line of /proc/PID/status, such as "PPid:", or 0. */
long status_number(pid_t pid, const char *field);
