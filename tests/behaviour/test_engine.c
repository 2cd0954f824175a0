/*
 * How the engine shares processors with the program. All is measured in the time that a thread
 * itself has run, which other programs do not lengthen.
 */
#include <sched.h>
#include <unistd.h>

#include "harness.h"

#define ROUNDS 1000
#define RNR_TIMER_CODE 8 /* 0.16 ms. */

/* A round waits for that timer once, and a busy machine adds a time slice or two. */
#define LATE_NS (20 * NS_PER_MS)
#define LATE_ROUNDS_MAX 1

#define STREAM_MIBS 128
#define TRICKLE_WRITES 200
#define TRICKLE_GAP_US 1000

/* Before the device is opened, so that its thread inherits this. */
static void keep_to_one_processor(void)
{
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	assert_int_equal(sched_setaffinity(0, sizeof(one), &one), 0);
}

static uint64_t poll_until_retries_end_ns(struct endpoint *sender)
{
	uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);
	uint64_t start_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
	struct ibv_wc wc;

	post_sends(sender, IBV_WR_SEND, 1);
	while (ibv_poll_cq(sender->send_cq, 1, &wc) != 1)
		require(now_ns() < deadline_ns, "no completion came");
	assert_int_equal(wc.status, IBV_WC_RNR_RETRY_EXC_ERR);
	return clock_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns;
}

TEST(a_poller_does_not_hold_up_the_timers)
{
	keep_to_one_processor();

	struct pair pair = pair_create((struct options){ 0 });
	int late_rounds = 0;

	pair.a->attr.rnr_retry = 1;
	pair.b->attr.min_rnr_timer = RNR_TIMER_CODE;
	for (int round = 0; round < ROUNDS; round++) {
		pair_reconnect(pair);
		/* On the wire the engine then has the sockets, until the poller takes them over. */
		arm(pair.a->recv_cq);
		late_rounds += poll_until_retries_end_ns(pair.a) >= LATE_NS;
		require(late_rounds <= LATE_ROUNDS_MAX, "%d of %d rounds were late", late_rounds,
			round + 1);
	}
}

/* It polls too seldom to take the sockets from the engine. */
static void write_and_sleep(struct endpoint *sender, uint32_t bytes)
{
	uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);
	struct ibv_wc wc;

	post_send(sender, new_send(sender, IBV_WR_RDMA_WRITE, 0, bytes));
	do {
		require(now_ns() < deadline_ns, "no completion came");
		arm(sender->recv_cq);
		usleep(bytes > SMALL_BYTES ? 1 : TRICKLE_GAP_US);
	} while (ibv_poll_cq(sender->send_cq, 1, &wc) != 1);
	assert_int_equal(wc.status, IBV_WC_SUCCESS);
}

static uint64_t engines_ns(void)
{
	uint64_t own_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);

	return clock_ns(CLOCK_PROCESS_CPUTIME_ID) - own_ns;
}

TEST(a_trickle_after_a_stream_does_not_keep_it_awake)
{
	struct pair pair = rc_pair();

	for (int i = 0; i < STREAM_MIBS; i++)
		write_and_sleep(pair.a, MIB);

	uint64_t start_ns = engines_ns();

	for (int i = 0; i < TRICKLE_WRITES; i++)
		write_and_sleep(pair.a, SMALL_BYTES);

	int64_t spent_us = (int64_t)(engines_ns() - start_ns) / (int64_t)NS_PER_US;

	require(spent_us < TRICKLE_WRITES * TRICKLE_GAP_US * 3 / 4, "it ran for %ld us", spent_us);
}
