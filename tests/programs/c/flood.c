/* A thread that keeps WRITEs in flight on every QP, to show how they share a path. */
#include "peer.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#define FLOOD_LIMIT_MS 120000
#define WINDOW 4

/* Leaves the processors to the other floods, so that the path decides the shares. */
#define NAP_US 100

static struct {
	pthread_t thread;
	struct transfer transfer;
	atomic_bool finishing;
	_Atomic uint64_t completed[QPS_MAX];
} flood;

static void *flood_run(void *unused)
{
	uint64_t deadline_ms = now_ms() + FLOOD_LIMIT_MS;
	int in_flight = 0;
	struct ibv_wc wc;

	for (int slot = 0; peer.connections[slot].qp; slot++, in_flight += WINDOW)
		require(transfer_post(&peer.connections[slot], flood.transfer, WINDOW) == 0);
	while (in_flight) {
		int slot = 0;

		require(now_ms() < deadline_ms);
		if (ibv_poll_cq(peer.send_cq, 1, &wc) == 0) {
			usleep(NAP_US);
			continue;
		}
		require(wc.status == IBV_WC_SUCCESS);
		while (peer.connections[slot].qp->qp_num != wc.qp_num)
			slot++;
		flood.completed[slot]++;
		if (flood.finishing)
			in_flight--;
		else
			require(transfer_post(&peer.connections[slot], flood.transfer, 1) == 0);
	}
	return unused;
}

/* Once in a process, whose QPs must all lead to the same remote memory. */
static int flood_start(void)
{
	flood.transfer = (struct transfer){ .opcode = IBV_WR_RDMA_WRITE,
					    .bytes = argument("bytes"),
					    .remote = argument("remote"),
					    .rkey = argument("rkey") };
	return pthread_create(&flood.thread, NULL, flood_run, NULL);
}

static int flood_share(void)
{
	answer("completed", flood.completed[named_connection() - peer.connections]);
	return 0;
}

static int flood_finish(void)
{
	flood.finishing = true;
	return pthread_join(flood.thread, NULL);
}

const struct command flood_commands[] = {
	{ "flood", flood_start },
	{ "share", flood_share },
	{ "finish_flood", flood_finish },
	{ 0 },
};
