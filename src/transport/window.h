/*
 * How much may be in flight to one destination, and how long an answer takes from there.
 *
 * A socket's receive buffer is often small and its size unknown, so the window finds its size by
 * loss. All the QPs of a process that send to the destination share it, in turns.
 */
#pragma once

#include "base/list.h"

#define WINDOW_MAX_BYTES (1 << 20)

/* The most that one turn sends. */
#define TURN_MAX_BYTES 65536

struct window {
	uint32_t limit_bytes;
	uint64_t in_flight_bytes;
	bool has_seen_loss;
	uint64_t calm_ns; /* Losses before then belong to the one that has been answered. */
	uint64_t lossy_until_ns; /* The peer has shown a gap lately. */
	uint8_t backoffs; /* Silences since the round trip was last measured. */
	uint64_t round_trip_ns; /* Zero until it has been measured. */
	uint64_t deviation_ns;
	struct list waiting;
};

/* What a connection has learnt since the window last heard from it. */
struct feedback {
	uint32_t acknowledged; /* Packets. */
	bool saw_gap; /* The peer has shown one. */
	bool went_back; /* It was not of one packet alone, or the peer kept none after it. */
	bool saw_silence;
	bool saw_queue; /* The carrier has, on the way out. */
	uint64_t round_trip_ns;
};

void window_init(struct window *window);
void window_learn(struct window *window, const struct feedback *feedback, uint32_t packet_bytes,
		  uint64_t now_ns);

/* Turns are of one size, so that they are fair. The last may go beyond the limit. */
uint32_t window_turn_bytes(const struct window *window);

static inline bool window_is_open(const struct window *window)
{
	return window->in_flight_bytes < window->limit_bytes;
}

static inline bool window_is_lossy(const struct window *window, uint64_t now_ns)
{
	return now_ns < window->lossy_until_ns;
}

/* How long silence may last before a packet is taken for lost. */
uint64_t window_patience_ns(const struct window *window, uint64_t now_ns);
