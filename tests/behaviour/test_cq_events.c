/* Completion events: arming, channels and moderation. */
#include <sys/epoll.h>
#include <unistd.h>

#include "harness.h"

#define LONG_PERIOD_US 60000

static void send_one(struct pair pair, enum ibv_wr_opcode opcode, unsigned int flags)
{
	struct ibv_send_wr *wr = new_send(pair.a, opcode, 0, SMALL_BYTES);

	wr->send_flags |= flags;
	post_recvs(pair.b, 1);
	perform(pair.a, wr);
}

/* Returns 0 or the errno. */
static int get_event(void *channel)
{
	struct ibv_cq *cq;
	void *cq_context;

	if (ibv_get_cq_event(channel, &cq, &cq_context))
		return errno;
	ibv_ack_cq_events(cq, 1);
	return 0;
}

TEST_EACH(each_arming_gives_one_event_for_two_completions, transports)
{
	struct pair pair = pair_open((struct options){ .type = row->type });

	for (int round = 0; round < 3; round++) {
		arm(pair.b->recv_cq);
		deliver_many(pair, 2);
		expect_cq_event(pair.b->recv_cq);
		expect_wcs(pair.b->recv_cq, 0, 2, IBV_WC_SUCCESS);
		expect_no_cq_event(pair.b->channel);
	}
}

TEST_EACH(a_send_completion_raises_an_event_without_a_poll, operations)
{
	struct pair pair = rc_pair();

	arm(pair.a->send_cq);
	post_recvs(pair.b, 1);
	post_sends(pair.a, row->opcode, 1);
	expect_cq_event(pair.a->send_cq);
	assert_int_equal(ibv_poll_cq(pair.a->send_cq, 1, &(struct ibv_wc){ 0 }), 1);
}

TEST(only_an_entry_added_after_the_arming_raises_an_event)
{
	struct pair pair = rc_pair();

	deliver(pair, 0);
	expect_no_cq_event(pair.b->channel);
	arm(pair.b->recv_cq);
	expect_no_cq_event(pair.b->channel);
	deliver(pair, 1);
	expect_cq_event(pair.b->recv_cq);
}

TEST(an_unsignalled_send_raises_no_event)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 0, SMALL_BYTES);

	arm(pair.a->send_cq);
	post_recvs(pair.b, 1);
	wr->send_flags = 0;
	post_send(pair.a, wr);
	expect_success(pair.b->recv_cq, 0);
	expect_no_cq_event(pair.a->channel);
}

static const struct {
	const char *name;
	int solicited_only[2];
} double_armings[] = {
	{ "next, next", { 0, 0 } },
	{ "next, solicited", { 0, 1 } },
	{ "solicited, next", { 1, 0 } },
};

TEST_EACH(arming_twice_gives_one_event_for_the_next_entry, double_armings)
{
	struct pair pair = rc_pair();

	for (size_t i = 0; i < COUNT_OF(row->solicited_only); i++)
		assert_int_equal(ibv_req_notify_cq(pair.b->recv_cq, row->solicited_only[i]), 0);
	send_one(pair, IBV_WR_SEND, 0);
	expect_cq_event(pair.b->recv_cq);
	send_one(pair, IBV_WR_SEND, IBV_SEND_SOLICITED);
	expect_no_cq_event(pair.b->channel);
}

static const struct {
	const char *name;
	enum ibv_qp_type type;
	enum ibv_wr_opcode opcode;
} solicitations[] = {
	{ "RC SEND", IBV_QPT_RC, IBV_WR_SEND },
	{ "RC WRITE with immediate", IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM },
	{ "UC SEND with immediate", IBV_QPT_UC, IBV_WR_SEND_WITH_IMM },
	{ "UD SEND", IBV_QPT_UD, IBV_WR_SEND },
};

TEST_EACH(armed_for_solicited_only_a_plain_receive_leaves_the_cq_armed, solicitations)
{
	struct pair pair = pair_open((struct options){ .type = row->type });

	arm_solicited(pair.a->send_cq);
	arm_solicited(pair.b->recv_cq);
	send_one(pair, row->opcode, 0);
	expect_success(pair.b->recv_cq, 0);
	expect_no_cq_event(pair.b->channel);
	send_one(pair, row->opcode, IBV_SEND_SOLICITED);
	expect_cq_event(pair.b->recv_cq);
	expect_no_cq_event(pair.a->channel);
}

TEST(armed_for_solicited_only_an_error_raises_an_event_on_either_side)
{
	struct pair pair = rc_pair();

	arm_solicited(pair.a->send_cq);
	arm_solicited(pair.b->recv_cq);
	post_recv(pair.b, new_recv(pair.b, 0, 0));
	post_sends(pair.a, IBV_WR_SEND, 1);
	expect_cq_event(pair.a->send_cq);
	expect_cq_event(pair.b->recv_cq);

	arm_solicited(pair.b->recv_cq);
	post_recvs(pair.b, 1);
	expect_cq_event(pair.b->recv_cq);
}

TEST(a_cq_stays_armed_through_a_resize)
{
	struct pair pair = rc_pair();

	arm(pair.b->recv_cq);
	assert_int_equal(ibv_resize_cq(pair.b->recv_cq, 5000), 0);
	deliver(pair, 0);
	expect_cq_event(pair.b->recv_cq);
}

TEST(events_that_are_not_taken_add_up)
{
	struct pair pair = rc_pair();

	for (uint64_t id = 0; id < 3; id++) {
		arm(pair.b->recv_cq);
		deliver(pair, id);
		expect_success(pair.b->recv_cq, id);
	}
	for (int i = 0; i < 3; i++)
		take_cq_event(pair.b->recv_cq);
	ibv_ack_cq_events(pair.b->recv_cq, 3);
	expect_no_cq_event(pair.b->channel);
}

TEST(one_channel_serves_many_cqs_whatever_their_vectors)
{
	struct endpoint lender = *endpoint_create((struct options){ 0 });
	int vectors = lender.context->num_comp_vectors;
	struct pair pairs[4];

	assert_true(vectors >= 1);
	for (int i = 0; i < (int)COUNT_OF(pairs); i++) {
		lender.recv_cq =
			own(OBJECT_CQ, ibv_create_cq(lender.context, 1, &pairs[i], lender.channel,
						     (vectors - 1) * i / 3));
		assert_ptr_equal(lender.recv_cq->cq_context, &pairs[i]);
		pairs[i] = pair_beside(&lender);
		arm(lender.recv_cq);
	}
	for (size_t i = COUNT_OF(pairs); i-- > 0;) {
		deliver(pairs[i], 0);
		expect_cq_event(pairs[i].b->recv_cq);
	}
}

TEST(a_cq_without_a_channel_can_be_armed)
{
	struct endpoint lender = *endpoint_create((struct options){ 0 });

	lender.recv_cq = new_cq(lender.context, 1);
	arm(lender.recv_cq);
	expect_traffic(pair_beside(&lender));
}

TEST(a_nonblocking_channel_works_with_epoll)
{
	struct pair pair = rc_pair();
	struct ibv_comp_channel *channel = pair.b->channel;
	struct epoll_event watch = { .events = EPOLLIN | EPOLLET };
	int epoll = epoll_create1(EPOLL_CLOEXEC);

	set_nonblocking(channel->fd);
	assert_int_equal(epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &watch), 0);
	for (uint64_t id = 0; id < 3; id++) {
		assert_int_equal(get_event(channel), EAGAIN);
		assert_int_equal(epoll_wait(epoll, &watch, 1, 0), 0);
		arm(pair.b->recv_cq);
		deliver(pair, id);
		assert_int_equal(epoll_wait(epoll, &watch, 1, PATIENCE_MS), 1);
		assert_int_equal(get_event(channel), 0);
	}
	close(epoll);
}

TEST(a_blocked_reader_is_woken_by_an_event_or_interrupted_by_a_signal)
{
	struct pair pair = rc_pair();
	struct background *reader = background_start(get_event, pair.b->channel);

	arm(pair.b->recv_cq);
	stay_quiet();

	bool waited = !reader->done;

	deliver(pair, 0);
	assert_int_equal(background_finish(reader), 0);
	assert_true(waited);
	assert_int_equal(background_interrupt(background_start(get_event, pair.b->channel)), EINTR);
}

/* Returns a CQ that no QP uses any more, and whose channel holds one event. */
static struct ibv_cq *cq_with_event(void)
{
	struct pair pair = rc_pair();

	arm(pair.b->recv_cq);
	deliver(pair, 0);
	assert_true(readable_within(pair.b->channel->fd, PATIENCE_MS));
	assert_int_equal(destroy(pair.b->qp), 0);
	return pair.b->recv_cq;
}

TEST(destruction_waits_until_a_delivered_event_is_acknowledged)
{
	struct ibv_cq *cq = cq_with_event();
	int channel_users = cq->channel->refcnt;

	take_cq_event(cq);

	struct background *destruction = background_start(destroy, cq);

	stay_quiet();
	require(!destruction->done, "the CQ was destroyed before the acknowledgement");

	/* The handler may still use it. */
	bool is_whole = cq->channel->refcnt == channel_users && !ibv_req_notify_cq(cq, 0) &&
			!ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 });

	ibv_ack_cq_events(cq, 1);
	assert_int_equal(background_finish(destruction), 0);
	assert_true(is_whole);
}

TEST(a_cq_goes_on_giving_events_while_its_destruction_waits)
{
	struct pair pair = rc_pair();
	struct ibv_cq *cq = pair.b->recv_cq;

	for (int event = 0; event < 2; event++) {
		arm(cq);
		deliver(pair, 0);
	}
	take_cq_event(cq);
	assert_int_equal(destroy(pair.b->qp), 0);

	struct background *destruction = background_start(destroy, cq);

	stay_quiet();
	set_nonblocking(cq->channel->fd);

	int error = get_event(cq->channel);

	ibv_ack_cq_events(cq, 1);
	assert_int_equal(background_finish(destruction), 0);
	assert_int_equal(error, 0);
}

TEST(destruction_drops_an_undelivered_event)
{
	struct ibv_cq *cq = cq_with_event();
	struct ibv_comp_channel *channel = cq->channel;

	assert_int_equal(destroy(cq), 0);
	set_nonblocking(channel->fd);
	assert_int_equal(get_event(channel), EAGAIN);
}

/* fio does this. */
TEST(acknowledging_too_many_events_does_not_block_destruction)
{
	struct ibv_cq *cq = cq_with_event();

	take_cq_event(cq);
	ibv_ack_cq_events(cq, 5);
	assert_int_equal(destroy(cq), 0);
}

TEST(a_channel_is_busy_while_a_cq_uses_it)
{
	struct ibv_context *context = new_context();
	struct ibv_comp_channel *channel = own(OBJECT_CHANNEL, ibv_create_comp_channel(context));
	struct ibv_cq *cq = own(OBJECT_CQ, ibv_create_cq(context, 1, NULL, channel, 0));

	assert_int_equal(destroy(channel), EBUSY);
	assert_int_equal(destroy(cq), 0);
	assert_int_equal(destroy(channel), 0);
}

static int moderate(struct ibv_cq *cq, uint16_t count, uint16_t period_us)
{
	struct ibv_modify_cq_attr attr = { IBV_CQ_ATTR_MODERATE, { count, period_us } };

	return ibv_modify_cq(cq, &attr);
}

/* From before the arming until the event that @entries cause. */
static uint64_t time_event_us(struct pair pair, uint32_t entries)
{
	uint64_t start_ns = now_ns();

	arm(pair.b->recv_cq);
	deliver_many(pair, entries);
	expect_cq_event(pair.b->recv_cq);

	uint64_t elapsed_ns = now_ns() - start_ns;

	expect_wcs(pair.b->recv_cq, 0, entries, IBV_WC_SUCCESS);
	return elapsed_ns / NS_PER_US;
}

TEST(fewer_entries_than_the_count_wait_for_the_period)
{
	struct pair pair = rc_pair();

	assert_int_equal(moderate(pair.b->recv_cq, 4, LONG_PERIOD_US), 0);
	for (int round = 0; round < 2; round++)
		assert_true(time_event_us(pair, 3) >= LONG_PERIOD_US);
	expect_no_cq_event(pair.b->channel);
}

static const struct {
	const char *name;
	uint16_t count;
	uint16_t period_us;
	uint32_t entries;
} prompt_events[] = {
	{ "the count is reached", 4, LONG_PERIOD_US, 4 },
	{ "the count is zero", 0, LONG_PERIOD_US, 1 },
	{ "the period is zero", 100, 0, 1 },
};

/* A busy machine can make any one event late, but moderation would make them all late. */
TEST_EACH(an_event_need_not_wait_for_the_period, prompt_events)
{
	struct pair pair = rc_pair();
	uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);

	assert_int_equal(moderate(pair.b->recv_cq, 1000, LONG_PERIOD_US), 0);
	assert_int_equal(moderate(pair.b->recv_cq, row->count, row->period_us), 0);
	while (time_event_us(pair, row->entries) >= LONG_PERIOD_US)
		require(keep_waiting(deadline_ns), "every event waited for the period");
}

TEST(moderation_does_not_delay_a_poll)
{
	struct pair pair = rc_pair();

	assert_int_equal(moderate(pair.b->recv_cq, 100, LONG_PERIOD_US), 0);
	arm(pair.b->recv_cq);
	deliver(pair, 0);
	assert_int_equal(ibv_poll_cq(pair.b->recv_cq, 1, &(struct ibv_wc){ 0 }), 1);
}

TEST(moderation_is_refused_beyond_its_limits)
{
	struct ibv_cq *cq = new_cq(new_context(), 1);
	struct ibv_cq_moderation_caps caps = query_device(cq->context).cq_mod_caps;
	struct ibv_modify_cq_attr unknown = { .attr_mask = IBV_CQ_ATTR_RESERVED };

	assert_in_range(caps.max_cq_count, 1000, UINT16_MAX - 1);
	assert_int_equal(caps.max_cq_period, UINT16_MAX);
	assert_int_equal(moderate(cq, caps.max_cq_count, caps.max_cq_period), 0);
	assert_int_equal(moderate(cq, caps.max_cq_count + 1, 1), EINVAL);
	assert_int_equal(ibv_modify_cq(cq, &unknown), EINVAL);
}
