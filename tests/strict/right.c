/* What looks like a mistake and is none, and programs that show what --strict and --memlock do. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "cases.h"

static bool is_all(const struct ibv_mr *mr, size_t from, size_t to, char value)
{
	while (from < to && ((const char *)mr->addr)[from] == value)
		from++;
	return from == to;
}

static struct ibv_mr *new_filled(struct host *host, size_t bytes, unsigned int access, char value)
{
	struct ibv_mr *mr = new_buffer(host, bytes, access);

	memset(mr->addr, value, bytes);
	return mr;
}

/* Inline data at once, and a buffer once a later request has completed. */
static void reuses_buffers(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *from = new_filled(host, 64, 0, 'a');
	struct ibv_mr *to = new_buffer(host, 64, REMOTE_ACCESS);

	RDMA(qp, WRITE, sge_of(from), grant_of(to), IBV_SEND_INLINE | IBV_SEND_SIGNALED);
	memset(from->addr, 'b', 64);
	expect_completion(host->send_cq, IBV_WC_RDMA_WRITE);
	CHECK(is_all(to, 0, 64, 'a'));
	RDMA(qp, WRITE, sge_of(from), grant_of(to), 0);
	CHECK(rdma_write(qp, (struct ibv_sge){ 0 }, grant_of(to)) == IBV_WC_SUCCESS);
	memset(from->addr, 'c', 64);
	CHECK(is_all(to, 0, 64, 'b'));
}

static void fences(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *source = new_filled(host, 64, REMOTE_ACCESS, 'a');
	struct ibv_mr *to = new_buffer(host, 64, REMOTE_ACCESS);
	struct ibv_sge buffer = sge_of(new_buffer(host, 64, 0));

	RDMA(qp, READ, buffer, grant_of(source), 0);
	RDMA(qp, WRITE, buffer, grant_of(to), IBV_SEND_FENCE);
	RDMA(qp, WRITE, sge_of(new_buffer(host, 64, 0)), grant_of(source), IBV_SEND_SIGNALED);
	expect_completion(host->send_cq, IBV_WC_RDMA_WRITE);
	CHECK(is_all(to, 0, 64, 'a') && is_all(source, 0, 64, 0));
}

/* A WRITE and then a message land in buffers that later requests are to send. */
static void device_writes(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_sge news = sge_of(new_filled(host, LARGE_BYTES, 0, 'a'));
	struct grant sink = grant_of(new_buffer(host, LARGE_BYTES, REMOTE_ACCESS));

	/* In one of the rounds, the first request runs before the second is let go. */
	for (int round = 0; round < 32; round++) {
		struct ibv_mr *shared = new_buffer(host, LARGE_BYTES, REMOTE_ACCESS);

		if (round % 2) {
			RECEIVE(qp, sge_of(shared));
			SEND(qp, news, 0);
		} else {
			RDMA(qp, WRITE, news, grant_of(shared), 0);
		}
		CHECK(rdma_write(qp, sge_of(shared), sink) == IBV_WC_SUCCESS);
		if (round % 2)
			expect_completion(host->recv_cq, IBV_WC_RECV);
	}
}

static void poison_goes(struct host *host)
{
	struct ibv_srq *srq = new_srq(host, 4);
	struct ibv_qp_ex *qp = new_loop_on(host, srq);
	struct ibv_mr *inbox = new_filled(host, 200, 0, 'x');

	post_shared_receive(srq, sge_of(inbox), 0);
	printf("%.200s\n", (char *)inbox->addr);
	SEND(qp, sge_of(new_filled(host, 21, 0, 'm')), 0);
	expect_completion(host->recv_cq, IBV_WC_RECV);
	CHECK(is_all(inbox, 0, 21, 'm') && is_all(inbox, 21, 200, 'x'));

	memset(inbox->addr, 'x', 200);
	post_shared_receive(srq, sge_of(inbox), 0);
	CHECK(ibv_destroy_qp(&qp->qp_base) == 0 && ibv_destroy_srq(srq) == 0);
	CHECK(is_all(inbox, 0, 200, 'x'));

	qp = new_loop(host);
	RECEIVE(qp, sge_of(inbox));
	move_qp(&qp->qp_base, &(struct ibv_qp_attr){ 0 }, IBV_QPS_ERR, 0);
	CHECK(next_completion(host->recv_cq).status == IBV_WC_WR_FLUSH_ERR);
	CHECK(is_all(inbox, 0, 200, 'x'));
}

/* It is posted twice, and sent from before and after it is posted. */
static void shares_buffer(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *to = new_buffer(host, 64, REMOTE_ACCESS);
	struct ibv_mr *buffers[4];

	for (int i = 0; i < 4; i++)
		buffers[i] = new_filled(host, 64, 0, 'a');
	RECEIVE(qp, sge_of(buffers[0]));
	RECEIVE(qp, sge_of(buffers[0]));
	CHECK(is_all(buffers[0], 0, 64, 'a'));
	RECEIVE(qp, sge_of(buffers[1]));
	CHECK(rdma_write(qp, sge_of(buffers[1]), grant_of(to)) == IBV_WC_SUCCESS);
	CHECK(is_all(to, 0, 64, 'a'));
	RDMA(qp, WRITE, sge_of(buffers[2]), grant_of(to), IBV_SEND_SIGNALED);
	RECEIVE(qp, sge_of(buffers[2]));
	expect_completion(host->send_cq, IBV_WC_RDMA_WRITE);
	CHECK(is_all(to, 0, 64, 'a'));
	RECEIVE(qp, sge_of(buffers[3]));
	RDMA(qp, WRITE, sge_of(buffers[3]), grant_of(to), IBV_SEND_INLINE | IBV_SEND_SIGNALED);
	expect_completion(host->send_cq, IBV_WC_RDMA_WRITE);
	CHECK(is_all(to, 0, 64, 'a'));
}

/* One buffer takes messages, READs and WRITEs. It is posted again before its data are used. */
static void exposes_inbox(struct host *host)
{
	struct ibv_qp_ex *qp = connect_rc(host, 0, 0);
	struct ibv_mr *inbox = new_filled(host, 200, REMOTE_ACCESS, 'x');
	struct grant grant = grant_of(inbox);

	RECEIVE(qp, sge_of(inbox));
	CHECK(!is_all(inbox, 0, 200, 'x'));
	tell(host, &grant, sizeof(grant));
	expect_completion(host->recv_cq, IBV_WC_RECV);
	RECEIVE(qp, sge_of(inbox));
	CHECK(is_all(inbox, 0, 2, 'm') && is_all(inbox, 2, 101, 'x'));
	CHECK(is_all(inbox, 101, 111, 'm') && is_all(inbox, 111, 200, 'x'));
	meet(host);
}

static void uses_inbox(struct host *host)
{
	struct ibv_qp_ex *qp = connect_rc(host, 0, 0);
	struct ibv_mr *copy = new_buffer(host, 97, 0);
	struct ibv_mr *news = new_filled(host, 10, 0, 'm');
	struct grant grant;

	hear(host, &grant, sizeof(grant));
	grant.address += 3;
	CHECK(rdma_read(qp, sge_of(copy), grant) == IBV_WC_SUCCESS && is_all(copy, 0, 97, 'x'));
	grant.address += 98;
	CHECK(rdma_write(qp, sge_of(news), grant) == IBV_WC_SUCCESS);
	SEND(qp, sge_at(news, 0, 2), IBV_SEND_SIGNALED);
	expect_completion(host->send_cq, IBV_WC_SEND);
	meet(host);
}

#define ROUNDS 100

/* The first READ of each buffer meets a message that the owner is just then putting there. */
static void takes_messages(struct host *host)
{
	struct ibv_qp_ex *qp = connect_rc(host, 0, 0);

	for (int round = 0; round < ROUNDS; round++) {
		struct ibv_mr *inbox = new_filled(host, 200, REMOTE_ACCESS, 'x');
		struct grant grant = grant_of(inbox);

		RECEIVE(qp, sge_of(inbox));
		tell(host, &grant, sizeof(grant));
		expect_completion(host->recv_cq, IBV_WC_RECV);
		meet(host);
		CHECK(is_all(inbox, 0, 16, 'm') && is_all(inbox, 16, 200, 'x'));
	}
}

static void reads_behind_messages(struct host *host)
{
	struct ibv_qp_ex *qp = connect_rc(host, 0, 0);
	struct ibv_mr *copy = new_buffer(host, 200, 0);
	struct ibv_sge news = sge_of(new_filled(host, 16, 0, 'm'));
	struct grant grant;

	for (int round = 0; round < ROUNDS; round++) {
		hear(host, &grant, sizeof(grant));
		SEND(qp, news, 0);
		CHECK(rdma_read(qp, sge_of(copy), grant) == IBV_WC_SUCCESS);
		CHECK(is_all(copy, 16, 200, 'x'));
		meet(host);
	}
}

static void advises(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	const int advice[] = { MADV_NORMAL, MADV_SEQUENTIAL, MADV_HUGEPAGE };

	for (int i = 0; i < 3; i++) {
		struct ibv_mr *mr = new_buffer(host, LARGE_BYTES, REMOTE_ACCESS);

		CHECK(madvise(mr->addr, LARGE_BYTES, advice[i]) == 0);
		CHECK(rdma_write(qp, sge_at(mr, 1, 64), grant_of(mr)) == IBV_WC_SUCCESS);
	}
}

/* As a cache does: the old region stays for a while, and only the new one is used. */
static void deregisters_lazily(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *old = new_buffer(host, LARGE_BYTES, REMOTE_ACCESS);
	struct ibv_mr *other = new_buffer(host, LARGE_BYTES, REMOTE_ACCESS);
	int access = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS;
	struct ibv_mr *on_demand =
		ibv_reg_mr(host->pd, old->addr, LARGE_BYTES, access | IBV_ACCESS_ON_DEMAND);

	CHECK(on_demand && rdma_write(qp, sge_of(other), grant_of(old)) == IBV_WC_SUCCESS);
	replace_pages(old, LARGE_BYTES);
	CHECK(rdma_write(qp, sge_of(on_demand), grant_of(other)) == IBV_WC_SUCCESS);

	struct ibv_mr *fresh = ibv_reg_mr(host->pd, old->addr, LARGE_BYTES, access);

	CHECK(fresh && rdma_write(qp, sge_of(fresh), grant_of(other)) == IBV_WC_SUCCESS);
	CHECK(rdma_write(qp, sge_of(other), grant_of(fresh)) == IBV_WC_SUCCESS);
	CHECK(ibv_dereg_mr(old) == 0 && ibv_dereg_mr(fresh) == 0);
}

/* With no further verb, first while spinning and then while sleeping. */
static void watches_memory(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);

	for (useconds_t pause_us = 0; pause_us <= 1000; pause_us += 1000) {
		struct ibv_mr *to = new_buffer(host, 1, REMOTE_ACCESS);
		time_t deadline = time(NULL) + PATIENCE_S;

		RDMA(qp, WRITE, sge_of(new_filled(host, 1, 0, 1)), grant_of(to), 0);
		while (!*(volatile char *)to->addr) {
			CHECK(time(NULL) < deadline);
			if (pause_us)
				usleep(pause_us);
		}
	}
}

/* Prints how many polls each of several WRITEs takes. */
static void counts_polls(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_wc wc;

	for (int i = 0; i < 16; i++) {
		time_t deadline = time(NULL) + PATIENCE_S;
		int polls = 0;

		RDMA(qp, WRITE, (struct ibv_sge){ 0 }, (struct grant){ 0 }, IBV_SEND_SIGNALED);
		for (; !ibv_poll_cq(host->send_cq, 1, &wc); polls++)
			CHECK(time(NULL) < deadline);
		printf("%d\n", polls);
	}
}

/* Prints what it gets of each size, and then how much the queues really take. */
static void asks_for_five(struct host *host)
{
	struct ibv_cq *cq = ibv_create_cq(host->context, 5, NULL, NULL, 0);
	struct ibv_qp_init_attr_ex attr = sender_attributes(host, IBV_QPT_RC, NULL);
	struct ibv_srq_attr shared;
	struct ibv_send_wr send = { .opcode = IBV_WR_RDMA_WRITE }, *bad_send;
	struct ibv_recv_wr receive = { 0 }, *bad_receive;
	int sends = 0, receives = 0;

	attr.cap = (struct ibv_qp_cap){ .max_send_wr = 5, .max_recv_wr = 5, .max_inline_data = 5 };

	struct ibv_qp *qp = ibv_create_qp_ex(host->context, &attr);

	CHECK(cq && qp && ibv_query_srq(new_srq(host, 5), &shared) == 0);
	connect_qp(qp, attributes_towards(address_of(qp)));
	while (sends < QUEUE_DEPTH && !ibv_post_send(qp, &send, &bad_send))
		sends++;
	while (receives < QUEUE_DEPTH && !ibv_post_recv(qp, &receive, &bad_receive))
		receives++;
	printf("sizes %d %u %u %u %u %d %d\n", cq->cqe, shared.max_wr, attr.cap.max_inline_data,
	       attr.cap.max_send_wr, attr.cap.max_recv_wr, sends, receives);
}

static void writes_atomically(struct host *host)
{
	struct ibv_qp_init_attr_ex attr = sender_attributes(host, IBV_QPT_RC, NULL);
	struct ibv_mr *to = new_buffer(host, 8, REMOTE_ACCESS);

	attr.cap.max_inline_data = 0;
	attr.send_ops_flags |= IBV_QP_EX_WITH_ATOMIC_WRITE;

	struct ibv_qp *plain = ibv_create_qp_ex(host->context, &attr);

	CHECK(plain);
	connect_qp(plain, attributes_towards(address_of(plain)));

	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(plain);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_atomic_write(qp, to->rkey, (uintptr_t)to->addr, "aaaaaaaa");
	CHECK(ibv_wr_complete(qp) == 0);
	expect_completion(host->send_cq, IBV_WC_ATOMIC_WRITE);
	CHECK(is_all(to, 0, 8, 'a'));
}

/* It exits with no further verb. */
static void posts_last_words(struct host *host)
{
	struct ibv_qp_ex *qp = connect_rc(host, 0, 0);

	meet(host);
	SEND(qp, (struct ibv_sge){ 0 }, 0);
	exit(0);
}

static void hears_last_words(struct host *host)
{
	struct ibv_qp_ex *qp = connect_rc(host, 0, 0);
	int status;

	RECEIVE(qp, (struct ibv_sge){ 0 });
	meet(host);
	expect_completion(host->recv_cq, IBV_WC_RECV);
	CHECK(wait(&status) > 0 && status == 0);
	exit(0);
}

static void tidies_up(struct host *host)
{
	struct ibv_cq *cq = new_cq_with_event(host);
	struct ibv_comp_channel *channel = cq->channel;

	ibv_ack_cq_events(cq, 1);
	CHECK(!ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel));
	CHECK(!ibv_destroy_cq(host->send_cq) && !ibv_destroy_cq(host->recv_cq));
	CHECK(!ibv_dealloc_pd(host->pd));
}

static struct ibv_qp_ex *new_armed_loop(struct host *host, int solicited_only)
{
	struct ibv_qp_ex *qp = new_loop_with_entry(host);

	CHECK(ibv_req_notify_cq(qp->qp_base.recv_cq, solicited_only) == 0);
	return qp;
}

static void take_event(struct ibv_cq *cq)
{
	void *context;

	CHECK(ibv_get_cq_event(cq->channel, &cq, &context) == 0);
	ibv_ack_cq_events(cq, 1);
}

/* Each CQ is armed while it holds an entry. Then it sleeps for longer than --strict waits. */
static void arms_rightly(struct host *host)
{
	struct ibv_qp_ex *qp = new_armed_loop(host, 0);

	/* It polls, and arms the empty CQ again. */
	expect_completion(qp->qp_base.recv_cq, IBV_WC_RECV);
	CHECK(ibv_req_notify_cq(qp->qp_base.recv_cq, 0) == 0);

	/* It wants only solicited entries. */
	new_armed_loop(host, 1);

	/* An event comes, and is taken or left in the channel. */
	qp = new_armed_loop(host, 0);
	add_entry(qp);
	take_event(qp->qp_base.recv_cq);
	add_entry(new_armed_loop(host, 0));

	/* One is there already, and will wake it. */
	qp = new_armed_loop(host, 0);
	add_entry(qp);
	CHECK(ibv_req_notify_cq(qp->qp_base.recv_cq, 0) == 0);

	/* The entry goes with its QP, before or after the arming. */
	move_qp(&new_armed_loop(host, 0)->qp_base, &(struct ibv_qp_attr){ 0 }, IBV_QPS_RESET, 0);
	qp = new_loop_with_entry(host);
	move_qp(&qp->qp_base, &(struct ibv_qp_attr){ 0 }, IBV_QPS_RESET, 0);
	CHECK(ibv_req_notify_cq(qp->qp_base.recv_cq, 0) == 0);

	/* So does the CQ. */
	qp = new_armed_loop(host, 0);

	struct ibv_cq *cq = qp->qp_base.recv_cq;

	CHECK(ibv_destroy_qp(&qp->qp_base) == 0 && ibv_destroy_cq(cq) == 0);
	usleep(800000);
}

/* For a limit of four pages. */
static void pins(struct host *host)
{
	size_t page = getpagesize();
	char *memory = mmap(NULL, 8 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *across = ibv_reg_mr(host->pd, memory + page - 1, 2, 0);
	struct ibv_mr *again = ibv_reg_mr(host->pd, memory, 1, 0);

	CHECK(across && again);
	CHECK(!ibv_reg_mr(host->pd, memory, page + 1, 0) && errno == ENOMEM);
	CHECK(ibv_reg_mr(host->pd, memory, 8 * page, IBV_ACCESS_ON_DEMAND));
	CHECK(ibv_rereg_mr(again, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory, 2 * page, 0));
	CHECK(!ibv_rereg_mr(across, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory, page, 0));
	CHECK(!ibv_dereg_mr(again) && ibv_reg_mr(host->pd, memory, 3 * page, 0));
	CHECK(!ibv_reg_mr(host->pd, memory, 1, 0) && errno == ENOMEM);
}

static const struct test_case cases[] = {
	{ "reuses-buffers", reuses_buffers, NULL },
	{ "fences", fences, NULL },
	{ "device-writes", device_writes, NULL },
	{ "poison-goes", poison_goes, NULL },
	{ "shares-buffer", shares_buffer, NULL },
	{ "exposes-inbox", uses_inbox, exposes_inbox },
	{ "reads-behind", reads_behind_messages, takes_messages },
	{ "advises", advises, NULL },
	{ "deregisters-lazily", deregisters_lazily, NULL },
	{ "watches-memory", watches_memory, NULL },
	{ "counts-polls", counts_polls, NULL },
	{ "asks-for-five", asks_for_five, NULL },
	{ "writes-atomically", writes_atomically, NULL },
	{ "last-words", hears_last_words, posts_last_words },
	{ "arms-rightly", arms_rightly, NULL },
	{ "tidies-up", tidies_up, NULL },
	{ "pins", pins, NULL },
};

int main(int argc, char **argv)
{
	return run_case(cases, sizeof(cases) / sizeof(cases[0]), argc, argv);
}
