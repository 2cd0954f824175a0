/* Time, always in nanoseconds. */
#pragma once

#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)
#define NEVER_NS UINT64_MAX

static inline uint64_t clock_read_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static inline uint64_t clock_now_ns(void)
{
	return clock_read_ns(CLOCK_MONOTONIC);
}

/* For less than a second. Unlike in nanosleep(), a thread that holds locks cannot be cancelled. */
static inline void sleep_ns(long duration_ns)
{
	syscall(SYS_nanosleep, &(struct timespec){ .tv_nsec = duration_ns }, NULL);
}
