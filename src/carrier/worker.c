#include "carrier/worker.h"

#include <stdlib.h>

#include "carrier/adapter.h"
#include "carrier/bench.h"

/* Returns the worker of that index, which another thread may have made first. */
static rarely_called struct worker *worker_create(struct adapter *adapter, uint32_t index)
{
	struct worker *worker = aligned_alloc(_Alignof(struct worker), sizeof(*worker));
	struct visitor *visitor = worker ? visitor_acquire(adapter->nic.self) : NULL;

	if (visitor) {
		visitor_hand_back(visitor);
		worker->index = index;
		worker->bench = NULL;
		worker->relay_room = 0;
		worker->copy.guard_byte = 0;
		worker->copy.home_alias = worker->copy.away_alias = (struct recent_alias){ 0 };
		memset(worker->shortcuts, 0, sizeof(worker->shortcuts));
		worker->visitor = visitor;
		if (swap_if(&adapter->workers[index], NULL, worker))
			return worker;
		visitor_vacate(visitor);
	}
	free(worker);
	return adapter->workers[index];
}

static rarely_called struct worker *acquire_any(struct adapter *adapter, uint32_t *last)
{
	for (unsigned int round = 0;; round++) {
		for (uint32_t index = 0; index < WORKERS_MAX; index++) {
			struct worker *worker =
				adapter->workers[index] ?: worker_create(adapter, index);

			if (!worker)
				return NULL;
			if (visitor_try_take(worker->visitor, adapter->nic.self)) {
				*last = index;
				return worker;
			}
		}
		backoff_wait(round);
	}
}

struct worker *worker_try(struct adapter *adapter, uint32_t index)
{
	struct worker *worker = load_acquire(&adapter->workers[index]);

	return likely(worker) && likely(visitor_try_take(worker->visitor, adapter->nic.self))
		       ? worker
		       : NULL;
}

struct worker *worker_acquire(struct adapter *adapter, uint32_t *last)
{
	struct worker *worker = worker_try(adapter, *last) ?: acquire_any(adapter, last);

	if (likely(worker))
		visitor_narrow(worker->visitor, 0);
	return worker;
}

struct visitor *worker_visitor(const struct worker *worker, struct link *link)
{
	struct visitor **visitor = &link->visitors[worker->index];

	if (unlikely(!*visitor))
		*visitor = visitor_acquire(&link->peer);
	return *visitor;
}

void workers_destroy(struct adapter *adapter)
{
	for (uint32_t index = 0; index < WORKERS_MAX && adapter->workers[index]; index++) {
		bench_destroy(adapter->workers[index]->bench);
		free(adapter->workers[index]);
	}
}
