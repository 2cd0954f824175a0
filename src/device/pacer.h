/*
 * Keeps a poller from treading on the heels of a stream.
 *
 * A poller that has caught up reads the cache line that the producer writes next, and the producer
 * then waits to get it back: once for every message. So in a stream, a poll that follows one which
 * caught up first lets entries gather for 2 us. It still returns all that is there.
 *
 * Now and then the pause is tried out, and it goes on only while it gathers several entries. So a
 * ping-pong meets it once in two thousand messages.
 */
#pragma once

#include "base/clock.h"
#include "base/spinlock.h"

#define PACER_PAUSE_NS 2000
#define PACER_STREAM_ENTRIES 4
#define PACER_TRIAL_ENTRIES 2048

/* All zero is a new one. */
struct pacer {
	uint64_t resume_ns; /* Zero unless a pause is due. */
	uint32_t gathered; /* Since it last caught up. */
	uint32_t since_pause;
	bool has_paused;
};

static inline void pacer_begin_poll(struct pacer *pacer)
{
	if (likely(!pacer->resume_ns))
		return;
	while (clock_now_ns() < pacer->resume_ns)
		backoff_wait(0);
	*pacer = (struct pacer){ .has_paused = true };
}

/* For an entry that another process added. */
static inline void pacer_count(struct pacer *pacer)
{
	pacer->gathered++;
	pacer->since_pause++;
}

static inline void pacer_caught_up(struct pacer *pacer)
{
	if (pacer->has_paused ? pacer->gathered >= PACER_STREAM_ENTRIES
			      : pacer->since_pause >= PACER_TRIAL_ENTRIES)
		pacer->resume_ns = clock_now_ns() + PACER_PAUSE_NS;
	pacer->has_paused = false;
	pacer->gathered = 0;
}
