/* Programs for --strict, each of which runs the case that its argument names. */
#pragma once

#include <stddef.h>

#include "support.h"

#define PAGE_BYTES 4096
#define LARGE_BYTES 16384 /* Too much to ride beside a completion. */
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

/* Without a server, the client is alone. */
struct test_case {
	const char *name;
	void (*client)(struct host *host);
	void (*server)(struct host *host);
};

int run_case(const struct test_case *cases, size_t count, int argc, char **argv);

/* These are macros, so that the site of the post is the line that has them. */

#define POST(qp, ...)                                                                              \
	CHECK(ibv_post_send(&(qp)->qp_base, &(struct ibv_send_wr){ .num_sge = 1, __VA_ARGS__ },    \
			    &(struct ibv_send_wr *){ NULL }) == 0)

#define SEND(qp, sge, flags)                                                                       \
	POST(qp, .opcode = IBV_WR_SEND, .sg_list = (struct ibv_sge[]){ sge }, .send_flags = (flags))

#define RDMA(qp, verb, sge, grant, flags)                                                          \
	POST(qp, .opcode = IBV_WR_RDMA_##verb, .sg_list = (struct ibv_sge[]){ sge },               \
	     .send_flags = (flags), .wr.rdma = { (grant).address, (grant).rkey })

#define RECEIVE(qp, sge)                                                                           \
	CHECK(ibv_post_recv(                                                                       \
		      &(qp)->qp_base,                                                              \
		      &(struct ibv_recv_wr){ .sg_list = (struct ibv_sge[]){ sge }, .num_sge = 1 }, \
		      &(struct ibv_recv_wr *){ NULL }) == 0)

/* An RC QP that is connected to itself. */
struct ibv_qp_ex *new_loop(struct host *host);
struct ibv_qp_ex *new_loop_on(struct host *host, struct ibv_srq *srq);

/* Gives the region's first @bytes new pages at the same address, as free() and malloc() may. */
void replace_pages(const struct ibv_mr *mr, size_t bytes);

/* Its receive CQ has a channel of its own, holds one entry, and is not armed. */
struct ibv_qp_ex *new_loop_with_entry(struct host *host);

/* Returns once that CQ has another. */
void add_entry(struct ibv_qp_ex *qp);

/* Makes a CQ that has had one event, which is not acknowledged. Nothing else uses it. */
struct ibv_cq *new_cq_with_event(struct host *host);
