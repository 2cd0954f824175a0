/*
 * The soak's processes. The supervisor adopts orphans, so the agent is its child as the workers
 * are. It signals only its children, whose pids cannot come to mean others, and sees how each ends.
 */
#pragma once

#include <sys/types.h>

#include "base/clock.h"
#include "board.h"

/* Kills what is left of the crew, and exits with 1. */
_Noreturn void give_up(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Gives up if a process has failed, or a signal has asked us to end. Otherwise sleeps a little. */
void crew_watch(void);

/* The other arguments are give_up()'s, for when patience runs out. */
#define AWAIT(condition, ...)                                                                      \
	for (uint64_t since_ns = clock_now_ns(); !(condition); crew_watch()) {                     \
		if (clock_now_ns() - since_ns > board->patience_ns)                                \
			give_up(__VA_ARGS__);                                                      \
	}

/* Sets @board, with nothing in it. */
void crew_init(void);

void worker_start(int seat);
void worker_restart(int seat);
pid_t worker_pid(int seat);

/* Returns once the order has been carried out. */
void worker_order(int seat, enum order order);

/* Has a worker with fast memory stop itself while it copies, or close to that. */
void worker_stop_in_copy(int seat);

pid_t agent_pid(void);
void agent_kill(void);

/* The workers leave, and then the agent must end by itself. */
void crew_dismiss(void);
