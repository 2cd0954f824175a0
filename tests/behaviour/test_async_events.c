/* How asynchronous events are delivered and acknowledged. Most causes are tested elsewhere. */
#include "harness.h"

static const struct options shared = { .with_srq = true, .cqe = 1 };

static void *raise_qp_event(struct pair pair)
{
	endpoint_move(pair.b, IBV_QPS_ERR);
	return pair.b->qp;
}

static void *raise_srq_event(struct pair pair)
{
	struct ibv_srq_attr attr = { .srq_limit = 1 };

	post_recvs(pair.b, 1);
	assert_int_equal(ibv_modify_srq(pair.b->srq, &attr, IBV_SRQ_LIMIT), 0);
	post_sends(pair.a, IBV_WR_SEND, 1);
	return pair.b->srq;
}

static void *raise_cq_event(struct pair pair)
{
	post_sends(pair.b, IBV_WR_RDMA_WRITE, pair.b->send_cq->cqe + 1);
	return pair.b->send_cq;
}

static bool use_qp(void *qp)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;

	return !ibv_query_qp(qp, &attr, IBV_QP_STATE, &init) && attr.qp_state == IBV_QPS_ERR;
}

static bool use_srq(void *srq)
{
	struct ibv_srq_attr attr = { .srq_limit = 1 };
	struct ibv_recv_wr wr = { 0 };
	struct ibv_recv_wr *bad;

	return !ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT) && !ibv_post_srq_recv(srq, &wr, &bad);
}

static bool use_cq(void *cq)
{
	struct ibv_wc wc;

	return !ibv_req_notify_cq(cq, 0) && !ibv_poll_cq(cq, 1, &wc);
}

static const struct {
	const char *name;
	void *(*raise)(struct pair pair); /* Returns the object that the first event will name. */
	enum ibv_event_type type;
	bool (*use)(void *object); /* As that event's handler might. */
} sources[] = {
	{ "QP", raise_qp_event, IBV_EVENT_QP_LAST_WQE_REACHED, use_qp },
	{ "SRQ", raise_srq_event, IBV_EVENT_SRQ_LIMIT_REACHED, use_srq },
	{ "CQ", raise_cq_event, IBV_EVENT_CQ_ERR, use_cq },
};

/* Returns 0 or the errno. */
static int get_event(void *context)
{
	struct ibv_async_event event;

	if (ibv_get_async_event(context, &event))
		return errno;
	ibv_ack_async_event(&event);
	return 0;
}

TEST_EACH(destruction_waits_until_a_delivered_event_is_acknowledged, sources)
{
	struct pair pair = pair_open(shared);
	void *object = row->raise(pair);
	struct ibv_async_event event = take_event(pair.b->context);

	if (event.event_type != row->type || event.element.qp != object) {
		ibv_ack_async_event(&event);
		fail_at(HERE, "got the event \"%s\"", ibv_event_type_str(event.event_type));
	}
	if (object != pair.b->qp)
		assert_int_equal(destroy(pair.b->qp), 0);

	struct background *destruction = background_start(destroy, object);

	stay_quiet();

	bool waited = !destruction->done;
	bool was_usable = waited && row->use(object);

	ibv_ack_async_event(&event);
	assert_int_equal(background_finish(destruction), 0);
	assert_true(waited);
	assert_true(was_usable);
}

TEST_EACH(destruction_drops_an_undelivered_event, sources)
{
	struct pair pair = pair_open(shared);
	void *object = row->raise(pair);

	assert_true(readable_within(pair.b->context->async_fd, PATIENCE_MS));
	if (object != pair.b->qp)
		assert_int_equal(destroy(pair.b->qp), 0);
	assert_int_equal(destroy(object), 0);
	set_nonblocking(pair.b->context->async_fd);
	assert_int_equal(get_event(pair.b->context), EAGAIN);
}

TEST(dropping_the_events_of_one_object_keeps_the_others_in_order)
{
	struct pair first = pair_open(shared);
	struct pair pairs[] = { first, pair_beside(first.b), pair_beside(first.b) };

	for (size_t i = 0; i < COUNT_OF(pairs); i++)
		raise_qp_event(pairs[i]);
	assert_int_equal(destroy(pairs[1].b->qp), 0);
	expect_qp_event(pairs[0].b, IBV_EVENT_QP_LAST_WQE_REACHED);
	expect_qp_event(pairs[2].b, IBV_EVENT_QP_LAST_WQE_REACHED);
	expect_no_event(first.b->context);
}

TEST(a_nonblocking_descriptor_is_drained_until_eagain)
{
	struct pair pair = pair_open(shared);
	struct ibv_context *context = pair.b->context;

	set_nonblocking(context->async_fd);
	assert_int_equal(get_event(context), EAGAIN);
	raise_qp_event(pair);
	expect_qp_event(pair.b, IBV_EVENT_QP_LAST_WQE_REACHED);
	assert_int_equal(get_event(context), EAGAIN);
	assert_false(readable_within(context->async_fd, 0));
}

TEST(a_blocked_reader_is_woken_by_an_event)
{
	struct pair pair = pair_open(shared);
	struct background *reader = background_start(get_event, pair.b->context);

	stay_quiet();

	bool waited = !reader->done;

	raise_qp_event(pair);
	assert_int_equal(background_finish(reader), 0);
	assert_true(waited);
}

TEST(a_blocked_reader_is_interrupted_by_a_signal)
{
	assert_int_equal(background_interrupt(background_start(get_event, new_context())), EINTR);
}

TEST(an_event_goes_only_to_the_context_of_its_object)
{
	struct pair pair = pair_open(shared);

	raise_qp_event(pair);
	expect_qp_event(pair.b, IBV_EVENT_QP_LAST_WQE_REACHED);
	expect_no_event(pair.a->context);
}

static const struct transport connected[] = { { "RC", IBV_QPT_RC }, { "UC", IBV_QPT_UC } };

TEST_EACH(the_first_request_in_rtr_establishes_communication, connected)
{
	struct pair pair = pair_create((struct options){ .type = row->type });

	for (int life = 0; life < 2; life++) {
		endpoint_bring_up(pair.b, IBV_QPS_RTR);
		endpoint_bring_up(pair.a, IBV_QPS_RTS);
		expect_no_event(pair.b->context);
		expect_traffic(pair);
		expect_qp_event(pair.b, IBV_EVENT_COMM_EST);
		expect_traffic(pair);
		expect_no_event(pair.b->context);
		endpoint_move(pair.a, IBV_QPS_RESET);
		endpoint_move(pair.b, IBV_QPS_RESET);
	}
}
