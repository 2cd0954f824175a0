/* Queues whose requests are signed, as MLX5_QP_SIGNATURE asks, and requests that fail the check. */
#include <uroce/uroce.h>

#include "harness.h"

static struct pair signed_pair(struct options options)
{
	set_variable("MLX5_QP_SIGNATURE", "");
	set_variable("MLX5_SRQ_SIGNATURE", "0");
	return pair_open(options);
}

TEST_EACH(signed_requests_do_what_others_do, transfers)
{
	for (int with_srq = 0; with_srq < 2; with_srq++) {
		struct pair pair = signed_pair((struct options){
			.with_srq = with_srq, .cap.max_send_wr = 64, .cap.max_recv_wr = 4 });

		/* Round both rings. */
		for (uint32_t bytes = 0; bytes < 7000; bytes += 100)
			expect_transfer(pair, row->opcode, bytes);
	}
}

TEST(signed_requests_survive_retries_and_may_be_inline_or_built)
{
	struct pair pair = signed_pair((struct options){ .send_ops = IBV_QP_EX_WITH_SEND });
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(pair.a->qp);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	for (qp->wr_id = 0; qp->wr_id < 2; qp->wr_id++) {
		ibv_wr_send(qp);
		ibv_wr_set_inline_data(qp, (char[]){ "odd" }, 3);
	}
	assert_int_equal(ibv_wr_complete(qp), 0);
	expect_no_wc(pair.a->send_cq);
	post_recvs(pair.b, 2);
	expect_wcs(pair.a->send_cq, 0, 2, IBV_WC_SUCCESS);
	expect_wcs(pair.b->recv_cq, 0, 2, IBV_WC_SUCCESS);
	assert_memory_equal(pair.b->buffer, "odd", 3);
}

TEST_EACH(a_corrupt_send_fails_in_its_turn_and_does_nothing, operations)
{
	struct pair pair = signed_pair((struct options){ 0 });
	struct ibv_send_wr *wr = new_send(pair.a, row->opcode, 1, SMALL_BYTES);

	fill(pair.a->buffer, SMALL_BYTES);
	post_send(pair.a, new_send(pair.a, IBV_WR_SEND, 0, 0));
	assert_int_equal(uroce_corrupt_next_wqe(pair.a->qp, UROCE_SEND_QUEUE), 0);
	wr->next = new_send(pair.a, IBV_WR_RDMA_WRITE, 2, SMALL_BYTES);
	post_send(pair.a, wr);
	post_recvs(pair.b, 2);
	expect_success(pair.a->send_cq, 0);
	expect_wc(pair.a->send_cq, 1, IBV_WC_LOC_QP_OP_ERR);
	expect_wc(pair.a->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	expect_state(pair.a, IBV_QPS_ERR);
	expect_success(pair.b->recv_cq, 0);
	expect_unharmed(pair.b);
	assert_true(all_zero(pair.b->buffer, SMALL_BYTES));
	expect_traffic(pair_reconnect(pair));
}

static const struct {
	const char *name;
	struct options options;
	enum ibv_wr_opcode opcode;
	uint32_t bytes;
} receivers[] = {
	{ "small SEND", { 0 }, IBV_WR_SEND, 8 },
	{ "empty SEND", { 0 }, IBV_WR_SEND, 0 },
	{ "large SEND", { 0 }, IBV_WR_SEND, 10000 },
	{ "WRITE with immediate", { 0 }, IBV_WR_RDMA_WRITE_WITH_IMM, 0 },
	{ "small SEND to an SRQ", { .with_srq = true }, IBV_WR_SEND, 8 },
	{ "large SEND to an SRQ", { .with_srq = true }, IBV_WR_SEND, 10000 },
	{ "UC", { .type = IBV_QPT_UC }, IBV_WR_SEND, 8 },
	{ "UD", { .type = IBV_QPT_UD }, IBV_WR_SEND, 8 },
};

TEST_EACH(a_corrupt_receive_fails_and_is_not_filled, receivers)
{
	struct pair pair = signed_pair(row->options);
	bool is_reliable = pair.a->qp->qp_type == IBV_QPT_RC;

	expect_traffic(pair);
	memset(pair.b->buffer, 0, BUFFER_BYTES);
	assert_int_equal(pair.b->srq ? uroce_corrupt_next_srq_wqe(pair.b->srq)
				     : uroce_corrupt_next_wqe(pair.b->qp, UROCE_RECEIVE_QUEUE),
			 0);
	post_recv(pair.b, new_recv(pair.b, 1, BUFFER_BYTES));
	post_recv(pair.b, new_recv(pair.b, 2, BUFFER_BYTES));
	expect_outcome(pair.a, new_send(pair.a, row->opcode, 0, row->bytes),
		       is_reliable ? IBV_WC_REM_OP_ERR : IBV_WC_SUCCESS);
	expect_wc(pair.b->recv_cq, 1, IBV_WC_LOC_QP_OP_ERR);
	expect_state(pair.b, IBV_QPS_ERR);
	assert_true(all_zero(pair.b->buffer, BUFFER_BYTES));
	if (pair.b->srq) {
		struct pair other = pair_beside(pair.b);

		perform(other.a, new_send(other.a, IBV_WR_SEND, 0, SMALL_BYTES));
	}
	expect_wc(pair.b->recv_cq, 2, pair.b->srq ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR);
}

TEST(only_a_queue_that_was_created_signed_can_be_corrupted)
{
	struct endpoint *plain = endpoint_open((struct options){ 0 });

	set_variable("MLX5_QP_SIGNATURE", "1");

	struct endpoint *half = endpoint_open((struct options){ .with_srq = true });

	assert_int_equal(uroce_corrupt_next_wqe(plain->qp, UROCE_SEND_QUEUE), EINVAL);
	assert_int_equal(uroce_corrupt_next_wqe(plain->qp, UROCE_RECEIVE_QUEUE), EINVAL);
	assert_int_equal(uroce_corrupt_next_wqe(half->qp, UROCE_RECEIVE_QUEUE), EINVAL);
	assert_int_equal(uroce_corrupt_next_wqe(half->qp, (enum uroce_queue)2), EINVAL);
	assert_int_equal(uroce_corrupt_next_srq_wqe(half->srq), EINVAL);
	assert_int_equal(uroce_corrupt_next_wqe(NULL, UROCE_SEND_QUEUE), EINVAL);
	assert_int_equal(uroce_corrupt_next_srq_wqe(NULL), EINVAL);
	expect_traffic((struct pair){ plain, plain });
	expect_traffic((struct pair){ half, half });
}
