/* Completion queues: sizes, polling, overflow, cleaning and resizing. */
#include "dca_fixture.h"

static const struct {
	const char *name;
	int asked;
	int granted;
} sizes[] = {
	{ "1", 1, 63 },	     { "63", 63, 63 },	  { "64", 64, 127 },
	{ "127", 127, 127 }, { "128", 128, 255 }, { "1000", 1000, 1023 },
};

TEST_EACH(the_size_is_rounded_up_and_exactly_that_many_entries_fit, sizes)
{
	struct pair pair = pair_open(
		(struct options){ .cqe = row->asked, .cap.max_recv_wr = row->granted + 1 });

	assert_int_equal(pair.b->recv_cq->cqe, row->granted);
	deliver_many(pair, row->granted);
	expect_no_event(pair.b->context);
	expect_wcs(pair.b->recv_cq, 0, row->granted, IBV_WC_SUCCESS);

	deliver_many(pair, row->granted);
	post_recvs(pair.b, 1);
	post_sends(pair.a, IBV_WR_SEND, 1);
	expect_event(pair.b->context, IBV_EVENT_CQ_ERR, pair.b->recv_cq);
}

static void expect_creation_invalid(struct ibv_context *context, int cqe, int vector)
{
	struct ibv_cq_init_attr_ex init = { .cqe = cqe, .comp_vector = vector };

	expect_refused(ibv_create_cq(context, cqe, NULL, NULL, vector), EINVAL);
	expect_refused(ibv_create_cq_ex(context, &init), EINVAL);
}

TEST(a_size_or_vector_out_of_range_is_invalid)
{
	struct ibv_context *context = new_context();

	expect_creation_invalid(context, 0, 0);
	expect_creation_invalid(context, -1, 0);
	expect_creation_invalid(context, query_device(context).orig_attr.max_cqe + 1, 0);
	expect_creation_invalid(context, 1, -1);
	expect_creation_invalid(context, 1, context->num_comp_vectors);
}

TEST(an_empty_cq_of_the_largest_size_is_under_one_mib_resident_and_works)
{
	struct pair pair = rc_pair();
	struct endpoint lender = *pair.b;
	int largest = query_device(lender.context).orig_attr.max_cqe;

	/* Otherwise the engine may make its buffers for the wire during the measurement. */
	expect_traffic(pair);

	size_t before = resident_bytes();

	lender.recv_cq = new_cq(lender.context, largest);
	expect_no_wc(lender.recv_cq);
	assert_in_range(resident_bytes(), 0, before + MIB - 1);
	assert_true(lender.recv_cq->cqe >= largest);
	expect_traffic(pair_beside(&lender));
}

TEST(a_poll_returns_the_oldest_entries_and_no_more_than_asked)
{
	struct pair pair = rc_pair();
	struct ibv_wc wcs[8] = { [3].wr_id = 99 };

	assert_int_equal(ibv_poll_cq(pair.b->recv_cq, 8, wcs), 0);
	deliver_many(pair, 5);
	assert_int_equal(ibv_poll_cq(pair.b->recv_cq, 0, wcs), 0);
	assert_int_equal(ibv_poll_cq(pair.b->recv_cq, 3, wcs), 3);
	assert_int_equal(wcs[3].wr_id, 99);
	assert_int_equal(ibv_poll_cq(pair.b->recv_cq, 5, wcs + 3), 2);
	for (size_t id = 0; id < 5; id++)
		assert_int_equal(wcs[id].wr_id, id);
}

TEST(each_work_queue_keeps_its_order_on_a_shared_cq)
{
	const uint32_t count = 50;
	struct endpoint lender = *endpoint_create((struct options){ 0 });

	lender.recv_cq = lender.send_cq;

	struct pair pair = pair_open((struct options){ .sibling = &lender });
	uint64_t next[2][2] = { 0 };

	post_recvs(pair.a, count);
	post_recvs(pair.b, count);
	post_sends(pair.a, IBV_WR_SEND, count);
	post_sends(pair.b, IBV_WR_SEND, count);
	for (uint32_t i = 0; i < 4 * count; i++) {
		struct ibv_wc wc = next_wc(lender.send_cq);
		bool of_b = wc.qp_num == pair.b->qp->qp_num;

		assert_int_equal(wc.status, IBV_WC_SUCCESS);
		assert_true(of_b || wc.qp_num == pair.a->qp->qp_num);
		assert_int_equal(wc.wr_id, next[of_b][wc.opcode == IBV_WC_RECV]++);
	}
	expect_no_wc(lender.send_cq);
}

TEST(completions_name_their_qps_on_a_shared_cq_and_srq)
{
	struct options options = { .with_srq = true };
	struct endpoint *endpoints[20];

	for (size_t i = 0; i < COUNT_OF(endpoints); i++) {
		endpoints[i] = endpoint_open(options);
		options.sibling = endpoints[0];
	}
	for (size_t i = 0; i < COUNT_OF(endpoints); i++)
		deliver((struct pair){ endpoints[i * 7 % 20], endpoints[i * 7 % 20] }, i);
	for (size_t i = 0; i < COUNT_OF(endpoints); i++)
		assert_int_equal(expect_success(endpoints[0]->recv_cq, i).qp_num,
				 endpoints[i * 7 % 20]->qp->qp_num);
}

TEST(an_error_entry_carries_its_id_and_frees_its_slot)
{
	struct endpoint *endpoint = endpoint_open((struct options){ 0 });
	struct ibv_qp_cap cap = endpoint->granted;

	provoke_local_error(endpoint);
	for (int lap = 0; lap < 3; lap++) {
		post_sends(endpoint, IBV_WR_SEND, cap.max_send_wr);
		post_recvs(endpoint, cap.max_recv_wr);
		expect_wcs(endpoint->send_cq, 0, cap.max_send_wr, IBV_WC_WR_FLUSH_ERR);
		expect_wcs(endpoint->recv_cq, 0, cap.max_recv_wr, IBV_WC_WR_FLUSH_ERR);
	}
}

TEST(an_error_entry_does_not_lose_the_good_ones_polled_with_it)
{
	struct pair pair = rc_pair();
	struct ibv_wc wcs[8];

	deliver_many(pair, 3);
	post_recv(pair.b, new_recv(pair.b, 3, 0));
	arm(pair.b->recv_cq);
	post_sends(pair.a, IBV_WR_SEND, 1);
	expect_cq_event(pair.b->recv_cq);
	assert_int_equal(ibv_poll_cq(pair.b->recv_cq, COUNT_OF(wcs), wcs), 4);
	for (size_t id = 0; id < 4; id++) {
		assert_int_equal(wcs[id].wr_id, id);
		assert_int_equal(wcs[id].status, id < 3 ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR);
	}
}

TEST(a_cq_is_busy_while_a_qp_uses_it)
{
	struct pair pair = rc_pair();

	assert_int_equal(destroy(pair.b->send_cq), EBUSY);
	assert_int_equal(destroy(pair.b->recv_cq), EBUSY);
	expect_traffic(pair);
	assert_int_equal(destroy(pair.b->qp), 0);
	assert_int_equal(destroy(pair.b->send_cq), 0);
	assert_int_equal(destroy(pair.b->recv_cq), 0);
}

static struct ibv_cq *overflow_with_receives(struct pair pair, uint32_t count)
{
	post_recvs(pair.b, count);
	post_sends(pair.a, IBV_WR_SEND, count);
	return pair.b->recv_cq;
}

static struct ibv_cq *overflow_with_sends(struct pair pair, uint32_t count)
{
	post_sends(pair.b, IBV_WR_RDMA_WRITE, count);
	return pair.b->send_cq;
}

static const struct {
	const char *name;
	struct ibv_cq *(*overflow)(struct pair pair, uint32_t count);
} overflows[] = { { "by receives", overflow_with_receives }, { "by sends", overflow_with_sends } };

/* Only b's CQs are small. */
static struct pair pair_with_small_cqs(uint32_t cq_flags)
{
	struct endpoint *b = endpoint_create((struct options){ .cqe = 1, .cq_flags = cq_flags });

	return pair_connect(pair_of(endpoint_create((struct options){ 0 }), b));
}

TEST_EACH(an_overflow_fails_the_cq_and_each_of_its_qps_once, overflows)
{
	struct pair pair = pair_with_small_cqs(0);
	struct endpoint *idle = pair_beside(pair.b).b;
	struct ibv_cq *cq = row->overflow(pair, pair.b->recv_cq->cqe + 1);
	struct ibv_qp *failed[2];

	expect_event(cq->context, IBV_EVENT_CQ_ERR, cq);
	for (size_t i = 0; i < COUNT_OF(failed); i++) {
		struct ibv_async_event event = take_event(cq->context);

		ibv_ack_async_event(&event);
		assert_int_equal(event.event_type, IBV_EVENT_QP_FATAL);
		failed[i] = event.element.qp;
		assert_true(failed[i] == pair.b->qp || failed[i] == idle->qp);
	}
	assert_ptr_not_equal(failed[0], failed[1]);
	expect_state(pair.b, IBV_QPS_ERR);
	expect_state(idle, IBV_QPS_ERR);
	expect_wcs(cq, 0, cq->cqe, IBV_WC_SUCCESS);
	assert_false(poll_within(cq, &(struct ibv_wc){ 0 }, QUIET_MS));
	expect_no_event(cq->context);
}

TEST(a_flush_can_overflow_too)
{
	struct endpoint *endpoint = pair_with_small_cqs(0).b;
	struct ibv_cq *cq = endpoint->recv_cq;

	post_recvs(endpoint, cq->cqe + 1);
	endpoint_move(endpoint, IBV_QPS_ERR);
	expect_event(cq->context, IBV_EVENT_CQ_ERR, cq);
	expect_wcs(cq, 0, cq->cqe, IBV_WC_WR_FLUSH_ERR);
}

TEST_EACH(a_qp_on_an_overflowed_cq_cannot_leave_reset, overflows)
{
	struct pair pair = pair_with_small_cqs(0);
	struct ibv_cq *cq = row->overflow(pair, pair.b->recv_cq->cqe + 1);
	int mask = required_mask(IBV_QPT_RC, IBV_QPS_INIT);

	expect_event(cq->context, IBV_EVENT_CQ_ERR, cq);
	expect_qp_event(pair.b, IBV_EVENT_QP_FATAL);
	endpoint_move(pair.b, IBV_QPS_RESET);
	assert_int_equal(endpoint_modify(pair.b, IBV_QPS_INIT, mask), EINVAL);
	expect_state(pair.b, IBV_QPS_RESET);
}

TEST(an_overflow_spares_qps_on_other_cqs)
{
	struct pair pair = pair_with_small_cqs(0);
	struct endpoint lender = *pair.b;

	lender.send_cq = new_cq(lender.context, 1);

	struct pair spared = pair_beside(&lender);

	expect_event(lender.context, IBV_EVENT_CQ_ERR,
		     overflow_with_sends(pair, pair.b->send_cq->cqe + 1));
	expect_qp_event(pair.b, IBV_EVENT_QP_FATAL);
	expect_traffic(spared);
	expect_unharmed(spared.b);
}

TEST(a_cq_that_ignores_overruns_goes_on_working)
{
	const uint32_t count = 100;
	struct pair pair = pair_with_small_cqs(IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN);
	struct ibv_wc wc;

	deliver_many(pair, count);
	for (uint32_t polled = 0; poll_within(pair.b->recv_cq, &wc, QUIET_MS); polled++) {
		assert_int_equal(wc.status, IBV_WC_SUCCESS);
		assert_in_range(wc.wr_id, 0, count - 1);
		assert_in_range(polled, 0, count - 1);
	}
	expect_unharmed(pair.b);
	expect_traffic(pair);
}

static void destroy_qp(struct endpoint *endpoint)
{
	assert_int_equal(destroy(endpoint->qp), 0);
}

static void reset_qp(struct endpoint *endpoint)
{
	endpoint_move(endpoint, IBV_QPS_RESET);
}

static const struct {
	const char *name;
	void (*clean)(struct endpoint *endpoint);
} cleanings[] = { { "destroyed", destroy_qp }, { "reset", reset_qp } };

/* Leaves an entry with this id in b's receive CQ, and one on its way to b's send CQ. */
static void leave_entries(struct pair pair, uint64_t id)
{
	deliver(pair, id);
	post_recv(pair.a, new_recv(pair.a, id, SMALL_BYTES));
	post_send(pair.b, new_send(pair.b, IBV_WR_SEND, id, SMALL_BYTES));
	expect_success(pair.a->recv_cq, id);
}

TEST_EACH(a_qp_takes_its_entries_with_it_and_the_rest_keep_their_order, cleanings)
{
	struct pair going = rc_pair();
	struct pair staying = pair_beside(going.b);

	for (uint64_t id = 0; id < 10; id++) {
		leave_entries(going, 100 + id);
		leave_entries(staying, id);
	}
	row->clean(going.b);

	/* A new QP may reuse what the old one had, but not its entries. */
	leave_entries(pair_beside(staying.b), 10);
	expect_wcs(staying.b->recv_cq, 0, 11, IBV_WC_SUCCESS);
	expect_no_wc(staying.b->recv_cq);
	for (uint64_t kept = 0, i = 0; i < 11; i++) {
		struct ibv_wc wc = next_wc(staying.b->send_cq);

		assert_int_equal(wc.wr_id, wc.qp_num == staying.b->qp->qp_num ? kept++ : 10);
	}
	expect_no_wc(staying.b->send_cq);
}

TEST_EACH(cleaned_entries_give_back_their_room_in_the_cq, cleanings)
{
	struct pair going = pair_with_small_cqs(0);
	struct pair staying = pair_beside(going.b);
	struct ibv_cq *cq = going.b->recv_cq;

	deliver(staying, 1000);
	deliver_many(going, cq->cqe - 1);
	row->clean(going.b);
	deliver_many(staying, cq->cqe - 1);
	expect_success(cq, 1000);
	expect_wcs(cq, 0, cq->cqe - 1, IBV_WC_SUCCESS);
	expect_unharmed(staying.b);
}

TEST_EACH(cleaned_entries_give_back_their_srq_slots, cleanings)
{
	const uint32_t depth = 8;
	struct pair going =
		pair_open((struct options){ .with_srq = true, .cap.max_recv_wr = depth });
	struct pair staying = pair_beside(going.b);

	deliver_many(going, depth);
	row->clean(going.b);
	deliver_many(staying, depth);
	expect_wcs(staying.b->recv_cq, 0, depth, IBV_WC_SUCCESS);
}

/* Numbers are used again late, so QPs are made until this one's comes round. */
TEST(a_qp_inherits_no_completion_with_its_number)
{
	struct endpoint *lender = endpoint_create((struct options){ .with_srq = true });
	struct endpoint *old = endpoint_open((struct options){ .sibling = lender });
	struct ibv_qp_init_attr init = minimal_qp(lender->send_cq, IBV_QPT_RC);
	uint32_t number = old->qp->qp_num;

	deliver((struct pair){ old, old }, 1);
	write_unpolled(old);
	stay_quiet();
	assert_int_equal(destroy(old->qp), 0);
	init.recv_cq = lender->recv_cq;
	init.srq = lender->srq;
	for (int tries = 0;
	     (old->qp = own(OBJECT_QP, ibv_create_qp(lender->pd, &init)))->qp_num != number;
	     tries++) {
		require(tries < 100000, "the number is not used again");
		assert_int_equal(destroy(old->qp), 0);
	}

	struct pair pair = pair_reconnect((struct pair){ old, old });

	expect_no_wc(lender->send_cq);
	expect_no_wc(lender->recv_cq);
	expect_traffic(pair);
}

TEST(the_move_to_err_removes_no_entry)
{
	struct pair pair = rc_pair();

	deliver_many(pair, 3);
	post_recv(pair.b, new_recv(pair.b, 3, 0));
	endpoint_move(pair.b, IBV_QPS_ERR);
	expect_wcs(pair.b->recv_cq, 0, 3, IBV_WC_SUCCESS);
	expect_wc(pair.b->recv_cq, 3, IBV_WC_WR_FLUSH_ERR);
}

TEST(growing_keeps_the_entries_of_a_wrapped_cq_and_makes_room)
{
	struct pair pair = pair_open((struct options){ .cqe = 63, .cap.max_recv_wr = 256 });
	struct ibv_cq *cq = pair.b->recv_cq;

	deliver_many(pair, 40);
	expect_wcs(cq, 0, 40, IBV_WC_SUCCESS);
	deliver_many(pair, 63);
	assert_int_equal(ibv_resize_cq(cq, 200), 0);
	assert_int_equal(cq->cqe, 255);
	for (int id = 63; id < cq->cqe; id++)
		deliver(pair, id);
	expect_wcs(cq, 0, cq->cqe, IBV_WC_SUCCESS);
	expect_unharmed(pair.b);
}

TEST(growing_keeps_send_entries_too)
{
	struct pair pair = pair_open((struct options){ .cqe = 63 });

	post_sends(pair.a, IBV_WR_RDMA_WRITE, 63);
	assert_int_equal(ibv_resize_cq(pair.a->send_cq, 127), 0);
	post_sends(pair.a, IBV_WR_RDMA_WRITE, 64);
	expect_no_event(pair.a->context);
	expect_wcs(pair.a->send_cq, 0, 63, IBV_WC_SUCCESS);
	expect_wcs(pair.a->send_cq, 0, 64, IBV_WC_SUCCESS);
}

TEST(shrinking_stops_at_the_unpolled_entries)
{
	struct pair pair = rc_pair();
	struct ibv_cq *cq = pair.b->recv_cq;
	const int before = cq->cqe;
	const int refused[] = { 9, -1, query_device(cq->context).orig_attr.max_cqe + 1 };

	deliver_many(pair, 10);
	for (size_t i = 0; i < COUNT_OF(refused); i++) {
		assert_int_equal(ibv_resize_cq(cq, refused[i]), EINVAL);
		assert_int_equal(cq->cqe, before);
	}
	assert_int_equal(ibv_resize_cq(cq, 10), 0);
	assert_in_range(cq->cqe, 10, before);
	expect_wcs(cq, 0, 10, IBV_WC_SUCCESS);
	expect_traffic(pair);
}
