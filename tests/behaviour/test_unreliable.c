/* UC, and what UD shares with it: the responder never answers, so a sender cannot tell. */
#include "harness.h"

static struct pair pair_over(enum ibv_qp_type type)
{
	return pair_open((struct options){ .type = type });
}

static const struct operation uc_operations[] = {
	{ "SEND", IBV_WR_SEND },
	{ "SEND with immediate", IBV_WR_SEND_WITH_IMM },
	{ "WRITE", IBV_WR_RDMA_WRITE },
	{ "WRITE with immediate", IBV_WR_RDMA_WRITE_WITH_IMM },
};

/* Nothing is sent again, so the longest stays well within a socket's buffer. */
TEST_EACH(uc_moves_exactly_the_bytes_asked_for, uc_operations)
{
	const uint32_t sizes[] = { 0, 1, 64, 65, 1024, 1025, 4096, 4097, 20001 };
	struct pair pair = pair_over(IBV_QPT_UC);

	for (size_t i = 0; i < COUNT_OF(sizes); i++)
		expect_transfer(pair, row->opcode, sizes[i]);
}

TEST_EACH(a_message_with_no_receive_is_dropped, unreliable_transports)
{
	struct pair pair = pair_over(row->type);

	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES));
	wait_until_sent_arrives(pair.a);
	expect_traffic(pair);
	expect_unharmed(pair.b);
}

TEST_EACH(a_message_for_a_qp_that_is_not_ready_is_dropped, unreliable_transports)
{
	struct pair pair = pair_create((struct options){ .type = row->type });

	endpoint_bring_up(pair.a, IBV_QPS_RTS);
	endpoint_bring_up(pair.b, IBV_QPS_INIT);
	post_recvs(pair.b, 1);
	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES));
	expect_no_wc(pair.b->recv_cq);
	expect_state(pair.b, IBV_QPS_INIT);
}

TEST_EACH(a_message_for_a_destroyed_qp_succeeds, unreliable_transports)
{
	struct pair pair = pair_over(row->type);

	expect_traffic(pair);
	assert_int_equal(destroy(pair.b->qp), 0);
	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES));
	expect_unharmed(pair.a);
}

TEST_EACH(a_message_for_a_qp_of_another_transport_is_dropped, unreliable_transports)
{
	struct pair pair =
		pair_connect(pair_of(endpoint_create((struct options){ .type = row->type }),
				     endpoint_create((struct options){ 0 })));

	post_recv(pair.b, new_recv(pair.b, 2, KIB));
	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES));
	expect_unharmed(pair.b);
}

TEST_EACH(any_psn_starts_a_message, unreliable_transports)
{
	struct pair pair = pair_create((struct options){ .type = row->type });

	pair.b->attr.rq_psn ^= 0x123456;
	expect_traffic(pair_connect(pair));
	expect_traffic(pair);
}

static const struct {
	const char *name;
	enum ibv_wr_opcode opcode;
	bool forbidden_by_qp; /* Otherwise the key is wrong. */
} bad_writes[] = {
	{ "bad key", IBV_WR_RDMA_WRITE, false },
	{ "bad key, with immediate", IBV_WR_RDMA_WRITE_WITH_IMM, false },
	{ "forbidden", IBV_WR_RDMA_WRITE, true },
	{ "forbidden, with immediate", IBV_WR_RDMA_WRITE_WITH_IMM, true },
};

TEST_EACH(uc_drops_a_bad_write_and_keeps_the_receive, bad_writes)
{
	struct pair pair = pair_create((struct options){ .type = IBV_QPT_UC });
	struct ibv_send_wr *wr = new_send(pair.a, row->opcode, 1, KIB);

	if (row->forbidden_by_qp)
		pair.b->attr.qp_access_flags = 0;
	else
		wr->wr.rdma.rkey = ibv_inc_rkey(wr->wr.rdma.rkey);
	pair_connect(pair);
	fill(pair.a->buffer, KIB);
	post_recvs(pair.b, 1);
	perform(pair.a, wr);
	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 2, 0));
	assert_int_equal(expect_success(pair.b->recv_cq, 0).opcode, IBV_WC_RECV);
	assert_true(all_zero(pair.b->buffer, KIB));
	expect_unharmed(pair.b);
}

static void expect_only_receiver_fails(struct pair pair, struct ibv_recv_wr *recv, uint32_t bytes,
				       enum ibv_wc_status status)
{
	fill(pair.a->buffer, bytes);
	recv->next = new_recv(pair.b, recv->wr_id + 1, KIB);
	post_recv(pair.b, recv);
	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 0, bytes));
	expect_wc(pair.b->recv_cq, recv->wr_id, status);
	expect_wc(pair.b->recv_cq, recv->wr_id + 1, IBV_WC_WR_FLUSH_ERR);
	expect_state(pair.b, IBV_QPS_ERR);
	expect_unharmed(pair.a);
}

TEST_EACH(too_small_a_receive_fails_only_the_receiver, unreliable_transports)
{
	struct pair pair = pair_over(row->type);
	uint32_t room = header_bytes(pair.b) + 99;

	expect_only_receiver_fails(pair, new_recv(pair.b, 1, room), 100, IBV_WC_LOC_LEN_ERR);
	assert_true(all_zero(pair.b->buffer + room, KIB));
}

TEST_EACH(a_bad_key_in_a_receive_fails_only_the_receiver, unreliable_transports)
{
	struct pair pair = pair_over(row->type);
	struct ibv_recv_wr *recv = new_recv(pair.b, 1, KIB);

	recv->sg_list[0].lkey = ibv_inc_rkey(pair.b->mr->lkey);
	expect_only_receiver_fails(pair, recv, 100, IBV_WC_LOC_PROT_ERR);
	assert_true(all_zero(pair.b->buffer, KIB));
}

TEST_EACH(a_failed_send_stops_only_the_send_queue, unreliable_transports)
{
	struct pair pair = pair_over(row->type);
	struct ibv_send_wr *list = new_send_list(pair.a, IBV_WR_SEND, 4);
	struct ibv_sge bad = { (uintptr_t)pair.a->buffer, 1, ibv_inc_rkey(pair.a->mr->lkey) };

	post_recvs(pair.a, 1);
	post_recvs(pair.b, 4);
	list[1].sg_list = &bad;
	perform(pair.a, list);
	expect_wc(pair.a->send_cq, 1, IBV_WC_LOC_PROT_ERR);
	expect_wcs(pair.a->send_cq, 2, 4, IBV_WC_WR_FLUSH_ERR);
	expect_state(pair.a, IBV_QPS_SQE);
	expect_outcome(pair.a, &list[3], IBV_WC_WR_FLUSH_ERR);

	perform(pair.b, new_send(pair.b, IBV_WR_SEND, 0, SMALL_BYTES));
	expect_success(pair.a->recv_cq, 0);
	expect_success(pair.b->recv_cq, 0);
	expect_unharmed(pair.b);
}

TEST_EACH(sending_resumes_after_the_move_from_sqe_to_rts, unreliable_transports)
{
	struct pair pair = pair_over(row->type);

	provoke_local_error(pair.a);
	expect_state(pair.a, IBV_QPS_SQE);
	endpoint_move(pair.a, IBV_QPS_RTS);
	expect_traffic(pair);
}
