/*
 * Atomics of the local carrier: a read and a write under a lock that every process of the fabric
 * shares. Nobody waits long for it. A holder that is stopped stalls the atomics that hash to its
 * lock, and one that has died loses it.
 */
#include "base/fd.h"
#include "carrier/adapter.h"
#include "carrier/local.h"

/* The spins, and a few yields for a holder that was preempted. */
#define LOCK_ROUNDS (BACKOFF_SPIN_ROUNDS + 8)

static bool take_lock(const struct membership *membership, _Atomic uint32_t *lock)
{
	for (unsigned int round = 0; round < LOCK_ROUNDS; round++) {
		uint32_t holder = *lock;

		if ((!holder || directory_has_left(membership->directory, holder)) &&
		    swap_if(lock, holder, membership->process))
			return true;
		backoff_wait(round);
	}
	return false;
}

/* The remote piece stays as it is. */
static enum copy_result move_word(struct copy *copy, uint64_t *word, bool fetches)
{
	copy_clear(copy, fetches);
	*copy_next(&copy->local) = (struct iovec){ word, sizeof(*word) };
	copy_add(copy, 1, 1, sizeof(*word));
	return copy_run(copy);
}

static enum copy_result modify(struct copy *copy, const struct wqe *wqe, uint64_t *found)
{
	enum copy_result result = move_word(copy, found, true);

	if (result != COPY_DONE)
		return result;

	uint64_t value;

	if (wqe->op->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		value = *found + wqe->compare_add;
	else
		value = *found == wqe->compare_add ? wqe->swap : *found;
	return value == *found ? COPY_DONE : move_word(copy, &value, false);
}

enum copy_result local_atomic(struct copy *copy, const struct wqe *wqe)
{
	const struct membership *membership = &copy->link->adapter->membership;
	/* Only low bits: shared memory has the same offset in a page in every process. */
	uintptr_t word = (uintptr_t)copy->remote.pieces[1].iov_base / ATOMIC_BYTES;
	_Atomic uint32_t *lock = &membership->directory->atomic_locks[word % ATOMIC_LOCKS].holder;
	struct visitor *home = copy->home.visitor;
	struct iovec sink[ATOMIC_BYTES];
	unsigned int sink_count = copy->local.count - 1;

	memcpy(sink, &copy->local.pieces[1], sink_count * sizeof(*sink));
	if (!take_lock(membership, lock))
		return COPY_BUSY;

	enum copy_result result =
		wqe->op->fetches ? modify(copy, wqe, &home->word) : copy_run(copy);

	store_release(lock, 0);
	if (result != COPY_DONE || !wqe->op->fetches)
		return result;

	/* From our own segment's file, so that a buffer that has been unmapped is only an error. */
	if (fd_read_at(copy->home.peer->segment.fd, sink, sink_count,
		       segment_offset(home->self) + offsetof(struct visitor, word)) == ATOMIC_BYTES)
		return COPY_DONE;
	copy->done_bytes = 0;
	return COPY_LOCAL_FAULT;
}
