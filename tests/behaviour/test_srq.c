/* Shared receive queues. Their depth and SGE limit at the post are in test_posting.c. */
#include "harness.h"

static const struct options shared = { .with_srq = true };

static struct ibv_srq_attr query_srq(struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;

	assert_int_equal(ibv_query_srq(srq, &attr), 0);
	return attr;
}

static int set_limit(struct ibv_srq *srq, uint32_t limit)
{
	return ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = limit }, IBV_SRQ_LIMIT);
}

/* Sends one message, which must take the receive @id. */
static void consume(struct pair pair, uint64_t id)
{
	perform(pair.a, new_send(pair.a, IBV_WR_SEND, id, SMALL_BYTES));
	assert_int_equal(expect_success(pair.b->recv_cq, id).qp_num, pair.b->qp->qp_num);
}

TEST(an_srq_reports_what_it_was_granted)
{
	struct ibv_pd *pd = new_pd(new_context());
	struct ibv_srq_init_attr init = { .srq_context = pd,
					  .attr = { .max_wr = 100, .max_sge = 3 } };
	struct ibv_srq *srq = own(OBJECT_SRQ, ibv_create_srq(pd, &init));
	struct ibv_srq_attr queried = query_srq(srq);

	assert_ptr_equal(srq->context, pd->context);
	assert_ptr_equal(srq->pd, pd);
	assert_ptr_equal(srq->srq_context, pd);
	assert_int_equal(init.attr.max_wr, 128);
	assert_true(init.attr.max_sge >= 3);
	assert_int_equal(queried.max_wr, init.attr.max_wr);
	assert_int_equal(queried.max_sge, init.attr.max_sge);
	assert_int_equal(queried.srq_limit, 0);
}

TEST(an_srq_needs_room_for_one_receive)
{
	struct ibv_srq_init_attr init = { .attr.max_sge = 1 };

	expect_refused(ibv_create_srq(new_pd(new_context()), &init), EINVAL);
}

static const struct transport sharers[] = { { "RC", IBV_QPT_RC }, { "UD", IBV_QPT_UD } };

TEST_EACH(qps_take_receives_in_order_and_completions_name_the_taker, sharers)
{
	struct pair first = pair_open((struct options){ .type = row->type, .with_srq = true });
	struct pair pairs[] = { first, pair_beside(first.b), pair_beside(first.b) };
	uint32_t depth = first.b->srq_granted.max_wr;

	for (int lap = 0; lap < 3; lap++) {
		post_recvs(first.b, depth);
		for (uint32_t id = 0; id < depth; id++)
			consume(pairs[id % COUNT_OF(pairs)], id);
	}
}

TEST(receives_polled_out_of_order_keep_their_ids_and_free_their_slots)
{
	const uint32_t depth = 4;
	struct pair slow =
		pair_open((struct options){ .with_srq = true, .cap.max_recv_wr = depth });
	struct endpoint lender = *slow.b;

	lender.recv_cq = new_cq(lender.context, 1);

	struct pair quick = pair_beside(&lender);

	deliver(slow, 1000);
	for (uint32_t id = 0; id < 5 * depth; id++) {
		deliver(quick, id);
		expect_success(quick.b->recv_cq, id);
	}
	expect_success(slow.b->recv_cq, 1000);
	post_recvs(slow.b, depth);
}

TEST_EACH(every_transfer_works_through_an_srq, transfers)
{
	struct pair pair = pair_open(shared);

	expect_transfer(pair, row->opcode, 100);
	expect_transfer(pair, row->opcode, 100000);
}

TEST(the_keys_of_a_receive_belong_to_the_pd_of_the_srq)
{
	struct endpoint *owner = endpoint_create(shared);
	struct endpoint lender = *owner;

	lender.pd = new_pd(owner->context);

	struct pair pair = pair_beside(&lender);

	post_recvs(owner, 1);
	consume(pair, 0);
	post_recvs(pair.b, 1);
	expect_outcome(pair.a, new_send(pair.a, IBV_WR_SEND, 0, SMALL_BYTES), IBV_WC_REM_OP_ERR);
	expect_wc(pair.b->recv_cq, 0, IBV_WC_LOC_PROT_ERR);
}

TEST(a_qp_on_an_srq_takes_no_receives_of_its_own)
{
	struct endpoint *endpoint = endpoint_open(shared);
	struct ibv_recv_wr *wr = new_recv(endpoint, 0, SMALL_BYTES);
	struct ibv_recv_wr *bad = NULL;

	assert_int_equal(ibv_post_recv(endpoint->qp, wr, &bad), EINVAL);
	assert_ptr_equal(bad, wr);
}

TEST(senders_wait_for_an_empty_srq)
{
	struct pair first = pair_open(shared);
	struct pair second = pair_beside(first.b);

	post_sends(first.a, IBV_WR_SEND, 1);
	post_sends(second.a, IBV_WR_SEND, 1);
	expect_no_wc(first.b->recv_cq);
	post_recvs(first.b, 2);
	expect_wcs(first.b->recv_cq, 0, 2, IBV_WC_SUCCESS);
	expect_success(first.a->send_cq, 0);
	expect_success(second.a->send_cq, 0);
}

TEST(the_limit_fires_once_when_fewer_receives_remain_and_can_be_set_again)
{
	struct pair pair = pair_open(shared);
	struct ibv_srq *srq = pair.b->srq;
	uint64_t id = 0;

	post_recvs(pair.b, 10);
	for (uint32_t limit = 8; limit >= 4; limit -= 4) {
		assert_int_equal(set_limit(srq, limit), 0);
		while (10 - id > limit)
			consume(pair, id++);
		expect_no_event(srq->context);
		assert_int_equal(query_srq(srq).srq_limit, limit);

		consume(pair, id++);
		expect_event(srq->context, IBV_EVENT_SRQ_LIMIT_REACHED, srq);
		assert_int_equal(query_srq(srq).srq_limit, 0);
		consume(pair, id++);
		expect_no_event(srq->context);
	}
}

TEST(the_limit_fires_without_a_poll)
{
	struct pair pair = pair_open(shared);

	post_recvs(pair.b, 1);
	assert_int_equal(set_limit(pair.b->srq, 1), 0);
	post_sends(pair.a, IBV_WR_SEND, 1);
	expect_event(pair.b->context, IBV_EVENT_SRQ_LIMIT_REACHED, pair.b->srq);
}

TEST(a_limit_of_zero_disarms)
{
	struct pair pair = pair_open(shared);

	post_recvs(pair.b, 1);
	assert_int_equal(set_limit(pair.b->srq, 1), 0);
	assert_int_equal(set_limit(pair.b->srq, 0), 0);
	consume(pair, 0);
	expect_no_event(pair.b->context);
}

TEST(a_bad_modification_changes_nothing)
{
	struct endpoint *endpoint = endpoint_create(shared);
	struct ibv_srq *srq = endpoint->srq;
	uint32_t depth = endpoint->srq_granted.max_wr;
	struct ibv_srq_attr larger = { .max_wr = 2 * depth, .srq_limit = 1 };

	assert_false(query_device(srq->context).orig_attr.device_cap_flags & IBV_DEVICE_SRQ_RESIZE);
	assert_int_equal(ibv_modify_srq(srq, &larger, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT), EINVAL);
	assert_int_equal(set_limit(srq, depth + 1), EINVAL);
	assert_int_equal(query_srq(srq).max_wr, depth);
	assert_int_equal(query_srq(srq).srq_limit, 0);
}

TEST_EACH(a_qp_in_error_reports_its_last_receive_and_leaves_the_rest_to_others, sharers)
{
	struct pair failing = pair_open((struct options){ .type = row->type, .with_srq = true });
	struct pair other = pair_beside(failing.b);

	post_recvs(failing.b, 2);
	consume(failing, 0);
	endpoint_move(failing.b, IBV_QPS_ERR);
	expect_qp_event(failing.b, IBV_EVENT_QP_LAST_WQE_REACHED);
	consume(other, 1);
	expect_unharmed(other.b);
}

TEST(a_failed_receive_costs_the_srq_only_that_receive)
{
	struct pair failing = pair_open(shared);
	struct pair other = pair_beside(failing.b);

	post_recvs(failing.b, 2);
	expect_outcome(failing.a, new_send(failing.a, IBV_WR_SEND, 0, KIB), IBV_WC_REM_INV_REQ_ERR);
	assert_int_equal(expect_wc(failing.b->recv_cq, 0, IBV_WC_LOC_LEN_ERR).qp_num,
			 failing.b->qp->qp_num);
	expect_qp_event(failing.b, IBV_EVENT_QP_LAST_WQE_REACHED);
	consume(other, 1);
}

TEST(an_srq_is_busy_while_a_qp_uses_it)
{
	struct pair pair = pair_open(shared);

	assert_int_equal(destroy(pair.b->srq), EBUSY);
	expect_traffic(pair);
	post_recvs(pair.b, 3);
	assert_int_equal(destroy(pair.b->qp), 0);
	assert_int_equal(destroy(pair.b->srq), 0);
	expect_no_wc(pair.b->recv_cq);
}
