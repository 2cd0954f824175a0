/*
 * Mistakes that a forgiving device lets pass. A comment with a case's name in brackets marks the
 * line that its finding must name.
 */
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cases.h"
#include "dc.h"

#define DC_KEY 0x5eed

#define GIVE_BACK(qp, key)                                                                         \
	POST(qp, .opcode = IBV_WR_SEND_WITH_INV, .sg_list = &(struct ibv_sge){ 0 },                \
	     .invalidate_rkey = (key))

static void send_changed(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *buffer = new_buffer(host, 64, 0);

	for (int i = 0; i < 3; i++) {
		RECEIVE(qp, sge_of(new_buffer(host, 64, 0)));
		SEND(qp, sge_of(buffer), IBV_SEND_SIGNALED); /* [send-changed] */
		((char *)buffer->addr)[17]++;
		expect_completion(host->send_cq, IBV_WC_SEND);
	}
}

/* By the other way of posting, and at the end of a large buffer. */
static void write_changed(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *from = new_buffer(host, 1 << 22, 0);
	struct ibv_mr *to = new_buffer(host, 1 << 22, REMOTE_ACCESS);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, to->rkey, (uintptr_t)to->addr);
	ibv_wr_set_sge(qp, from->lkey, (uintptr_t)from->addr, from->length);
	CHECK(ibv_wr_complete(qp) == 0); /* [write-changed] */
	((char *)from->addr)[from->length - 1]++;
	expect_completion(host->send_cq, IBV_WC_RDMA_WRITE);
}

static void dc_changed(struct host *host)
{
	struct qp_address target = address_of(new_dc_target(host, new_srq(host, 1), DC_KEY));
	struct ibv_ah *route = new_route(host, target);
	struct ibv_qp_ex *qp = new_dc_initiator(host);
	struct ibv_mr *from = new_buffer(host, 64, 0);
	struct ibv_mr *to = new_buffer(host, 64, REMOTE_ACCESS);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, to->rkey, (uintptr_t)to->addr);
	mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), route, target.qpn, DC_KEY);
	ibv_wr_set_sge(qp, from->lkey, (uintptr_t)from->addr, from->length);
	CHECK(ibv_wr_complete(qp) == 0); /* [dc-changed] */
	++*(char *)from->addr;
	expect_completion(host->send_cq, IBV_WC_RDMA_WRITE);
}

static void send_unmapped(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *buffer = new_buffer(host, 64, 0);

	RECEIVE(qp, sge_of(new_buffer(host, 64, 0)));
	SEND(qp, sge_of(buffer), IBV_SEND_SIGNALED); /* [send-unmapped] */
	munmap(buffer->addr, buffer->length);
	next_completion(host->send_cq);
}

static void send_deregistered(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *buffer = new_buffer(host, 64, 0);

	RECEIVE(qp, sge_of(new_buffer(host, 64, 0)));
	SEND(qp, sge_of(buffer), IBV_SEND_SIGNALED); /* [send-deregistered] */
	CHECK(ibv_dereg_mr(buffer) == 0);
	next_completion(host->send_cq);
}

/* It takes the SEND's post for the message's arrival, and passes the message on. */
static void read_early(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *inbox = new_buffer(host, LARGE_BYTES, 0);
	struct ibv_mr *copy = new_buffer(host, LARGE_BYTES, 0);

	RECEIVE(qp, sge_of(inbox)); /* [read-early, also] */
	RECEIVE(qp, sge_of(new_buffer(host, LARGE_BYTES, 0)));
	SEND(qp, sge_of(new_buffer(host, LARGE_BYTES, 0)), 0);
	memcpy(copy->addr, inbox->addr, LARGE_BYTES);
	SEND(qp, sge_of(copy), IBV_SEND_SIGNALED); /* [read-early] */
	expect_completion(host->send_cq, IBV_WC_SEND);
}

/* As most programs do, it gives one region every right. A peer has used another part of that. */
static void read_early_exposed(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *all = new_buffer(host, 192, REMOTE_ACCESS | IBV_ACCESS_REMOTE_ATOMIC);

	CHECK(rdma_write(qp, sge_at(all, 2, 64), grant_of(all)) == IBV_WC_SUCCESS);
	RECEIVE(qp, sge_at(all, 1, 64)); /* [read-early-exposed, also] */
	memcpy((char *)all->addr + 128, (char *)all->addr + 64, 64);
	SEND(qp, sge_at(all, 2, 64), IBV_SEND_SIGNALED); /* [read-early-exposed] */
	expect_completion(host->send_cq, IBV_WC_SEND);
}

static void receive_written(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *inbox = new_buffer(host, 64, 0);

	RECEIVE(qp, sge_of(inbox)); /* [receive-written] */
	memset(inbox->addr, 0, inbox->length);
	SEND(qp, sge_of(new_buffer(host, 8, 0)), 0);
	expect_completion(host->recv_cq, IBV_WC_RECV);
}

static void read_then_send(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct grant source = grant_of(new_buffer(host, 64, REMOTE_ACCESS));
	struct ibv_sge buffer = sge_of(new_buffer(host, 64, 0));
	struct ibv_send_wr send = {
		.sg_list = &buffer,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
	};

	RECEIVE(qp, sge_of(new_buffer(host, 64, 0)));
	POST(qp, .opcode = IBV_WR_RDMA_READ, .sg_list = &buffer, /* [read-then-send] */
	     .wr.rdma = { source.address, source.rkey }, .next = &send);
	expect_completion(host->send_cq, IBV_WC_SEND);
}

static void read_then_write(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct grant remote = grant_of(new_buffer(host, 64, REMOTE_ACCESS));
	struct ibv_sge old = sge_of(new_buffer(host, 64, 0));
	struct ibv_sge new = sge_of(new_buffer(host, 64, 0));

	RDMA(qp, READ, old, remote, 0); /* [read-then-write, also] */
	RDMA(qp, WRITE, new, remote, IBV_SEND_SIGNALED); /* [read-then-write] */
	expect_completion(host->send_cq, IBV_WC_RDMA_WRITE);
}

static void read_then_invalidate(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *region = new_buffer(host, 64, IBV_ACCESS_MW_BIND);
	struct ibv_mw *window = ibv_alloc_mw(host->pd, IBV_MW_TYPE_2);
	struct ibv_sge buffer = sge_of(new_buffer(host, 64, 0));

	CHECK(window);

	struct grant grant = { (uintptr_t)region->addr, 64, ibv_inc_rkey(window->rkey) };

	POST(qp, .opcode = IBV_WR_BIND_MW, .sg_list = &buffer,
	     .bind_mw = { window, grant.rkey, { region, grant.address, 64, REMOTE_ACCESS } });
	RECEIVE(qp, sge_of(new_buffer(host, 64, 0)));
	RDMA(qp, READ, buffer, grant, 0); /* [read-then-invalidate, also] */
	GIVE_BACK(qp, grant.rkey); /* [read-then-invalidate] */
	expect_completion(host->recv_cq, IBV_WC_RECV);
}

static void stale_send(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct grant remote = grant_of(new_buffer(host, LARGE_BYTES, REMOTE_ACCESS));
	struct ibv_mr *cached = new_buffer(host, LARGE_BYTES, 0);

	CHECK(rdma_write(qp, sge_of(cached), remote) == IBV_WC_SUCCESS);
	replace_pages(cached, PAGE_BYTES);
	RDMA(qp, WRITE, sge_of(cached), remote, IBV_SEND_SIGNALED); /* [stale-send] */
	expect_completion(host->send_cq, IBV_WC_RDMA_WRITE);
}

/* The new pages have a region of their own, but the cache finds the old one. */
static void stale_receive(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);
	struct ibv_mr *cached = new_buffer(host, LARGE_BYTES, 0);

	replace_pages(cached, LARGE_BYTES);
	CHECK(ibv_reg_mr(host->pd, cached->addr, LARGE_BYTES, IBV_ACCESS_LOCAL_WRITE));
	RECEIVE(qp, sge_of(cached)); /* [stale-receive] */
}

static void write_to_grant(struct host *host)
{
	struct ibv_qp_ex *qp = connect_rc(host, 0, 0);
	struct grant grant;

	hear(host, &grant, sizeof(grant));
	CHECK(rdma_write(qp, sge_of(new_buffer(host, 64, 0)), grant) == IBV_WC_SUCCESS);
}

static void grant_stale(struct host *host)
{
	void *memory = new_buffer(host, PAGE_BYTES, 0)->addr;
	int access = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS;
	struct ibv_mr *cached = ibv_reg_mr(host->pd, memory, 64, access); /* [stale-target] */

	CHECK(cached && connect_rc(host, 0, 0));

	struct grant grant = grant_of(cached);

	replace_pages(cached, PAGE_BYTES);
	tell(host, &grant, sizeof(grant));
}

static void no_grh(struct host *host)
{
	struct ibv_ah_attr attr = { .dlid = 1, .port_num = PORT };

	CHECK(ibv_create_ah(host->pd, &attr)); /* [no-grh] */
}

static void small_cq(struct host *host)
{
	struct ibv_qp_init_attr_ex attr = sender_attributes(host, IBV_QPT_RC, NULL);

	attr.send_cq = ibv_create_cq(host->context, 300, NULL, NULL, 0); /* [small-cq, also] */
	CHECK(ibv_create_qp_ex(host->context, &attr));
	CHECK(ibv_create_qp_ex(host->context, &attr)); /* [small-cq] */
	CHECK(ibv_create_qp_ex(host->context, &attr));
}

static void leak(struct host *host)
{
	for (int i = 0; i < 1000; i++)
		CHECK(ibv_alloc_td(host->context, &(struct ibv_td_init_attr){ 0 })); /* [leak] */
	CHECK(ibv_close_device(host->context) == 0);
}

static void unacknowledged(struct host *host)
{
	new_cq_with_event(host);
}

static void *acknowledge_when_told(void *cq)
{
	char token;

	CHECK(read(STDIN_FILENO, &token, 1) >= 0);
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

static void destroy_blocks(struct host *host)
{
	struct ibv_cq *cq = new_cq_with_event(host);
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, acknowledge_when_told, cq) == 0);
	CHECK(ibv_destroy_cq(cq) == 0); /* [destroy-blocks] */
	pthread_join(thread, NULL);
}

static void *add_entry_when_told(void *qp)
{
	char token;

	CHECK(read(STDIN_FILENO, &token, 1) >= 0);
	add_entry(qp);
	return NULL;
}

/* Its poll came too soon for the entry, so only the next one wakes it. */
static void arms_and_waits(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop_with_entry(host);
	struct ibv_cq *cq = qp->qp_base.recv_cq;
	pthread_t thread;
	void *context;

	CHECK(ibv_req_notify_cq(cq, 0) == 0); /* [arms-and-waits] */
	CHECK(pthread_create(&thread, NULL, add_entry_when_told, qp) == 0);
	CHECK(ibv_get_cq_event(cq->channel, &cq, &context) == 0);
	ibv_ack_cq_events(cq, 1);
	pthread_join(thread, NULL);
}

/* Its first turn is right. Then it watches the descriptor itself, and arms after each timeout. */
static void arms_in_a_loop(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop_with_entry(host);
	struct ibv_cq *cq = qp->qp_base.recv_cq;
	struct pollfd sources[] = { { cq->channel->fd, POLLIN, 0 }, { STDIN_FILENO, POLLIN, 0 } };
	void *context;

	CHECK(ibv_req_notify_cq(cq, 0) == 0);
	expect_completion(cq, IBV_WC_RECV);
	add_entry(qp);
	CHECK(ibv_get_cq_event(cq->channel, &cq, &context) == 0);
	ibv_ack_cq_events(cq, 1);
	expect_completion(cq, IBV_WC_RECV);
	add_entry(qp);
	do {
		CHECK(ibv_req_notify_cq(cq, 0) == 0); /* [arms-in-a-loop] */
	} while (!poll(sources, 2, 100));
	CHECK(!sources[0].revents);
}

/* Only the status, wr_id, qp_num and vendor_err of a failed request are defined. */
static void trusts_opcode(struct host *host)
{
	struct ibv_qp_ex *qp = new_loop(host);

	RECEIVE(qp, sge_of(new_buffer(host, 64, 0)));
	move_qp(&qp->qp_base, &(struct ibv_qp_attr){ 0 }, IBV_QPS_ERR, 0);
	CHECK(next_completion(host->recv_cq).opcode == IBV_WC_RECV);
}

static const struct test_case cases[] = {
	{ "send-changed", send_changed, NULL },
	{ "write-changed", write_changed, NULL },
	{ "dc-changed", dc_changed, NULL },
	{ "send-unmapped", send_unmapped, NULL },
	{ "send-deregistered", send_deregistered, NULL },
	{ "read-early", read_early, NULL },
	{ "read-early-exposed", read_early_exposed, NULL },
	{ "receive-written", receive_written, NULL },
	{ "read-then-send", read_then_send, NULL },
	{ "read-then-write", read_then_write, NULL },
	{ "read-then-invalidate", read_then_invalidate, NULL },
	{ "stale-send", stale_send, NULL },
	{ "stale-receive", stale_receive, NULL },
	{ "stale-target", write_to_grant, grant_stale },
	{ "no-grh", no_grh, NULL },
	{ "small-cq", small_cq, NULL },
	{ "leak", leak, NULL },
	{ "unacknowledged", unacknowledged, NULL },
	{ "destroy-blocks", destroy_blocks, NULL },
	{ "arms-and-waits", arms_and_waits, NULL },
	{ "arms-in-a-loop", arms_in_a_loop, NULL },
	{ "trusts-opcode", trusts_opcode, NULL },
};

int main(int argc, char **argv)
{
	return run_case(cases, sizeof(cases) / sizeof(cases[0]), argc, argv);
}
