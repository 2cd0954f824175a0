/*
 * The engine: the one thread that the library adds to a process. It runs timers and notices,
 * receives packets, cleans up after peers that have left, and by living shows that the process
 * does. It blocks all signals, and sleeps whenever there is nothing to do.
 */
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>

#include "base/atomic.h"
#include "base/util.h"

struct adapter;

struct engine {
	pthread_t thread;
	sem_t started;
	_Atomic bool stopping;
	uint32_t departures_seen;
	struct robust_list_head robust_head;
	struct robust_list robust_entry;
};

int engine_start(struct adapter *adapter);

/* The caller does not hold nic->lock. */
void engine_stop(struct adapter *adapter);
