#include "cases.h"

#include <err.h>
#include <string.h>
#include <sys/mman.h>

int run_case(const struct test_case *cases, size_t count, int argc, char **argv)
{
	for (const struct test_case *row = cases; argc == 2 && row < cases + count; row++) {
		if (strcmp(row->name, argv[1]) != 0)
			continue;
		if (row->server) {
			run_pair(row->client, row->server);
		} else {
			struct host host = new_host(ibv_open_device(first_device()), -1);

			row->client(&host);
		}
		return 0;
	}
	errx(2, "name a case");
}

struct ibv_qp_ex *new_loop_on(struct host *host, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr_ex attr = sender_attributes(host, IBV_QPT_RC, srq);

	attr.cap.max_send_wr = attr.cap.max_recv_wr = 16;
	attr.cap.max_recv_sge = 2;

	struct ibv_qp *qp = ibv_create_qp_ex(host->context, &attr);

	CHECK(qp);
	connect_qp(qp, attributes_towards(address_of(qp)));
	return ibv_qp_to_qp_ex(qp);
}

struct ibv_qp_ex *new_loop(struct host *host)
{
	return new_loop_on(host, NULL);
}

void replace_pages(const struct ibv_mr *mr, size_t bytes)
{
	CHECK(mmap(mr->addr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
		   -1, 0) == mr->addr);
}

void add_entry(struct ibv_qp_ex *qp)
{
	RECEIVE(qp, (struct ibv_sge){ 0 });
	SEND(qp, (struct ibv_sge){ 0 }, IBV_SEND_SIGNALED);
	expect_completion(qp->qp_base.send_cq, IBV_WC_SEND);
}

struct ibv_qp_ex *new_loop_with_entry(struct host *host)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(host->context);
	struct host own = *host;

	own.send_cq = ibv_create_cq(host->context, QUEUE_DEPTH, NULL, NULL, 0);
	own.recv_cq = ibv_create_cq(host->context, QUEUE_DEPTH, NULL, channel, 0);
	CHECK(channel && own.send_cq && own.recv_cq);

	struct ibv_qp_ex *qp = new_loop(&own);

	add_entry(qp);
	return qp;
}

struct ibv_cq *new_cq_with_event(struct host *host)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(host->context);
	struct host own = *host;
	void *context;

	own.send_cq = ibv_create_cq(host->context, QUEUE_DEPTH, NULL, channel, 0);
	CHECK(channel && own.send_cq && ibv_req_notify_cq(own.send_cq, 0) == 0);

	struct ibv_qp_ex *qp = new_loop(&own);

	RDMA(qp, WRITE, (struct ibv_sge){ 0 }, (struct grant){ 0 }, IBV_SEND_SIGNALED);
	CHECK(ibv_get_cq_event(channel, &own.send_cq, &context) == 0);
	CHECK(ibv_destroy_qp(&qp->qp_base) == 0);
	return own.send_cq;
}
